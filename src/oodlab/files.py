import json
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from oodlab.errors import OodlabError, WriteError

PARTIAL_FILE_PREFIX = ".partial-"


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which becomes `target` only if the block succeeds."""
    partial = target.with_name(f"{PARTIAL_FILE_PREFIX}{uuid.uuid4().hex}{target.suffix}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        partial.replace(target)
    except OodlabError:
        raise
    except Exception as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save hides it in a RuntimeError
        if isinstance(cause, OSError):
            raise WriteError(f"Cannot write {target}: {cause.strerror or cause}") from error
        raise
    finally:
        with suppress(OSError):
            partial.unlink()


@contextmanager
def create_new_file(target: Path) -> Iterator[Path]:
    """Like `write_atomically`, but raise if `target` exists, even if it is created during the write."""

    def require_absent() -> None:
        if target.exists():
            raise OodlabError(f"{target} exists already. Remove it, or choose another name.")

    require_absent()
    with write_atomically(target) as partial:
        yield partial
        require_absent()


def remove_partial_files(directory: Path) -> None:
    """Remove those that a killed process left. The caller must be the directory's only writer."""
    for partial in directory.glob(f"{PARTIAL_FILE_PREFIX}*"):
        partial.unlink(missing_ok=True)


def write_bytes(target: Path, content: bytes) -> None:
    with write_atomically(target) as partial:
        partial.write_bytes(content)


def write_text(target: Path, text: str) -> None:
    write_bytes(target, text.encode())


def write_json(target: Path, content: Any) -> None:
    write_text(target, json.dumps(content, indent=2) + "\n")


def require_format(found: int, max_supported: int, path: Path) -> None:
    if found > max_supported:
        raise OodlabError(f"{path} has format {found}, and this oodlab reads up to {max_supported}. Upgrade oodlab.")


def escape_control_characters(text: str) -> str:
    """Prevent a file or class name from sending control sequences to the terminal."""
    return text if text.isprintable() else ascii(text)


def escape_csv_formula(value: object) -> object:
    """Prefix an apostrophe, so that a spreadsheet does not evaluate the text as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value
