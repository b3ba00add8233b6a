"""From raw values to a checked `Config`: plugins, the algorithm's preset, and one readable refusal."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from fedopt.algorithms.base import Algorithm
from fedopt.config.files import anchor
from fedopt.config.schema import Config
from fedopt.errors import SettingsError
from fedopt.models.base import Model
from fedopt.parts import Settings
from fedopt.usercode import load_file

S = TypeVar("S", bound=Settings)


def resolve(given: Mapping[str, Any]) -> Config:
    """Runs the files under `plugins`, so pass only settings that this machine's user wrote."""
    given = anchor(given, Path.cwd())
    plugins = given.get("plugins") or ()
    plugins = plugins if isinstance(plugins, list | tuple) else [plugins]
    for plugin in plugins:
        load_file(str(plugin))
    algorithm = validate(Algorithm, given.get("algorithm", {}), "algorithm")
    settings = _over(algorithm.preset(given), given)
    config = validate(Config, {**settings, "algorithm": algorithm, "plugins": plugins})
    if "model" not in settings and config.data.default_model:
        config = config.model_copy(update={"model": validate(Model, config.data.default_model)})
    config = config.model_copy(
        update={"data": config.data.suited_to(config.loss), "algorithm": algorithm.suited_to(config)}
    )
    for group in config.walk():
        group.check(config)
    return config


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


def _over(preset: Any, given: Any) -> Any:
    """Settings refine a preset's part; naming a part replaces it."""
    if isinstance(preset, str) and isinstance(given, Mapping):
        preset = {"name": preset}
    if not (isinstance(preset, Mapping) and isinstance(given, Mapping)) or "name" in given:
        return given
    return {**preset, **{key: _over(preset.get(key), value) for key, value in given.items()}}
