"""The failures that users see as one message, without a traceback."""

import difflib
import os
import signal
import traceback
from collections.abc import Iterable

from fedopt.core.text import without_controls

OUR_PACKAGES = ("fedopt", "fedopt_server", "fedopt_client")


class FedoptError(Exception):
    exit_status = 1

    def __str__(self) -> str:
        return without_controls(super().__str__())  # messages quote names from users' data


class InputError(FedoptError, ValueError):
    """Data, a model or a folder cannot be used as given."""

    exit_status = 2


class SettingsError(InputError):
    """A setting is wrong, or does not combine with another. The message starts with its key."""


class RunError(FedoptError, RuntimeError):
    """The run started and could not go on."""


class DivergedError(RunError):
    """The model stopped being finite."""


class WriteError(RunError, OSError):
    """A file cannot be written, as on a full disk."""


def suggest(name: object, choices: Iterable[str]) -> str:
    """The nearest valid name and the list of all, as the end of a message."""
    valid = sorted(choices)
    nearest = difflib.get_close_matches(str(name).strip().lower(), valid, n=1, cutoff=0.5)
    hint = f"Did you mean '{nearest[0]}'? " if nearest else ""
    return f"{hint}Valid: {', '.join(valid)}." if valid else "It takes none."


def describe(error: BaseException) -> str:
    """One line for an exception from users' code."""
    if isinstance(error, FedoptError):
        return str(error)
    what = without_controls(f"{type(error).__name__}: {error}")
    if isinstance(error, SystemExit):
        what = f"it calls sys.exit({error.code!r})"
    return f"{what} ({place})" if (place := _users_line(error)) else what


def is_users_failure(error: BaseException) -> bool:
    """Whether the error came through the user's code. One that a signal handler raised does not count."""
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    by_signal = any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))
    return not (by_signal or isinstance(error, FedoptError)) and _users_line(error) is not None


def _users_line(error: BaseException) -> str | None:
    """The innermost place in the user's own code that an exception passed through."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if is_users(frame.f_globals.get("__name__"), frame.f_code.co_filename):
            return f"{frame.f_code.co_filename}, line {line}"
    return None


def is_users(module: str | None, file: str) -> bool:
    """Whether code is neither ours, nor Python's, nor an installed library's."""
    # By name, since they may be installed anywhere. typer's sys.exit ends every command.
    ours = (module or "").partition(".")[0] in (*OUR_PACKAGES, "torch", "typer", "click")
    standard = file.startswith(("<frozen ", os.path.dirname(os.__file__) + os.sep))  # noqa: PTH120
    return not (ours or standard or "site-packages" in file or "dist-packages" in file)
