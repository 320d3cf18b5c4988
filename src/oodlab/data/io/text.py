"""Reads text files, and normalizes names for comparison."""

import unicodedata
from pathlib import Path

from oodlab.errors import OodlabError


def read_text(path: Path, encoding_hint: str) -> str:
    """Return the content of a UTF-8 file. `encoding_hint` ends the error message for any other encoding."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise OodlabError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line, byte = error.object.count(b"\n", 0, error.start) + 1, error.object[error.start]
        raise OodlabError(f"{path}, line {line}: the byte {byte:#x} is not UTF-8 text. {encoding_hint}") from error


def normalize_whitespace(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).split())


def normalize_name(text: str) -> str:
    """Return a key that ignores letter case, repeated whitespace and the Unicode normalization form."""
    return normalize_whitespace(text.casefold())
