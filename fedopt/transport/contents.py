"""Tasks, updates and models as flat tensors and JSON, and back. Malformed input raises ValueError."""

from __future__ import annotations

import hashlib
import json

import torch

from fedopt.backends.problem import Problem
from fedopt.core.layout import Weights
from fedopt.core.messages import Answer, Failure, Reply, Task, TaskKind, Tensors, Updates, prefixed, under
from fedopt.engine.spec import ServerSpec
from fedopt.metrics.sums import bounded
from fedopt.transport.codec import ProtocolError, TensorSpec, dtype_name, pack, packed_size, specs_of

STATISTICS_BYTES = 1 << 12  # allowed in an upload for its example count, loss and the like
METRIC_SUMS_BYTES = 1 << 21
BROADCAST_COPIES = 8  # how many times the model's size an algorithm may send to clients


def task_tensors(task: Task) -> Tensors:
    return {**prefixed("weights", task.weights._asdict()), **prefixed("broadcast", task.broadcast)}


def read_task(kind: str, round: int, tensors: Tensors, problem: Problem) -> Task:
    if kind not in list(TaskKind):
        raise ProtocolError(f"a task is of the unknown kind {kind!r:.80}")
    if kind in (TaskKind.KEY_EXCHANGE, TaskKind.NOISY_COUNT):  # they need no model
        return Task(round, Weights(*map(torch.empty, (0, 0, 0))), under("broadcast", tensors), TaskKind(kind))
    tensors = {name: tensor.to(problem.device) for name, tensor in tensors.items()}
    weights, layout = under("weights", tensors), problem.layout
    expected = zip(Weights._fields, layout.sizes, layout.dtypes, strict=True)
    if {name: (t.shape, t.dtype) for name, t in weights.items()} != {k: ((n,), d) for k, n, d in expected}:
        raise ProtocolError("the weights of a task do not fit the model")
    return Task(round, Weights(**weights), under("broadcast", tensors), TaskKind(kind))


def frozen_size(problem: Problem) -> int:
    return packed_size(specs_of(frozen_tensors(problem)))


def largest_task(problem: Problem) -> int:
    """In bytes."""
    return BROADCAST_COPIES * sum(problem.layout.sizes) * problem.layout.dtype.itemsize + METRIC_SUMS_BYTES


def reply_tensors(reply: Updates | Answer) -> Tensors:
    if isinstance(reply, Answer):
        return bounded(reply.tensors)
    return {"examples": reply.examples, **prefixed("stats", reply.stats), **prefixed("upload", reply.tensors)}


def read_reply(task: Task, client: int, tensors: Tensors) -> Reply:
    """The engine checks shapes, types and values."""
    if task.kind != TaskKind.TRAIN:
        return Answer(client, tensors)
    if "examples" not in tensors:
        return Failure(client, "its update has no example count")
    return Updates(
        task.round, [client], tensors["examples"], under("upload", tensors), under("stats", tensors)
    )


def upload_specs(spec: ServerSpec) -> list[TensorSpec]:
    return [TensorSpec(name, dtype_name(field.dtype), field.shape) for name, field in spec.stages[-1].items()]


def largest_update(spec: ServerSpec) -> int:
    return packed_size(upload_specs(spec)) + STATISTICS_BYTES


def frozen_tensors(problem: Problem) -> Tensors:
    return {name: p.detach() for name, p in problem.model.named_parameters() if not p.requires_grad}


def frozen_digest(problem: Problem) -> bytes:
    digest = hashlib.sha256()
    for chunk in pack(frozen_tensors(problem), 1 << 24):
        for run in chunk:
            digest.update(run)
    return digest.digest()


def signature(problem: Problem) -> str:
    """Each of the model's tensors in words, in the order of the flat vectors."""

    def words(role: str, shape: tuple[int, ...], dtype: torch.dtype) -> str:
        return f"a {role} {list(shape)} {dtype_name(dtype)}"

    groups = zip(("parameter", "buffer", "buffer"), problem.layout.groups, strict=True)
    changing = {slot.name: words(role, slot.shape, slot.dtype) for role, slots in groups for slot in slots}
    frozen = {k: words("frozen parameter", t.shape, t.dtype) for k, t in frozen_tensors(problem).items()}
    return json.dumps(changing | frozen)


def signature_difference(server: str, client: str) -> str | None:
    """How a client's model differs from the server's, naming the first tensor that does."""
    if client == server:
        return None
    ours, theirs = json.loads(server), read_object(client)
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            there, here = theirs.get(name, "missing"), ours.get(name, "missing")
            return f"'{name}' is {there} in the client's model and {here} in the server's"
    moved = [name for name, other in zip(ours, theirs, strict=True) if name != other]
    return (
        f"'{moved[0]}' comes at another place in the client's model than in the server's" if moved else None
    )


def version_difference(server: int, client: int) -> str:
    older = "client" if client < server else "server"
    return f"the client speaks protocol {client} and the server {server}: upgrade fedopt on the {older}"


def read_object(text: str) -> dict:
    """Another party's JSON object."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
    if not isinstance(value, dict):
        raise ValueError("expected a JSON object")
    return value
