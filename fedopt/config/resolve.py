"""From raw values to a checked `Config`: plugins, the algorithm's preset, and what cannot combine."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedopt.algorithms.base import Algorithm
from fedopt.config.files import anchor, read_file
from fedopt.config.schema import Config
from fedopt.config.validation import validate
from fedopt.models.base import Model
from fedopt.usercode import load_file


def resolve(given: Mapping[str, Any], resumed: Path | None = None) -> Config:
    """Runs the files under `plugins`, so pass only settings that this machine's user wrote.

    `resumed` is the folder of a run to carry on with, which keeps the defaults that it started with.
    """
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
    if resumed is not None and (stored := resumed.expanduser() / "config.yaml").is_file():
        config = config.resuming(read_file(stored))
    config = config.model_copy(
        update={"data": config.data.suited_to(config.loss), "algorithm": config.algorithm.suited_to(config)}
    )
    for group in config.walk():
        group.check(config)
    return config


def _over(preset: Any, given: Any) -> Any:
    """Settings refine a preset's part; naming a part replaces it."""
    if isinstance(preset, str) and isinstance(given, Mapping):
        preset = {"name": preset}
    if not (isinstance(preset, Mapping) and isinstance(given, Mapping)) or "name" in given:
        return given
    return {**preset, **{key: _over(preset.get(key), value) for key, value in given.items()}}
