"""The ClientApp. Flower starts a process for each message, so all that lasts is in `context.state`."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedopt.config.files import parse, read_file
from fedopt.config.resolve import resolve
from fedopt.core.errors import SettingsError
from fedopt.core.messages import Failure, Task, Tensors
from fedopt.core.text import printable
from fedopt.core.validation import validate
from fedopt.data.description import Description
from fedopt.flower.records import HEADER, content, field, from_record, to_record, words_in
from fedopt.metrics.custom import FileMetric
from fedopt.transport import contents
from fedopt.transport.participant import ClientData, Participant, public_reason
from fedopt.transport.policy import Policy
from fedopt.transport.policy_file import PolicyFile
from fedopt.transport.settings import (
    CODE_KINDS,
    ClientOptions,
    as_data,
    default_state_folder,
    parse_overrides,
)
from fedopt.transport.study import Study, describe_study, read_study

log = logging.getLogger("flwr")

STUDY, VERSION = "fedopt.study", "fedopt.state-"  # keys in `context.state`; a round follows the second
# Messages name the options of `fedopt client`. These are their counterparts under Flower.
OPTION_NAMES = {
    r"--data( PATH)?": "data=PATH",
    r"--partition( INDEX)?": "partition-id=INDEX",
    r"--set (\S+=VALUE)": r"settings='\1' in the node config",
    r"--device": "device=D in the node config",
    r"--plugin FILE\.py": "`plugins` in the app's config file",
    r"--metric \S+": "`metrics` in the app's config file",
    r"--(model|loss) FILE\.py:FUNCTION": r"`\1` in the app's config file",
}


def client_app(config: str | os.PathLike[str]) -> ClientApp:
    """A ClientApp for `server_app`.

    Args:
        config: the app's YAML file, for the model's and the loss's code and the plugins. Other settings
            come from the server, and the data from the node config.
    """
    app = ClientApp()
    app.query()(_handler(Path(config), _Node.greet))
    app.train()(_handler(Path(config), _Node.handle))
    app.evaluate()(_handler(Path(config), _Node.handle))
    return app


def _handler(config: Path, answer: Callable[[_Node], RecordDict]) -> Callable[[Message, Context], Message]:
    def handle(message: Message, context: Context) -> Message:
        try:
            if "notice" in message.content.config_records.get(HEADER, ()):
                log.error("the run has failed: %s", printable(field(message, "notice", str)))
                reply = content()
            else:
                reply = answer(_Node(config, message, context))
        except Exception as error:
            # Flower would send the exception's text to the server, and that can quote the data.
            log.exception("fedopt could not answer the server")
            reply = content(failure=_with_flower_options(public_reason(error)))
        return Message(reply, reply_to=message)

    return handle


def _with_flower_options(message: str) -> str:
    for option, term in OPTION_NAMES.items():
        message = re.sub(option, term, message)
    return message


class _Node:
    def __init__(self, config: Path, message: Message, context: Context) -> None:
        self._message, self._state, self._run = message, context.state, str(context.run_id)
        self._options = options = _options(config, context)
        self._name = str(context.node_config.get("name", ""))
        if options.data is not None and not self._name:
            raise SettingsError("name: a node with `data` needs a `name` in its node config")
        accepted = (
            Study.model_validate_json(str(self._state[STUDY]["json"])) if STUDY in self._state else None
        )
        settings, study = read_study(self._run, field(message, "settings", str), options, accepted)
        if accepted is None:
            log.info("study %s asks for %s", study.run, describe_study(settings))
            self._state[STUDY] = ConfigRecord({"json": study.model_dump_json()})
        self._data = ClientData(settings, options, self._name)

    def greet(self) -> RecordDict:
        if self._options.partition is not None:
            return content(name=str(self._options.partition))
        summary = self._data.summary() if field(self._message, "summary", bool) else {}
        count = self._data.count() if field(self._message, "count", bool) else 0
        return content(name=self._name, summary=json.dumps(summary), examples=count)

    def handle(self) -> RecordDict:
        (participant, task), versions = self._task(), _StateRecords(self._state)
        reply = participant.handle(task, versions, field(self._message, "accepted", int))
        if isinstance(reply, Failure):
            return content(failure=reply.reason)
        return content(to_record(reply), has_test=participant.has_test, remembers=bool(versions.stored()))

    def _task(self) -> tuple[Participant, Task]:
        message, options = self._message, self._options
        description = validate(Description, contents.read_object(field(message, "description", str)))
        number = field(message, "number", int) if options.partition is None else options.partition
        participant = Participant(self._data, description, number, run=self._run)
        problem = participant.problem
        signature = field(message, "signature", str)
        if differs := contents.signature_difference(signature, contents.signature(problem)):
            raise SettingsError(f"model: {differs}")
        if field(message, "frozen", bytes) != participant.frozen_digest:
            raise SettingsError("model: the frozen weights on this node are not the server's")
        return participant, contents.read_task(
            field(message, "kind", str), field(message, "round", int), from_record(message.content), problem
        )


class _StateRecords:
    """`StateVersions` in a node's `context.state`, a record each."""

    def __init__(self, state: RecordDict) -> None:
        self._state = state

    def __str__(self) -> str:
        return "this node's context"

    def stored(self) -> set[str]:
        return {key for key in self._state if key.startswith(VERSION)}

    def read(self, round: int) -> Tensors:
        return from_record(self._state, key) if (key := f"{VERSION}{round}") in self._state else {}

    def write(self, round: int, state: Tensors, keep: Collection[int]) -> None:
        for key in self.stored() - {f"{VERSION}{kept}" for kept in keep}:
            del self._state[key]
        self._state[f"{VERSION}{round}"] = to_record(state)


def _options(config: Path, context: Context) -> ClientOptions:
    node, bundled = context.node_config, resolve(read_file(config) | {"executor": "local"})
    functions = {kind: getattr(getattr(bundled, kind), "function", None) for kind in CODE_KINDS}
    partition = None if "data" in node else node.get("partition-id")
    if partition is not None and not (type(partition) is int and partition >= 0):
        raise SettingsError(f"partition-id: expected a whole number from 0, not {partition!r}")
    return ClientOptions(
        data=as_data(str(node["data"])) if "data" in node else None,
        partition=partition,
        device=str(node.get("device", "auto")),
        overrides=parse_overrides(words_in(node, "settings"), lambda key, text: parse(text, key)),
        policy=PolicyFile(Path(str(node["policy"]))).policy if "policy" in node else Policy(),
        metrics=[
            f"{each.logged_as}={each.function}" for each in bundled.metrics if isinstance(each, FileMetric)
        ],
        state=Path(str(node["state"])).expanduser() if "state" in node else default_state_folder(),
        **functions,
    )
