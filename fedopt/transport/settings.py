"""The settings that a server sends, and the allow-list by which a client takes them.

Only text can name a file or an import. So a client takes numbers, booleans, the names of parts that it has
registered itself, the fixed choices of a setting, and the text of `PLAIN_TEXT`. It refuses all other text,
before anything is built from it. A new setting is therefore refused until it is listed here.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, get_args

from fedopt.config.files import override
from fedopt.config.schema import Config
from fedopt.core.devices import choose_device
from fedopt.core.errors import InputError, SettingsError, suggest
from fedopt.core.parts import KINDS, Part, Settings
from fedopt.core.usercode import load_function
from fedopt.core.validation import validate
from fedopt.data.rules import POLICY
from fedopt.metrics.custom import with_local_code
from fedopt.transport.contents import read_object
from fedopt.transport.credentials import Credentials
from fedopt.transport.policy import Policy
from fedopt.transport.server_setup import site_source

# Each machine sets these for itself.
NOT_SHARED = {key for key, mark in Config.incidental().items() if not mark.sent}
# Settings of built-in parts whose text only picks a metric, or columns and labels of the site's own data.
PLAIN_TEXT = {
    "data": (
        *("label", "classes", "inputs", "features", "ignore", "categorical", "missing", "weight", "names"),
        *("client", "site_column", "split_column", "split", "test_split", "subset", "sheet"),
        *("delimiter", "encoding", "group", "alphabet", "event", "event_values", "dates", "indicate_gaps"),
    ),
    "algorithm": ("head",),
    "loss": ("class_weights",),
    "metric": ("key",),
    "schedule": ("monitor",),
}
HUGGING_FACE_NAMES = ("dataset", "tokenizer")  # sites need neither: the description holds the tokenizer
PLAIN_SECTIONS = ("personal",)  # patterns of tensor names
CODE_KINDS = ("model", "loss")
# What a client acts on, and its own user may therefore set.
CLIENT_SECTIONS = (
    "seed",
    "data",
    "partition",
    "model",
    "loss",
    "algorithm",
    "finetune",
    "client",
    "compression",
    "stack",
)
SERVER_DATA = ("data", "data.name", "data.test_path", "data.test_examples")
SET_BY_OPTION = {
    "device": "--device",
    "plugins": "--plugin FILE.py",
    "data.path": "--data PATH",
    "metrics": "--metric FILE.py:FUNCTION",
}
MERGED_LISTS = ("data.ignore", "data.categorical")  # a site's list adds to the server's


@dataclass(frozen=True)
class ClientOptions:
    """What the user of a client has given, on the command line or in Flower's node config."""

    data: Any = None  # a Path, FILE.py:FUNCTION, or from Python the data or its function
    partition: int | None = None
    model: Any = None  # FILE.py:FUNCTION, or from Python the object itself
    loss: Any = None
    device: str = "auto"
    overrides: Mapping[str, Any] = field(default_factory=dict)  # by dotted path
    policy: Policy = field(default_factory=Policy)
    metrics: Sequence[str] = ()  # each FILE.py:FUNCTION or KEY=FILE.py:FUNCTION
    credentials: Credentials | None = None
    state: Path | None = None  # its folder, the same for all studies

    def __post_init__(self) -> None:
        if self.partition is not None and not isinstance(self.data, Path | None):
            raise SettingsError("--partition: it takes a share of a file. A site's own function needs none.")
        for key in self.overrides:
            section = key.partition(".")[0]
            if option := SET_BY_OPTION.get(key):
                raise SettingsError(f"{key}: a client takes this as {option}")
            if section not in Config.model_fields:
                raise SettingsError(f"{key}: unknown setting. {suggest(section, CLIENT_SECTIONS)}")
            if section not in CLIENT_SECTIONS or key in SERVER_DATA:
                raise SettingsError(
                    f"{key}: the server applies this setting, so it would do nothing at a client. "
                    "Ask for it in the study's config."
                )

    @property
    def data_settings(self) -> dict[str, Any]:
        """The `data` section as far as this site itself has given it, with its policy's rules."""
        return {**override({}, self.overrides).get("data", {}), POLICY: self.policy.data_rules}

    def check(self) -> None:
        """Check the device and the user's code, without waiting for a server."""
        validate(Config, {"device": self.device})
        choose_device(self.device)
        for reference in (
            self.data,
            self.model,
            self.loss,
            *(each.split("=", 1)[-1] for each in self.metrics),
        ):
            if isinstance(reference, str) and ".py:" in reference:
                load_function(reference)


