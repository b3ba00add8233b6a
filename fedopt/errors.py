"""The failures that users see as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class FedoptError(Exception):
    exit_status = 1


class InputError(FedoptError, ValueError):
    """Data, a model or a folder cannot be used as given."""

    exit_status = 2


class SettingsError(InputError):
    """A setting is wrong, or does not combine with another. The message starts with its key."""


class RunError(FedoptError, RuntimeError):
    """The run started and could not go on."""


class DivergedError(RunError):
    """The model stopped being finite."""


def suggest(name: object, choices: Iterable[str]) -> str:
    """The nearest valid name and the list of all, as the end of a message."""
    valid = sorted(choices)
    nearest = difflib.get_close_matches(str(name).strip().lower(), valid, n=1, cutoff=0.5)
    hint = f"Did you mean '{nearest[0]}'? " if nearest else ""
    return f"{hint}Valid: {', '.join(valid)}." if valid else "It takes none."


def describe(error: BaseException) -> str:
    """One line for an exception from users' code."""
    return str(error) if isinstance(error, FedoptError) else f"{type(error).__name__}: {error}"
