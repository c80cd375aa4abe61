"""Whether a file that would be left out looks like data, so that leaving it out needs a word."""

import re
from collections.abc import Collection
from pathlib import Path

BACKUP = re.compile(r"[~#]$|\.(bak|backup|old|orig|save|swp|tmp)$", re.I)
_ABOUT_DATA = re.compile(
    r"(licen[cs]e|copying|notice|notes?|changelog|citation|requirements|schema|meta(data)?"
    r"|dataset_(infos?|dict)|(md5|sha\d*)sums?|.*submission)\b",
    re.I,
)
_ARCHIVE = "zip|tar|tgz|bz2|xz|zstd?|lz4|7z|rar"
_IMAGES = re.compile(rf"\.({_ARCHIVE}|hei[cf]|avif|jxl|jp2|jpe|dcm|nii|dng|cr2|nef|exr|svg)\b")
_TEXTS = re.compile(
    rf"\.({_ARCHIVE}|txt|(nd)?jsonl?|[ct]sv|tab|parquet|pq|arrow|feather|avro|orc|xls[xmb]?|ods"
    r"|docx?|odt|rtf|pdf|epub|html?|xml|rst|tex|dat)\b|^[^.]*\d[^.]*$"  # or part-00000
)


def is_about_data(file: Path) -> bool:
    return bool(_ABOUT_DATA.match(file.name))


def unread_data(others: Collection[Path], read: Collection[Path], images: bool) -> list[Path]:
    """Those `others` that look like data, and are no archive or original of what is `read`."""
    kind, known = _IMAGES if images else _TEXTS, set(map(_bare, read if others else ()))
    return [
        file
        for file in others
        if kind.search(file.name.lower())
        and not (is_about_data(file) or BACKUP.search(file.name))
        and not (_bare(file) in known or _bare(file).is_dir())
    ]


def _bare(file: Path) -> Path:
    """a/b for a/b.csv and for a/b.tar.gz."""
    return file.parent / Path(re.sub(r"(?i)\.(gz|gzip|bz2|xz|zstd?|lz4|zip)$", "", file.name)).stem
