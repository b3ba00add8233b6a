"""Whatever state a model, loss and callback have, each way of running them gives a plain loop's result."""

import tempfile
from types import SimpleNamespace

import numpy as np
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from tests.effects.support import FORKED, ONE_CORE, THREADS, Net, assert_trained_to, plain_loop, simulate

GAIN = 1.0
HIDDEN = ["generator", "dict", "late", "teacher", "buffer", "activation", "shared count", "shared generator"]
TUNED = ["global", "closure", "class", "array", "tensor", "loss"]
OUTPUTS = {"tensor": lambda s, h: s, "tuple": lambda s, h: (s, h), "dict": lambda s, h: {"h": h, "logits": s}}


def program(hidden, tuned, outputs, counting_loss):
    """A user's script, as a new process would run it."""
    globals()["GAIN"] = scale = 1.0
    shared = SimpleNamespace(calls=0, rng=np.random.default_rng(1), losses=0)
    array, tensor, penalty = np.ones(2), torch.ones(6, dtype=torch.float64), [0.1]

    class Model(Net):
        shift = 0.0

        def __init__(self):
            super().__init__()
            self.rng, self.counts, self.alarms = np.random.default_rng(0), {"steps": 0}, 0
            self.teacher = nn.Parameter(self.a.weight.detach().clone(), requires_grad=False)
            self.register_buffer("mean", torch.zeros(6, dtype=torch.float64), persistent=False)

        def forward(self, x):
            h = (self.a(x) * GAIN * scale * float(array[1]) * (tensor + 1) + self.shift).tanh()
            if "generator" in hidden and self.rng.random() < 0.3:
                h = x
            if "dict" in hidden:
                self.counts["steps"] += 1
                h = h * min(1, self.counts["steps"] / 5)
            if "late" in hidden:  # only on a batch that no trial has
                self.alarms += len(x) == 1
                h = h + self.alarms
            if "teacher" in hidden:
                self.teacher.data.lerp_(self.a.weight.data, 0.5)
                h = h + x @ self.teacher.clone().T
            if "buffer" in hidden:
                self.mean = 0.5 * self.mean + x.mean(0)
                h = h - self.mean
            if "activation" in hidden:
                self.features = h
            if "shared count" in hidden:
                shared.calls += 1
                h = h * (1 + shared.calls % 3)
            if "shared generator" in hidden and shared.rng.random() < 0.3:
                h = -h
            return OUTPUTS[outputs](self.b(h), h)

    def loss(given, targets):
        scores, h = (
            (given["logits"], given["h"])
            if outputs == "dict"
            else given
            if outputs == "tuple"
            else [given] * 2
        )
        if counting_loss and len(targets) == 2:
            shared.losses += 1
        return F.cross_entropy(scores, targets) + penalty[0] * (1 + shared.losses) * (h.norm() - 2).relu()

    def callback(row):
        nonlocal scale
        value = 1 + row["round"] // 2 * 0.5
        if "global" in tuned:
            globals()["GAIN"] = value
        if "closure" in tuned:
            scale = value
        if "class" in tuned:
            Model.shift = value - 1
        if "array" in tuned:
            array[1] = value
        if "tensor" in tuned:
            tensor.fill_(value)
        if "loss" in tuned:
            penalty[0] = 0.1 * value

    return Model, loss, callback


@settings(max_examples=25, phases=[Phase.generate])
@given(
    hidden=st.sets(st.sampled_from(HIDDEN), max_size=2),
    tuned=st.sets(st.sampled_from(TUNED), max_size=2),
    outputs=st.sampled_from(sorted(OUTPUTS)),
    counting_loss=st.sampled_from([False, False, True]),
)
def test_every_path_and_a_resumed_run_equal_a_plain_loop(hidden, tuned, outputs, counting_loss):
    def run(rounds=4, after=0, **settings):
        make, loss, callback = program(hidden, tuned, outputs, counting_loss)
        callback({"round": after})
        return simulate(make(), rounds, loss=loss, callbacks=[callback], **settings)

    make, loss, callback = program(hidden, tuned, outputs, counting_loss)
    expected = plain_loop(make, loss, 4, callback)
    result, summary = run(executor=FORKED)
    assert_trained_to(result, expected)
    assert ("stacked, up to" in summary) == (hidden <= {"late"})
    assert_trained_to(run(executor=THREADS)[0], expected)
    for executor in (ONE_CORE, THREADS, FORKED):
        assert_trained_to(run(stack=False, executor=executor)[0], expected)
    with tempfile.TemporaryDirectory() as out:
        run(2, out=out)
        assert_trained_to(run(after=2, out=out, resume=True)[0], expected)