def as_data(given: Any) -> Any:
    """`ClientOptions.data` for what the user gave: text is a path, unless it names a function."""
    if not isinstance(given, str | os.PathLike):
        return given
    if (path := Path(given).expanduser()).exists():
        return path
    if ".py:" not in str(path):
        raise InputError(f"--data: {path} does not exist")
    return str(path)


def default_state_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "fedopt").expanduser()


def parse_overrides(words: Iterable[str], read: Callable[[str, str], Any]) -> dict[str, Any]:
    """KEY=VALUE words by dotted path, with each value from `read(key, text)`."""
    pairs = []
    for word in words:
        key, equals, text = (part.strip() for part in word.partition("="))
        if not equals:
            raise SettingsError(f"--set: expected KEY=VALUE, not {word!r}")
        pairs.append((key, read(key, text)))
    return merge_overrides(pairs)


def merge_overrides(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    overrides: dict[str, Any] = {}
    for key, value in pairs:
        # A mapping refines the server's data, so that nothing else in it is lost.
        whole = key == "data" and isinstance(value, Mapping)
        for path, item in ((f"data.{k}", v) for k, v in value.items()) if whole else [(key, value)]:
            overrides[path] = _joined(overrides.get(path), item) if path in MERGED_LISTS else item
    return overrides


def _joined(*lists: Any) -> list[Any]:
    return [
        item for each in lists if each is not None for item in (each if isinstance(each, list) else [each])
    ]


class _LocalText(str):
    """Given by the client's own user, so the allow-list does not apply."""


def shared_settings(config: Config) -> str:
    """What the server sends to clients: JSON, without its paths."""
    settings = {key: value for key, value in config.dump().items() if key not in NOT_SHARED}
    data = settings["data"]
    if data.get("test_path") and data.get("test_fraction", 0) is None:
        data["test_fraction"] = 0  # as its default is, where the server has test data
    for key, value in config.data:
        if isinstance(value, PurePath) or (key in HUGGING_FACE_NAMES and site_source(config)):
            data.pop(key, None)
    for kind in CODE_KINDS:
        if (part := getattr(config, kind)) is not None:
            settings[kind] = {**part.dump(), "name": part.name}
            settings[kind].pop("function", None)
    for metric in settings["metrics"]:
        metric.pop("function", None)
    settings["server"] = {key: settings["server"][key] for key in ("clients_per_round", "quorum")}
    settings["needs_accuracy"] = config.client.reports_accuracy
    settings["from_plugins"] = [label for _, label, part in _client_parts(config) if not part.is_built_in()]
    return json.dumps(settings)


def client_config(text: str, options: ClientOptions) -> Config:
    """The server's settings under the client's `options`. Nothing that `text` names is run or read."""
    try:
        settings = {key: value for key, value in read_object(text).items() if key not in NOT_SHARED}
        accuracy = settings.pop("needs_accuracy", False) is True
        from_plugins = given if isinstance(given := settings.pop("from_plugins", []), list) else []
        for kind in CODE_KINDS:
            settings[kind] = _with_local_code(kind, settings.get(kind), getattr(options, kind))
        settings["metrics"] = with_local_code(settings.get("metrics"), options.metrics, _LocalText)
        path = {"data.path": str(options.data)} if isinstance(options.data, Path) else {}
        local = {**options.overrides, **path}
        if path and "path" not in _part(KINDS["data"], settings.get("data", {}), "data").model_fields:
            raise SettingsError("--data: the server's data comes from no file. Give --partition INDEX alone.")
        server_data = settings["data"] if isinstance(settings.get("data"), dict) else {}
        for key in local.keys() & MERGED_LISTS:
            local[key] = _joined(server_data.get(key.removeprefix("data.")), local[key])
        if all(type(count) is int for count in (server_data.get("min_count"), local.get("data.min_count"))):
            local["data.min_count"] = max(server_data["min_count"], local["data.min_count"])
        settings = override(settings, {**_mark_local(local), "device": _LocalText(options.device)})
        settings = _check_group(Config, settings, "")
    except SettingsError:
        raise
    except (ValueError, RecursionError) as error:
        raise SettingsError(f"the server's settings are malformed: {error}") from None
    config = validate(Config, settings)
    _check_plugins(config, from_plugins, options)
    config = config.model_copy(update={"client": config.client.reporting_accuracy(accuracy)})
    if any(key.startswith("client") for key in options.overrides):
        config.client.check(config)
    if "partition.local_test" in options.overrides and config.data.held_fraction:
        raise SettingsError("partition.local_test: this site holds out rows already. Set data.test_fraction.")
    return config.model_copy(update={"data": config.data.suited_to(config.loss)})


def _client_parts(config: Config) -> Iterator[tuple[str, str, Part]]:
    """Each part that a client runs, after its section and its kind and name."""
    for section in CLIENT_SECTIONS:
        if isinstance(group := getattr(config, section), Settings):
            parts = (part for part in group.walk() if isinstance(part, Part))
            yield from ((section, f"{part.kind} {part.name}", part) for part in parts)


def _check_plugins(config: Config, from_plugins: list[Any], options: ClientOptions) -> None:
    """A plugin may take the name of a built-in part, so equal names do not make two parts the same."""
    own_sections = {key.partition(".")[0] for key in options.overrides}
    for section, label, part in _client_parts(config):
        if part.is_built_in() and label in from_plugins:
            raise SettingsError(
                f"{section}: the server's {label} is its own, not the built-in one. "
                "Load this site's copy with --plugin FILE.py."
            )
        if not (part.is_built_in() or label in from_plugins or section in own_sections):
            raise SettingsError(f"{section}: the server's {label} is built in, and a plugin here replaces it")


def _with_local_code(kind: str, given: Any, reference: Any) -> Any:
    """The site's own function, with the numbers that the server passes to its counterpart."""
    name = given.get("name") if isinstance(given, dict) else given
    if reference is None:
        if name in ("file", "python"):
            raise SettingsError(
                f"the server's {kind} is its own code, and a client runs no code that the server names. "
                f"Give this site's copy with --{kind} FILE.py:FUNCTION."
            )
        return given
    if not isinstance(reference, str):
        return validate(KINDS[kind], reference, kind)
    part = _mark_local(KINDS[kind].expand({"name": reference}))
    return {**given, **part} if isinstance(given, dict) and name == part["name"] else part


def _mark_local(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _mark_local(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_mark_local(item) for item in value]
    return _LocalText(value) if isinstance(value, str) else value


def _check_group(group: type[Settings], given: Any, path: str) -> Any:
    if isinstance(given, str) and issubclass(group, Part):
        given = {"name": given}
    if isinstance(given, Part):  # JSON holds no such object, so it is the site's own
        return given
    if not isinstance(given, dict):
        return _check_value(Any, given, path)
    checked: dict[str, Any] = {}
    plain: tuple[str, ...] = PLAIN_SECTIONS if group is Config else ()
    if issubclass(group, Part):
        group = _part(group, given, path)
        checked["name"], plain = group.name, PLAIN_TEXT.get(group.kind, ()) if group.is_built_in() else ()
    for key, value in given.items():
        if key not in checked:
            annotation = group.model_fields[key].annotation if key in group.model_fields else Any
            inner = f"{path}.{key}".lstrip(".")
            checked[key] = value if key in plain else _check_value(annotation, value, inner)
    return checked


def _check_value(annotation: Any, value: Any, path: str) -> Any:
    """`value`, if the allow-list has it."""
    choices = list(_choices(annotation))
    types = [choice for choice in choices if isinstance(choice, type)]
    if value is None or (isinstance(value, str) and value in choices):
        return value
    if isinstance(value, list):
        return [_check_value(annotation, item, path) for item in value]
    if group := next((each for each in types if issubclass(each, Settings)), None):
        return _check_group(group, value, path)
    if isinstance(value, _LocalText):
        return str(value)
    if isinstance(value, dict) and all(str(key).isidentifier() for key in value):
        return {key: _check_value(Any, item, f"{path}.{key}") for key, item in value.items()}
    if isinstance(value, bool | int | float) and not any(issubclass(each, PurePath) for each in types):
        return value
    raise SettingsError(
        f"{path!s:.80}: the server asks for {value!r:.80}, and a client takes no such text from a server. "
        f"If it is right for this site, pass it yourself with --set {path!s:.80}=VALUE."
    )


def _part(kind: type[Part], given: Any, path: str) -> type[Part]:
    name = given.get("name", kind.default_name) if isinstance(given, dict) else given
    if not isinstance(name, str) or name not in kind.registered():
        raise SettingsError(
            f"{path}: the server's {kind.kind} {name!r:.80} is not built in, and a client runs no code that "
            "the server names. Load this site's copy with --plugin FILE.py."
        )
    return kind.registered()[name]


def _choices(annotation: Any) -> Iterator[Any]:
    """The types and literal values inside an annotation."""
    if arguments := get_args(annotation):
        for argument in arguments:
            yield from _choices(argument)
    else:
        yield annotation
