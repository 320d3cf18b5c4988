"""How a command ends when it fails or is interrupted."""

import io
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from oodlab.errors import OodlabError

USER_ERRORS = (OodlabError, OSError)
INTERRUPTED_EXIT_CODE, BROKEN_PIPE_EXIT_CODE, TERMINATED_EXIT_CODE = 130, 141, 143


class Terminated(KeyboardInterrupt):
    """SIGTERM, which ends a run in the same way as Ctrl-C."""


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Exit with one message and no traceback for invalid input, system errors and signals."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for file names that the console cannot encode
    try:
        yield
    except BrokenPipeError:  # as when piped into head
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(BROKEN_PIPE_EXIT_CODE)
    except USER_ERRORS as error:
        sys.exit(_append_notes(f"Error: {error}", error))
    except KeyboardInterrupt as interrupt:
        is_terminated = isinstance(interrupt, Terminated)
        print(_append_notes("Terminated." if is_terminated else "Interrupted.", interrupt), file=sys.stderr)
        sys.exit(TERMINATED_EXIT_CODE if is_terminated else INTERRUPTED_EXIT_CODE)


def format_path_override(key: str, path: Path) -> str:
    """Return `key=path` in Hydra's override syntax."""
    from hydra.core.override_parser.types import Quote, QuotedString

    text = str(path).replace("${", r"\${")
    is_plain = re.fullmatch(r"/[\w./-]+", text, re.ASCII)
    return f"{key}={text if is_plain else QuotedString(text, Quote.single).with_quotes()}"


def format_command(arguments: Iterable[str], is_windows: bool = os.name == "nt") -> str:
    """Quote `arguments` for a POSIX shell, or with the double quotes that both cmd and PowerShell accept."""
    if not is_windows:
        return shlex.join(arguments)
    return " ".join(text if re.fullmatch(r"[\w.=/-]+", text) else f'"{text}"' for text in arguments)


def _append_notes(message: str, error: BaseException) -> str:
    return "\n".join([message, *getattr(error, "__notes__", [])])
