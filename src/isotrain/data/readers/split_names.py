"""Which names mean a split: `train/`, `seg_test/`, `Dev.csv`, `validation-00000-of-00002.parquet`.

A word alone decides nothing, since `train` is also a vehicle and `blood_test.txt` a document.
"""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

# Where one folder has two words for a split, the earlier one is taken.
ROLES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval", "evaluation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
UNMISTAKABLE = {"val", "validation", "test"}  # splits even with no `train` beside them
FILLER = re.compile(r"(data)?(set)?|split|of|txt|text|md|(nd)?jsonl?|[ct]sv|parquet|bin|gz(ip)?")

Places = list[tuple[Path, tuple[str, ...]]]  # files, each with the names that lead to it


class SplitName(NamedTuple):
    role: str
    word: str
    rest: tuple[str, ...]  # ("seg",) for seg_train


def words_in(name: str) -> tuple[str, ...]:
    """Without numbers, extensions and words such as `data`."""
    spaced = re.sub(r"-[0-9a-f]{16}\b|(?<=[a-z])(?=[A-Z])", " ", name)  # the hub adds hashes
    words = re.findall(r"[^\W\d_]+", spaced.lower())
    return tuple(re.sub("(data)?(set)?$", "", w) for w in words if not FILLER.fullmatch(w))


def split_name(name: str) -> SplitName | None:
    words = words_in(name)
    found = [word for word in words if word in ROLES]
    if len(found) != 1:
        return None
    return SplitName(ROLES[found[0]], found[0], tuple(w for w in words if w != found[0]))


def with_role(names: Iterable[str], role: str) -> list[str]:
    """Those keys of a dict of splits that mean `role`: the one that says only that, or all."""
    named = {name: n for name in names if (n := split_name(str(name))) and n.role == role}
    return [name for name in named if not named[name].rest] or list(named)


def by_split(places: Places) -> dict[str, Places]:
    """The files by role, without the name that gave it. Empty if no name means a split."""
    names = {name for _, parts in places for name in parts}
    parsed = {name: found for name in names if (found := split_name(name))}
    trains = {found.rest for found in parsed.values() if found.role == "train"}
    paired = trains & {found.rest for found in parsed.values() if found.role != "train"}
    all_named = trains and all(parsed.keys() & set(parts) for _, parts in places)

    def deciding(parts: tuple[str, ...]) -> int | None:
        depths = [depth for depth, name in enumerate(parts) if name in parsed]
        for depth in depths:
            _, word, rest = parsed[parts[depth]]
            if rest in paired or (depth == 0 and not rest and word in UNMISTAKABLE):
                return depth
        return depths[0] if all_named else None

    depths = [deciding(parts) for _, parts in places]
    if 0 not in depths and 2 * depths.count(None) >= len(depths):
        return {}  # a few names deep inside a corpus
    by_rank: dict[str, dict[tuple, Places]] = {}
    for (file, parts), depth in zip(places, depths, strict=True):
        if depth is not None:
            role, word, rest = parsed[parts[depth]]
            rank = (rest not in paired, list(ROLES).index(word))
            place = (file, parts[:depth] + parts[depth + 1 :])
            by_rank.setdefault(role, {}).setdefault(rank, []).append(place)
    splits = {role: ranked[min(ranked)] for role, ranked in by_rank.items()}
    if "train" not in splits and None in depths:
        splits["train"] = [p for p, depth in zip(places, depths, strict=True) if depth is None]
    return splits if len(splits) > 1 else {}
