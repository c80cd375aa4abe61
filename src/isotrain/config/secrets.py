"""Keep secrets out of what a run stores and prints.

Text from the environment stays `${oc.env:NAME}` in a config, and is read where its node is built.
Credentials that are written out are masked when the config is stored.
"""

import hashlib
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

from isotrain.errors import UserError

MASK = "<masked>"
_HIDDEN = re.compile(r"\$\{oc\.env:(\w+)\}")
_NAME = r"(?:[\w-]*[_-])?(?:password|passwd|secret|(?:api|access|secret)[_-]?key|credential)s?"
_NAME += r"|(?:[\w-]*[_-])?(?:access|auth|api|hf|security)[_-]token"
_URL_USER = re.compile(r"(?<=://)[^/\s]+(?=@)")
_URL_QUERY = re.compile(rf"([?&;](?:{_NAME}|token|key|sig|[\w-]*signature)=)[^&\s'\"]+", re.I)
_OVERRIDE = re.compile(r"(\w+)=(['\"]?)([^\s'\"]+)")


def hidden(value: Any, names: Iterable[str]) -> Any:
    """`value` with the text of these variables as templates. Numbers and paths stay."""
    texts = {os.environ.get(name, ""): name for name in names}
    found = sorted((text for text in texts if not is_harmless(text)), key=len, reverse=True)

    def hide(_: str, text: str) -> str:
        if not found or is_harmless(text):
            return text
        return re.sub("|".join(map(re.escape, found)), lambda m: template(texts[m[0]]), text)

    return _each_text(hide, value)


def template(name: str) -> str:
    return f"${{oc.env:{name}}}"


def is_harmless(text: str) -> bool:
    """Whether it is empty, a number or a path."""
    folder = os.path.dirname(text) if os.path.isabs(text) else "/"
    is_path = os.path.exists(text) or (folder != "/" and os.path.isdir(folder))
    return is_path or bool(re.fullmatch(r"([-+]?[\d.]+(e[-+]?\d+)?)?", text))


def variables(value: Any) -> list[str]:
    """Those that stand in `value` as templates."""
    return sorted(set(_HIDDEN.findall(repr(value))))


def revealed(value: Any, key: str) -> Any:
    """For the constructor that needs it. `key` names it in errors."""

    def reveal(inner: str, text: str) -> str:
        if MASK in text:
            raise UserError(
                "A run stores no credentials, and one from elsewhere reads no variables without "
                f"--trust. Give the value again: {inner}=..."
            )
        for name in variables(text):
            if name not in os.environ:
                raise UserError(f"{inner} needs the environment variable {name}, which is not set.")
        return _HIDDEN.sub(lambda match: os.environ[match[1]], text)

    return _each_text(reveal, value, key)


def masked(value: Any) -> Any:
    """Without the credentials of URLs, and the values of keys such as `password`."""
    return _each_text(lambda key, text: _mask(key.rpartition(".")[2], text), value)


def without_environment(value: Any) -> Any:
    """For a config from elsewhere, which must not read this user's variables."""
    return _each_text(lambda _, text: _HIDDEN.sub(MASK, text), value)


def masked_text(text: str, names: Iterable[str] = ()) -> str:
    """An override, a command or an error's message, without credentials and these variables."""
    for name in names:
        if len(secret := os.environ.get(name, "")) >= 8:  # a short word would spoil other words
            text = text.replace(secret, template(name))
    return _mask("", _OVERRIDE.sub(lambda m: f"{m[1]}={m[2]}{_mask(m[1], m[3])}", text))


def digest(name: str, like: str | None = None) -> str:
    """Of a variable's value, with a new salt or with that of an earlier digest."""
    salt = bytes.fromhex(like.partition(":")[0]) if like else os.urandom(16)
    slow = hashlib.scrypt(os.fsencode(os.environ.get(name, "")), salt=salt, n=2**14, r=8, p=1)
    return f"{salt.hex()}:{slow[:16].hex()}"


def is_unchanged(name: str, stored: str) -> bool:
    """An unset variable has not changed: whatever needs it will say so."""
    return name not in os.environ or digest(name, like=stored) == stored


def _mask(name: str, text: str) -> str:
    # A bare `token` may also be one of a vocabulary, but those are short.
    named = re.fullmatch(_NAME, name, re.I) or (name == "token" and len(text) >= 16)
    if named and "${" not in text and text != "null" and not os.path.exists(text):
        return MASK
    text = _URL_USER.sub(lambda match: match[0] if "${" in match[0] else MASK, text)
    return _URL_QUERY.sub(lambda match: match[0] if "${" in match[0] else match[1] + MASK, text)


def _each_text(change: Callable[[str, str], str], value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        prefix = f"{key}." if key else ""
        return {name: _each_text(change, item, f"{prefix}{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [_each_text(change, item, key) for item in value]
    return change(key, value) if isinstance(value, str) else value
