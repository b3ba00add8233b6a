"""Kills a party at a stage of the protocol, and records what reaches the server."""

import os
import signal
from pathlib import Path

import numpy as np

from fedopt.secure_aggregation import executor, messages, site


def maybe_die(round, request):
    """$DIE is a round and a stage. A file marks it as done, since a resume repeats the round."""
    place = f"{round}-{messages.read_request(request).stage}"
    if place in os.environ.get("DIE", "").split() and not (done := Path(f"died-{place}")).exists():
        done.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def handle(self, inner, task, client, memory, original=site.SecureSite.handle):
    if site.MESSAGE in task.broadcast:
        maybe_die(task.round, task.broadcast[site.MESSAGE])
    return original(self, inner, task, client, memory)


def start(self, inner, sites, *rest, original=executor.SecureExecutor.__init__):
    def recorded(task, clients):
        for reply in sites(task, clients):
            if "arrays/delta" in getattr(reply, "tensors", {}) and os.environ.get("RECORD"):
                name = f"upload-{task.round}-{reply.clients[0]}-{os.getpid()}"
                np.savez(name, examples=reply.examples, **reply.stats, **reply.tensors)
            yield reply
        maybe_die(task.round, task.for_client(int(clients[0])).broadcast[site.MESSAGE])

    original(self, inner, recorded, *rest)


site.SecureSite.handle, executor.SecureExecutor.__init__ = handle, start
