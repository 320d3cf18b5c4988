import math
from collections.abc import Iterable
from numbers import Integral, Real


class OodlabError(Exception):
    """An error that the user can fix. The command line prints its message without a traceback."""


class WriteError(OodlabError, OSError):
    """A failed write, such as to a full disk or a read-only directory."""


def summarize_error(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def require_number(name: str, value: object, at_least: float, *, strictly: bool = False, whole: bool = False) -> None:
    if isinstance(value, Integral if whole else Real) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and (number > at_least if strictly else number >= at_least):
            return
    bound = f"above {at_least}" if strictly else f"of {at_least} or more"
    raise OodlabError(f"{name} must be a {'whole' if whole else 'finite'} number {bound}, not {value!r}.")


def require_in_range(name: str, value: float, at_least: float, below: float) -> None:
    require_number(name, value, at_least)
    if value >= below:
        raise OodlabError(f"{name} must be below {below}, not {value}.")


def require_choice(name: str, value: object, choices: Iterable[str]) -> None:
    if value not in list(choices):
        raise OodlabError(f"Unknown {name} '{value}'. Choose from: {', '.join(sorted(choices))}.")
