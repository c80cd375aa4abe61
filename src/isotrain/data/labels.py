"""From labels as people write them to numbered classes."""

import json
import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

from isotrain.data.base import IGNORE
from isotrain.data.readers.files import log, plain
from isotrain.data.readers.record import Record
from isotrain.errors import UserError, suggest

# How pandas, R, SQL and spreadsheets write a gap.
MISSING = re.compile(
    r"-?nan|nat|#?n/a|<na>|\(?null\)?|\\n|#(value!|ref!|div/0!|null!|num!|name\?)"
    r"|none|na|n\.a\.?|nil|missing|undefined|[-\u2013\u2014.?]+"
)
OFTEN_A_CLASS = ("none", "-")
NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d{1,3})?")
IF_MEANT = "If these are the classes, list them in data.classes."


def tidy(label: str) -> str:
    label = unicodedata.normalize("NFC", label.strip())
    return re.sub(r"^(-?\d+)\.0+$", r"\1", label)  # as data frames write whole numbers


def listed_classes(classes: Iterable[object] | None) -> list[str]:
    listed = [tidy(json.dumps(c) if isinstance(c, bool) else str(c)) for c in classes or []]
    if classes is not None and (
        isinstance(classes, str) or not 1 < len(set(listed)) == len(listed)
    ):
        raise UserError(
            f"data.classes must list two or more classes, once each, not {classes!r:.80}."
        )
    return listed


def read_label(
    record: Record, column: str, spellings: dict, listed: bool, testing: bool = False
) -> str | None:
    """`spellings` gathers the labels seen. Those that must match known classes need no checks."""
    if testing and record.blank(column):
        return None
    label = tidy(record.filled(column))
    if listed or testing:
        return label
    key = plain(label).replace("\N{MINUS SIGN}", "-")
    if means_missing(key) and key not in OFTEN_A_CLASS:
        raise UserError(
            f"{record.where}: '{label}' means that '{column}' is missing. Fill it or remove the "
            "record; if it is a class, list the classes in data.classes."
        )
    meaning = Decimal(key.replace(",", ".")) if NUMBER.fullmatch(key) else key.rstrip(".")
    if meaning not in spellings and key in OFTEN_A_CLASS:
        log.warning(f"{record.where}: '{label}' is taken for a class, and not for a missing label.")
    if (other := spellings.setdefault(meaning, label)) != label:
        raise UserError(f"{record.where}: the label '{label}' was '{other}' before. Use one.")
    return label


def means_missing(label: str) -> bool:
    return bool(MISSING.fullmatch(plain(label)))


def find_classes(labels: list[str], records: int, column: str) -> list[str]:
    """The distinct training labels in order, unless they do not look like classes."""
    if len(labels) < 2:
        raise UserError(f"Every '{column}' in training is '{labels[0]}'. A classifier needs two.")
    if records >= 10 and len(labels) > records / 2:
        what = f"'{column}' has {len(labels):,} values in {records:,} records, as an id has."
        if len(labels) > 0.9 * records:
            raise UserError(f"{what} Set data.label_column. {IF_MEANT}")
        log.warning(f"{what} Check data.label_column.")
    words = [label for label in labels if not NUMBER.fullmatch(label)]
    if 0 < len(words) < len(labels) - 1 and all(map(means_missing, words)):
        raise UserError(
            f"'{column}' holds numbers and '{words[0]}', which looks like a missing label. "
            f"Fill it or remove the record. {IF_MEANT}"
        )
    if 0 < len(words) < len(labels) / 2:
        log.warning(f"'{column}' holds numbers and '{words[0]}', taken for a class. {IF_MEANT}")
    return in_order(labels)


def in_order(labels: list[str]) -> list[str]:
    return sorted(labels, key=int if all(re.fullmatch(r"-?\d+", x) for x in labels) else str)


def class_numbers(labels: list, classes: list[str], role: str) -> list[int]:
    numbers: dict[str | None, int] = {name: number for number, name in enumerate(classes)}
    numbers[None] = IGNORE
    for label in (label for label in labels if label not in numbers):
        # Benchmarks hide their test labels behind -1.
        if role != "test" or not (label == "-1" or means_missing(label)):
            raise UserError(
                f"The {role} data has the label '{label}', which is no class of the training data. "
                f"{suggest(label, classes):.200}"
            )
        log.info(f"The test label '{label}' is taken for a missing one, and gets no loss.")
        numbers[label] = IGNORE
    return [numbers[label] for label in labels]
