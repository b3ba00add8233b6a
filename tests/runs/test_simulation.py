"""A run that its caller steps through, interrupts, or starts from an unusual state."""

import contextlib
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fedopt
from tests.support import assert_same_state, plain_fedavg, random_clients

CLIENTS = dict(zip("abc", random_clients([9, 14, 6]), strict=True))
SMALL = {"clients": CLIENTS, "model": "linear", "rounds": 5, "device": "cpu"}


def interrupt_after(round):
    def stop(row):
        if row["round"] == round:
            raise KeyboardInterrupt

    return stop


def test_a_loop_breaks_and_another_carries_on_to_the_same_bits(tmp_path):
    with fedopt.Simulation(**SMALL, out=tmp_path) as simulation:
        assert simulation.result().history == []
        for row in simulation:
            if row["round"] == 2:
                break
        early = simulation.result()
        assert_same_state(simulation.model, load_file(tmp_path / "model.safetensors"), 0)
        simulation.model.requires_grad_(False)[-1].weight.zero_()
        assert [row["round"] for row in simulation] == [3, 4, 5]
    assert len(early.history) == 2
    assert_same_state(early.model, fedopt.simulate(**SMALL | {"rounds": 2}).model, 0)
    assert_same_state(simulation.result().model, fedopt.simulate(**SMALL).model, 0)


def test_a_simulation_that_was_left_resumes(tmp_path):
    with fedopt.Simulation(**SMALL, out=tmp_path) as simulation:
        next(simulation)
    with pytest.raises(fedopt.RunError, match="closed"):
        next(simulation)
    next(fedopt.Simulation(**SMALL, out=tmp_path, resume=True))  # never closed
    resumed = fedopt.Simulation(**SMALL, out=tmp_path, resume=True)
    assert [row["round"] for row in resumed] == [3, 4, 5]
    assert_same_state(resumed.model, fedopt.simulate(**SMALL).model, 0)


def test_two_simulations_take_turns_and_leave_the_caller_its_threads():
    threads, methods = torch.get_num_threads(), ("fedavg", "scaffold")
    first, second = (fedopt.Simulation(**SMALL, algorithm=name) for name in methods)
    for _ in zip(first, second, strict=True):
        assert torch.get_num_threads() == threads
    assert torch.get_num_threads() == threads
    for simulation, name in zip((first, second), methods, strict=True):
        assert_same_state(simulation.model, fedopt.simulate(**SMALL, algorithm=name).model, 0)


def test_updates_are_each_clients_change():
    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)).double()
    client = {"optimizer": {"name": "sgd", "lr": 0.1}, "batch_size": 7, "shuffle": False}
    settings = SMALL | {"model": model, "algorithm": "fedavg", "client": client, "rounds": 2}
    with fedopt.Simulation(**settings, keep_updates=True) as simulation:
        start = simulation.model
        for _ in simulation:
            assert simulation.updates.keys() == CLIENTS.keys()
            for name, data in CLIENTS.items():
                end = plain_fedavg(start.train(), [data], lambda p: torch.optim.SGD(p, 0.1), batch=7)
                change = {key: end[key] - value for key, value in start.state_dict().items()}
                torch.testing.assert_close(simulation.updates[name], change)
            start = simulation.model


@pytest.mark.parametrize(
    "method", [{"algorithm": "fedbn"}, {"algorithm": "scaffold"}, {"compression": "top-k"}, {}]
)
def test_keeping_updates_leaves_the_result_alone(method):
    settings = SMALL | {"model": {"hidden": [4], "norm": "batch", "dtype": "float64"}, **method}
    simulation = fedopt.Simulation(**settings, keep_updates=True)
    assert_same_state(simulation.finish().model, fedopt.simulate(**settings).model, 1e-6)
    assert simulation.updates["a"].keys() == simulation.model.state_dict().keys()


def test_privacy_keeps_single_updates_to_itself():
    with pytest.raises(fedopt.SettingsError, match="keep_updates"):
        fedopt.Simulation(privacy={"epsilon": 2}, keep_updates=True)


def test_an_interrupted_simulate_has_its_result_on_the_exception():
    with pytest.raises(KeyboardInterrupt) as stop:
        fedopt.simulate(**SMALL, callbacks=[interrupt_after(3)])
    assert len(stop.value.result.history) == 3
    assert_same_state(stop.value.result.model, fedopt.simulate(**SMALL | {"rounds": 3}).model, 0)


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_within_a_round(presses):
    class Pressing(fedopt.Algorithm):
        def server_update(self, aggregate, state, population):
            rounds.append(None)
            for _ in range(presses if len(rounds) == 3 else 0):
                signal.raise_signal(signal.SIGINT)
            return aggregate.tensors

    rounds = []
    with fedopt.Simulation(**SMALL, algorithm=Pressing()) as simulation:
        with pytest.raises(KeyboardInterrupt):
            list(simulation)
        assert len(simulation.result().history) == 4 - presses
        if presses == 1:
            assert len(list(simulation)) == 2
    expected = fedopt.simulate(**SMALL | {"rounds": 5 if presses == 1 else 2}, algorithm="fedavg")
    assert_same_state(simulation.result().model, expected.model, 0)


@contextlib.contextmanager
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def torch_state():
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
    return *modes, torch.get_default_dtype(), torch.get_default_device(), torch.get_num_threads()


@pytest.mark.parametrize("stack", [True, False])
@pytest.mark.parametrize(
    "mode",
    [
        lambda: torch.autocast("cpu"),
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.device("meta"),
        float64_by_default,
    ],
)
def test_the_callers_modes_neither_change_the_result_nor_are_changed(mode, stack, tmp_path):
    model = nn.Sequential(nn.Linear(6, 4), nn.ReLU(), nn.Linear(4, 3))
    settings = SMALL | {"model": model, "test": CLIENTS["a"], "rounds": 2, "stack": stack}
    with mode():
        before = torch_state()
        inside = fedopt.simulate(**settings, out=tmp_path)
        assert torch_state() == before
    assert_same_state(inside.model, fedopt.simulate(**settings).model, 1e-6)


@pytest.mark.parametrize("module", ["typer", "torch._tensor"])
def test_ctrl_c_during_start_up_is_quiet(module, tmp_path):
    script = f"""
import signal, sys
class Press:
    def find_spec(self, name, *_):
        if name == {module!r}:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise ImportError("as an extension module would say")
sys.meta_path.insert(0, Press())
from fedopt.cli import main
main()
"""
    done = subprocess.run([sys.executable, "-c", script, "simulate"], capture_output=True, cwd=tmp_path)
    assert (done.returncode, done.stderr, list(tmp_path.iterdir())) == (130, b"", [])
