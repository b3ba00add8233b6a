"""The ClientApp. Flower starts a process for each message, so all that lasts is in `context.state`."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp

from fedopt.config.files import parse, read_file
from fedopt.config.resolve import resolve
from fedopt.core.errors import SettingsError
from fedopt.core.messages import Failure, Task, TaskKind, Tensors
from fedopt.core.text import printable
from fedopt.core.validation import validate
from fedopt.data.description import Description
from fedopt.flower.records import HEADER, content, field, from_record, to_record, words_in
from fedopt.transport import contents
from fedopt.transport.participant import Holdings, Participant, public_reason
from fedopt.transport.settings import CODE_KINDS, Own, client_config, own_settings
from fedopt.transport.study import Study, demands

log = logging.getLogger("flwr")

KEPT, STAGED, STAGED_ROUND = "fedopt.kept", "fedopt.staged", "fedopt.staged-round"
STUDY = "fedopt.study"
# What stands under Flower for each option of `fedopt client`, which shared messages name.
TERMS = {
    r"--data( PATH)?": "data=PATH",
    r"--partition( INDEX)?": "partition-id=INDEX",
    r"--set (\S+=VALUE)": r"settings='\1' in the node config",
    r"--device": "device=D in the node config",
    r"--plugin FILE\.py": "`plugins` in the app's config file",
    r"--(model|loss) FILE\.py:FUNCTION": r"`\1` in the app's config file",
}


def client_app(config: str | os.PathLike[str]) -> ClientApp:
    """A ClientApp for `server_app`.

    `config` is the app's own YAML file. It gives the model's and the loss's code and the plugins; other
    settings come from the server, and the data from the node config.
    """
    app = ClientApp()
    for register, answer in (
        (app.query, _Node.greet),
        (app.train, _Node.handle),
        (app.evaluate, _Node.handle),
    ):
        register()(_handler(Path(config), answer))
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
            reply = content(failure=_in_flowers_terms(public_reason(error)))
        return Message(reply, reply_to=message)

    return handle


def _in_flowers_terms(message: str) -> str:
    for option, term in TERMS.items():
        message = re.sub(option, term, message)
    return message


class _Node:
    def __init__(self, config: Path, message: Message, context: Context) -> None:
        self._message, self._state = message, context.state
        self._own = own = _own(config, context)
        self._name = str(context.node_config.get("name", ""))
        if own.data and not self._name:
            raise SettingsError("name: a node with `data` needs a `name` in its node config")
        settings = client_config(text := field(message, "settings", str), own)
        study = Study.offered(str(context.run_id), text)
        if STUDY in self._state:
            Study.model_validate_json(str(self._state[STUDY]["json"])).require_same(study)
        else:
            log.info("study %s asks for %s", study.run, demands(settings))
            self._state[STUDY] = ConfigRecord({"json": study.model_dump_json()})
        self._holdings = Holdings(settings, own, self._name)

    def greet(self) -> RecordDict:
        if self._own.partition is not None:
            return content(name=str(self._own.partition))
        wanted = field(self._message, "summary", bool)
        return content(name=self._name, summary=json.dumps(self._holdings.summary() if wanted else {}))

    def handle(self) -> RecordDict:
        participant, task = self._task()
        outcome = participant.handle(task, self._memory())
        if isinstance(outcome.reply, Failure):
            return content(failure=outcome.reply.reason)
        if task.kind == TaskKind.TRAIN:
            self._state[STAGED] = to_record(outcome.memory)
            self._state[STAGED_ROUND] = ConfigRecord({"round": task.round})
        reply = to_record(contents.reply_tensors(outcome.reply))
        return content(reply, has_test=participant.has_test, remembers=bool(outcome.memory))

    def _task(self) -> tuple[Participant, Task]:
        message, own = self._message, self._own
        description = validate(Description, contents.read_object(field(message, "description", str)))
        number = field(message, "number", int) if own.partition is None else own.partition
        participant = Participant(self._holdings, description, number)
        problem = participant.problem
        if differs := contents.signature_difference(
            field(message, "signature", str), contents.signature(problem)
        ):
            raise SettingsError(f"model: {differs}")
        if field(message, "frozen", bytes) != contents.frozen_digest(problem):
            raise SettingsError("model: the frozen weights on this node are not the server's")
        return participant, contents.read_task(
            field(message, "kind", str), field(message, "round", int), from_record(message.content), problem
        )

    def _memory(self) -> Tensors:
        """What the last training staged is kept only if the server says that its update counted."""
        state = self._state
        if STAGED in state:
            staged = state.pop(STAGED)
            if state.pop(STAGED_ROUND)["round"] == field(self._message, "accepted", int):
                state[KEPT] = staged
        return from_record(state, KEPT) if KEPT in state else {}


def _own(config: Path, context: Context) -> Own:
    node, bundled = context.node_config, resolve(read_file(config) | {"executor": "local"})
    functions = {kind: getattr(getattr(bundled, kind), "function", None) for kind in CODE_KINDS}
    partition = None if "data" in node else node.get("partition-id")
    if partition is not None and not (type(partition) is int and partition >= 0):
        raise SettingsError(f"partition-id: expected a whole number from 0, not {partition!r}")
    return Own(
        data=Path(str(node["data"])).expanduser() if "data" in node else None,
        partition=partition,
        device=str(node.get("device", "auto")),
        overrides=own_settings(words_in(node, "settings"), lambda key, text: parse(text, key)),
        **functions,
    )
