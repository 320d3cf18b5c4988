"""Imports of users' code by name."""

import pkgutil
import sys
from typing import Any

from oodlab.errors import OodlabError, summarize_error


def import_object(name: str, trust_code: bool) -> Any:
    """Return the object `package.module.Name`. A name that was read from a stored file requires `trust_code`."""
    require_trust(name, trust_code)
    add_working_directory_to_path()
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise OodlabError(f"Cannot import '{name}': {summarize_error(error)}") from error


def require_trust(name: str, trust_code: bool) -> None:
    if not trust_code:
        raise OodlabError(
            f"This needs to import and run '{name}'. If you trust that code, add trust_code=true "
            "(--trust-code for predict and export; trust_code=True, or the network itself as model=, in Python)."
        )


def add_working_directory_to_path() -> None:
    """Unlike `python script.py`, a console script does not search the working directory."""
    if "" not in sys.path:
        sys.path.append("")
