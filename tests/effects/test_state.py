"""What users' code reads and changes is seen, and is kept for one client or refused by name."""

import io
import itertools
import os
import random
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedopt
from fedopt.backends.effects.snapshot import Snapshot
from tests.effects.support import CLIENTS, FORKED, Net, assert_trained_to, plain_loop, simulate, trained
from tests.support import random_clients


def with_forward(forward, **attributes):
    def make():
        model = type("Model", (Net,), {"forward": forward})()
        for name, make_value in attributes.items():
            setattr(model, name, make_value())
        return model

    return make


@pytest.mark.parametrize("seed", range(20))
def test_a_branch_by_the_models_own_generator_is_not_frozen(seed):
    make = with_forward(
        lambda m, x: m.b(x if m.rng.random() < 0.1 else m.a(x)), rng=lambda: np.random.default_rng(seed)
    )
    assert_trained_to(simulate(make())[0], plain_loop(make))


@pytest.mark.parametrize(
    ("ask", "call"),
    [
        (lambda: time.time() < 0, "time.time"),
        (lambda: np.random.default_rng().random() < 0, ""),
        (lambda: print(end=""), "print"),
    ],
)
def test_a_model_that_reaches_outside_runs_as_in_a_plain_loop(ask, call):
    make = with_forward(lambda m, x: m.b(x if ask() else m.a(x)))
    result, summary = simulate(make())
    assert "one client after another, because it calls" in summary
    assert call in summary
    assert_trained_to(result, plain_loop(make))


def test_a_callbacks_change_to_the_environment_is_seen(monkeypatch):
    make = with_forward(lambda m, x: m.b(x if os.environ.get("SKIP_BLOCK") else m.a(x)))
    result, _ = simulate(make(), executor=FORKED, callbacks=[lambda _: monkeypatch.setenv("SKIP_BLOCK", "1")])
    monkeypatch.undo()
    assert_trained_to(result, plain_loop(make, callback=lambda _: monkeypatch.setenv("SKIP_BLOCK", "1")))


def test_a_log_in_a_hook_gets_the_real_batches_in_order_and_no_trials():
    sizes, model = [], Net()
    model.b.register_forward_hook(lambda _, given, result: sizes.append(len(result)))
    simulate(model, 2, executor=FORKED)
    assert sizes == [4, 4, 1, 4, 2, 4, 4, 4, 4, 1] * 2


def test_a_hook_that_names_the_module_acts_on_each_clients_copy():
    class Tapped(Net):
        def __init__(self):
            super().__init__()
            self.a.register_forward_hook(lambda _, given, result: setattr(self, "tapped", result))

        def forward(self, x):
            return super().forward(x) + self.tapped[:, :3]

    assert_trained_to(simulate(Tapped())[0], plain_loop(Tapped))


def test_a_post_accumulate_hook_runs():
    def make():
        model = Net()
        model.a.weight.register_post_accumulate_grad_hook(
            lambda p: p.grad.clamp_(-0.01, 0.01) is None or None
        )
        return model

    assert_trained_to(simulate(make())[0], plain_loop(make))


@pytest.mark.parametrize("kind", ["closure", "object", "module", "buffer"])
def test_a_callbacks_change_to_the_loss_reaches_forked_workers(kind):
    class Weighted:
        def __call__(self, outputs, targets):
            return self.weight * F.cross_entropy(outputs, targets)

    class WeightedModule(nn.Module):
        forward = Weighted.__call__

    holder = Weighted() if kind in ("closure", "object") else WeightedModule()
    holder.weight = 1
    if kind == "buffer":
        del holder.weight
        holder.register_buffer("weight", torch.tensor(1.0))

    def raise_weight(row):
        if row["round"] == 150:
            holder.weight *= 100

    loss = (lambda *given: holder(*given)) if kind == "closure" else holder
    settings = {"client": {"optimizer": {"lr": 0}}, "callbacks": [raise_weight]}
    history = simulate(Net(), 152, loss=loss, executor=FORKED, **settings)[0].history
    assert history[150]["train_loss"] == pytest.approx(100 * history[149]["train_loss"])


def test_a_callbacks_change_to_the_module_that_was_passed_reaches_training_and_evaluation():
    make = with_forward(lambda m, x: m.b(m.a(x)) / m.heat["value"], heat=lambda: {"value": 1})
    model, heat, (test,) = make(), {"value": 1}, random_clients([300])
    expected = plain_loop(
        with_forward(type(model).forward, heat=lambda: heat),
        callback=lambda row: heat.update(value=row["round"] + 1),
    )
    cool = [lambda row: model.heat.update(value=row["round"] + 1), lambda _: model.eval()]
    result, summary = simulate(model, callbacks=cool, test=test, executor=FORKED)
    assert "stacked" in summary
    assert_trained_to(result, expected)
    scores = result.model.b(result.model.a(test[0])) / 3
    assert result.history[-1]["test_loss"] == pytest.approx(F.cross_entropy(scores, test[1]).item())


def test_a_callback_cannot_freeze_a_layer_unnoticed():
    model = Net()
    with pytest.raises(fedopt.FedoptError, match="requires_grad"):
        simulate(model, callbacks=[lambda _: model.a.requires_grad_(False)])


