"""ClientApps called in this process, for the cases that would take minutes on a SuperLink."""

import copy
import itertools

import pytest
from flwr.app import Context, Error, Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity


@pytest.fixture(autouse=True)
def inside_flower(monkeypatch):
    """Flower builds messages only in a process that its runtime has given an identity."""
    for name in ("_task_id", "_run_id", "_node_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)


class FakeGrid:
    def __init__(self, app, node_configs, tamper=lambda message, reply: reply):
        """`tamper` may change a reply, or lose it by returning None. Replies come back last first."""
        self._app, self._tamper, self._replies, self._ids = app, tamper, {}, itertools.count(1)
        self.nodes, self.sent = {}, []
        for node, config in enumerate(node_configs, 100):
            self.join(node, config)

    def join(self, node, config):
        self.nodes[node] = Context(1, node, config, RecordDict(), {})

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        for message in messages:
            message.metadata.__dict__["_message_id"] = sent = str(next(self._ids))
            self.sent.append(message)
            try:
                reply = self._app(copy.deepcopy(message), self.nodes[message.metadata.dst_node_id])
            except Exception as error:
                reply = Message(Error(2, repr(error)), reply_to=message)
            if (reply := self._tamper(message, reply)) is not None:
                self._replies[sent] = reply
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, ids):
        return [self._replies.pop(sent) for sent in reversed(ids) if sent in self._replies]

    def send_and_receive(self, messages, timeout=None):
        return self.pull_messages(self.push_messages(list(messages)))
