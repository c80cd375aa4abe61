"""Overrides as people type them: paths need no quotes."""

import itertools
import re
import shlex
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException

from isotrain.errors import UserError

PATH_KEY = re.compile(r".*(path|dir)|init_from|model\.name|data\.(sources\..*\.)?tokenizer")
# The others may only look like paths, as drop_path does.
_TEXT_KEY = re.compile(r".*\b(val_path|path|run_dir|dir|init_from|name|tokenizer)")
# Text that must not be read as a number: 2024.10 is not 2024.1.
_LABEL_KEY = re.compile(r"logger\.(project|entity|name|group|id|job_type|notes)|.*\.sample_prompt")
MOST_POINTS = 100_000  # of a sweep
_DEEPEST = 50  # brackets within brackets


def quote(text: str) -> str:
    """`text` as one string in Hydra's grammar."""
    return QuotedString(text, Quote.single).with_quotes()


def quote_paths(override: str, sweeping: bool = False) -> str:
    """Let a path or a label stand as typed. Refuse any other override that Hydra cannot parse."""
    key, equals, value = override.partition("=")
    depths = itertools.accumulate((sign in "[{(") - (sign in "]})") for sign in value)
    if max(depths, default=0) > _DEEPEST:
        raise UserError(f"{key}: its value is nested over {_DEEPEST} deep.")
    if "range(" in value and (parsed := parse_override(override)) and parsed.is_range_sweep():
        span: Any = parsed.value()
        if not span.step or (span.stop - span.start) / span.step > MOST_POINTS:
            raise UserError(f"{key}={value} has over {MOST_POINTS:,} values, which is the limit.")
    if key.lstrip("+") == "logger.tags" and re.fullmatch(r"\[[\w., +-]+\]", value):
        return re.sub(r"(?<=[\[,]) *([\d.+-][^,\]]*)", lambda m: quote(m[1].strip()), override)
    is_label = bool(_LABEL_KEY.fullmatch(key.lstrip("+")))
    is_path = is_label or bool(PATH_KEY.fullmatch(key.lstrip("+")))
    if is_path and value and value != "null" and value[0] not in "'\"":
        parsed = parse_override(override)
        kept: Any = list if is_label or _TEXT_KEY.fullmatch(key) else list | dict | int | float
        if parsed and (
            sweeping if parsed.is_sweep_override() else isinstance(parsed.value(), kept)
        ):
            return override
        return f"{key}={','.join(map(quote, value.split(',') if sweeping else [value]))}"
    if parse_override(override):
        return override
    if not equals:
        raise UserError(f"'{override}' is not an override. Write it as key=value.")
    if not parse_override(fixed := f"{key}={quote(value)}"):
        raise UserError(f"'{key}' is not a valid key in {override}.")
    typed = shlex.quote(fixed) if re.search(r'["$`\\!]', fixed) else f'"{fixed}"'
    raise UserError(f"Hydra cannot parse {override}. If the value is text, quote it: {typed}")


def as_typed(override: str) -> str:
    """An override without the quotes that `quote_paths` would put back."""
    key, _, value = override.partition("=")
    if re.fullmatch(r"'[\w./-]+'", value) and parse_override(plain := f"{key}={value[1:-1]}"):
        return plain if quote_paths(plain) == override else override
    return override


def is_sweep(override: str) -> bool:
    parsed = parse_override(override)
    return parsed is not None and parsed.is_sweep_override()


def parse_override(override: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(override)
    except HydraException:
        return None