def test_a_callbacks_change_to_a_dataset_reaches_forked_workers():
    class Scaled(torch.utils.data.Dataset):
        forkable, scale = True, 1

        def __len__(self):
            return 5

        def __getitem__(self, index):
            return CLIENTS[0][0][index] * self.scale, int(CLIENTS[0][1][index])

    def run(executor):
        clients = [Scaled() for _ in range(4)]
        grow = [lambda row: [setattr(each, "scale", row["round"] + 1) for each in clients]]
        return simulate(Net(), clients=clients, callbacks=grow, executor=executor)

    forked, summary = run(FORKED)
    assert "2 forked" in summary
    assert_trained_to(forked, trained(run({"workers": 1})[0].model))


def test_a_rare_draw_follows_the_seed():
    make = with_forward(lambda m, x: m.b(m.a(x)) * (random.random() if len(x) == 2 else 1))
    assert_trained_to(simulate(make())[0], trained(simulate(make(), stack=False, executor=FORKED)[0].model))


def test_a_local_test_uses_the_clients_own_state_and_changes_none():
    def forward(self, x):
        self.steps += 1
        return torch.tensor([0.0, 0, 1]).double() * self.steps + 0 * self.b(x)

    clients = [
        (torch.zeros(size, 6).double(), torch.full((size,), label)) for size, label in [(8, 0), (16, 2)]
    ]
    model = with_forward(forward, steps=int)()
    result, _ = simulate(model, 2, clients, partition={"name": "natural", "local_test": 0.5})
    losses = [
        F.cross_entropy(torch.tensor([0.0, 0, steps + 1]), torch.tensor(y)) for steps, y in [(2, 0), (4, 2)]
    ]
    assert result.history[-1]["test_loss"] == pytest.approx(float(losses[0] + 2 * losses[1]) / 3, rel=1e-6)


def test_an_activation_that_is_only_kept_for_a_look_is_not_stored(tmp_path):
    def forward(self, x):
        self.attention, self.prior = x.new_zeros(500, 500), torch.distributions.Normal(x, 1)
        return self.b(self.a(self.prior.mean))

    make = with_forward(forward)
    assert_trained_to(simulate(make(), out=tmp_path)[0], plain_loop(make))
    assert (tmp_path / "checkpoint.safetensors").stat().st_size < 20_000


def _remembers_an_object(self, x):
    earlier, self.prior = (
        self.prior or torch.distributions.Normal(x.mean(), 1),
        torch.distributions.Normal(x.mean(), 1),
    )
    return self.b(x) + earlier.mean


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (
            with_forward(_remembers_an_object, prior=lambda: None),
            {},
            "'model.prior' is read in a later round",
        ),
        (
            with_forward(lambda m, x: m.b(x) * next(m.steps), steps=itertools.count),
            {},
            "'model.steps', a count",
        ),
        (
            with_forward(lambda m, x: m.b(x) * m.rng.random(), rng=lambda: random.Random(0)),
            {"privacy": {"epsilon": 2}},
            "it changes 'model.rng' in training, and privacy",
        ),
    ],
)
def test_state_that_cannot_be_kept_is_refused_by_name(make, settings, message):
    with pytest.raises(fedopt.InputError, match=message):
        simulate(make(), **settings)


def test_a_penalty_on_the_module_that_was_passed_is_refused():
    model = Net()
    with pytest.raises(fedopt.InputError, match="clients train copies"):
        simulate(model, loss=lambda *given: F.cross_entropy(*given) + model.a.weight.norm())


class Scaled(Net):
    def __init__(self, persistent):
        super().__init__()
        self.register_buffer("scale", torch.ones((), dtype=torch.float64), persistent=persistent)

    def forward(self, x):
        return super().forward(x) * self.scale


def test_a_callbacks_change_to_a_saved_buffer_is_refused_and_the_advice_works():
    saved, unsaved = Scaled(persistent=True), Scaled(persistent=False)
    with pytest.raises(fedopt.InputError, match=r"'scale'.*persistent=False"):
        simulate(saved, callbacks=[lambda row: saved.scale.fill_(2)])
    result, _ = simulate(unsaved, callbacks=[lambda row: unsaved.scale.fill_(2)])

    modules = []

    def make():
        modules.append(Scaled(persistent=False))
        return modules[-1]

    assert_trained_to(result, plain_loop(make, callback=lambda row: [m.scale.fill_(2) for m in modules]))


def test_loading_other_weights_into_the_passed_module_changes_nothing():
    model = Scaled(persistent=True)
    other = {name: tensor + 1 for name, tensor in model.state_dict().items()}
    result, _ = simulate(model, callbacks=[lambda row: model.load_state_dict(other)])
    assert_trained_to(result, plain_loop(lambda: Scaled(persistent=True)))


b = io.StringIO()  # as a layer of `Net` is called


def test_a_global_that_only_shares_an_attributes_name_is_not_watched():
    class Plain(Net):
        def forward(self, x):
            return self.b(self.a(x).tanh())

    watched = Snapshot({"model": Plain()})
    b.write("a log line")
    assert not watched.changed()


def test_a_print_that_a_library_has_replaced_is_seen_too(monkeypatch):
    library = {"__name__": "torch", "original": print}
    monkeypatch.setattr("builtins.print", eval("lambda *a, **k: original(*a, **k)", library))
    _, summary = simulate(with_forward(lambda m, x: print(end="") or m.b(x))())
    assert "because it calls print" in summary
