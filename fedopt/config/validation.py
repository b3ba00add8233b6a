"""Builds any group of settings, with one readable refusal. It imports no part, and so not torch."""

from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from fedopt.errors import SettingsError
from fedopt.parts import Settings

S = TypeVar("S", bound=Settings)


def validate(kind: type[S], given: Any, *path: str) -> S:
    """Build settings, or raise a SettingsError with a line for each wrong key."""
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        problems: dict[str, list[str]] = {}
        for problem in error.errors():
            key = ".".join([*path, *_key(problem, given)])
            problems.setdefault(key, []).append(_reason(problem))
        lines = [f"{key or 'settings'}: {', or '.join(reasons)}" for key, reasons in problems.items()]
        raise SettingsError("\n".join(lines)) from None


def _key(problem: Mapping[str, Any], given: Any) -> list[str]:
    """The dotted path of a problem, less the labels that pydantic adds for a union's branches."""
    keys = []
    for step in problem["loc"]:
        if isinstance(given, list | tuple):
            given = dict(enumerate(given))
        if isinstance(given, Mapping) and step in given:
            given = given[step]
        elif problem["type"] != "missing":
            break
        keys.append(str(step))
    return [*keys, str(problem["ctx"]["key"])] if problem["type"] == "unknown_key" else keys


def _reason(problem: Mapping[str, Any]) -> str:
    message: str = problem["msg"]
    if problem["type"] in ("value_error", "unknown_key"):
        return message.removeprefix("Value error, ")
    if problem["type"] == "missing":
        return "is required"
    if problem["type"] == "model_type":
        message = "should be a mapping of settings"
    return f"{message.removeprefix('Input ')} (got {problem['input']!r:.80})"
