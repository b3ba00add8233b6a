"""Clients and servers that fail, stall and come back."""

import os
import signal
import subprocess
import sys

import pytest
import torch

from tests.deployment.lab import PLUGIN, SECONDS, all_exit, steered, until
from tests.deployment.relay import cutting_relay


def counted(lab):
    return [line["clients"] for line in lab.rows(name="clients")]


def test_bad_updates_are_left_out_and_named(lab):
    server = lab.server(*steered(4, "rounds=2", "server.quorum=1"))
    clients = [
        lab.client(index, FAULT=fault) for index, fault in enumerate(["none", "nan", "shape", "crash"])
    ]
    all_exit(server, *clients)
    assert counted(lab) == [["c0"], ["c0"]]
    assert all(tensor.isfinite().all() for tensor in lab.model().values())
    server.says("client c1 is left out: .*not finite")
    server.says(r"client c2 is left out: its 'delta' is \[1, 1\]")
    server.says("client c3 is left out: it failed with KeyError")
    assert "patient" in clients[3].log and "patient" not in server.log


def test_a_run_without_a_usable_update_fails_on_both_sides(lab):
    server, client = lab.server(*steered(1)), lab.client(0, FAULT="shape")
    server.exits(1, "no usable update.*client c0")
    client.exits(1, "the run has failed")


def test_a_client_may_start_first_and_restart_within_a_round(lab):
    hold, early = lab.hold(1, 2), lab.client(1)
    early.says("cannot reach the server")
    server, other = lab.server(*steered(2, "rounds=3", "deployment.grace=60")), lab.client(0)
    lab.holds(1, 2)
    early.kill()
    hold.unlink()
    all_exit(lab.client(1), server, other)
    assert counted(lab) == [["c0", "c1"]] * 3


def test_a_killed_client_costs_a_round_the_grace_period_and_a_latecomer_joins(lab):
    lab.hold(1, 2)
    pause = lab.hold(0, 3)
    settings = steered(3, "rounds=4", "deployment.grace=0.5", "deployment.clients=2", "server.quorum=1")
    server, first, killed = lab.server(*settings), lab.client(0), lab.client(1)
    lab.holds(1, 2)
    killed.kill()
    lab.holds(0, 3)
    late = lab.client(2)
    server.says("client c2 has joined")
    pause.unlink()
    all_exit(server, first, late)
    assert counted(lab) == [["c0", "c1"], ["c0"], ["c0"], ["c0", "c2"]]
    assert lab.rows()[1]["seconds"] < 10
    server.says("round 2: client c1 is left out: its connection was lost")


def test_a_frozen_client_misses_one_deadline_and_its_late_update_never_counts(lab):
    hold, pause = lab.hold(1, 2), lab.hold(0, 4)
    settings = steered(2, "rounds=4", "server.deadline=3", "server.quorum=1")
    server, first, frozen = lab.server(*settings), lab.client(0), lab.client(1)
    lab.holds(1, 2)
    frozen.send(signal.SIGSTOP)
    hold.unlink()
    lab.holds(0, 4)
    frozen.send(signal.SIGCONT)
    frozen.says("deadline has passed")
    pause.unlink()
    all_exit(server, first, frozen)
    assert counted(lab) == [["c0", "c1"], ["c0"], ["c0"], ["c0"]]
    assert 3 <= lab.rows()[1]["seconds"] < 6 and lab.rows()[2]["seconds"] < 3
    server.says("round 2: client c1 is left out: it missed the deadline of 3 s")


def test_a_slow_client_is_sampled_again_once_it_has_stopped(lab):
    lab.hold(1, 1)
    server = lab.server(*steered(2, "rounds=3", "server.deadline=2", "server.quorum=1"))
    all_exit(server, lab.client(0, DELAY=0.3), lab.client(1))
    assert counted(lab)[0] == ["c0"] and counted(lab)[-1] == ["c0", "c1"]


@pytest.mark.parametrize(("idle", "cuts"), [(0.4, 4), pytest.param(15, 4, marks=pytest.mark.slow)])
def test_long_training_counts_through_a_relay_that_cuts_idle_connections(lab, idle, cuts):
    lab.certify("c0")
    hold, server = lab.hold(0, 1), lab.server(*steered(1, "rounds=2"))
    with cutting_relay(lab.port, idle) as (address, cut):
        client = lab.client(0, address=address)
        lab.holds(0, 1)
        until(lambda: len(cut) >= cuts, f"{cuts} cuts", SECONDS + 2 * idle * cuts)
        hold.unlink()
        all_exit(server, client)
    assert counted(lab) == [["c0"], ["c0"]]
    assert (lab.folder / "trained").read_text().split() == ["0-1", "0-2"]


@pytest.mark.slow
def test_training_may_outlast_every_keepalive(lab):
    server, client = lab.server(*steered(1, "rounds=1")), lab.client(0, DELAY=130)
    all_exit(server, client, seconds=200)
    assert counted(lab) == [["c0"]] and "is back" not in server.log


def test_when_every_client_is_gone_the_server_checkpoints_and_fails_and_can_resume(lab):
    hold = lab.hold(0, 3)
    settings = [*steered(1, "rounds=4", "deployment.grace=0.2"), "--resume"]
    client = lab.client(0)
    client.says("cannot reach the server")
    server = lab.server(*settings, "deployment.patience=4")
    lab.holds(0, 3)
    client.kill()
    server.exits(1, r"round 3 failed: after 4 s .* 0 client\(s\).*--resume carries on", seconds=30)
    assert len(lab.rows()) == 2 and lab.model()
    hold.unlink()
    resumed = lab.server(*settings)
    all_exit(resumed, lab.client(0))
    assert "resuming after round 2" in resumed.log and [row["round"] for row in lab.rows()] == [1, 2, 3, 4]


def test_a_stopped_server_resumes_and_a_finished_one_releases_its_clients(lab):
    hold = lab.hold(0, 3)
    settings = [*steered(1, "rounds=4", "server.optimizer=adam"), "--resume"]
    server, client = lab.server(*settings), lab.client(0)
    lab.holds(0, 3)
    server.send(signal.SIGTERM)
    server.exits(130, "Stopped after round 2")
    hold.unlink()
    all_exit(lab.server(*settings), client, lab.start("simulate", *settings, "--out", "simulated"))
    torch.testing.assert_close(lab.model(), lab.model("simulated"))
    all_exit(lab.server(*settings), lab.client(0, "--save", "own.safetensors"))
    assert len(lab.rows()) == 4 and (lab.folder / "own.safetensors").exists()


def test_a_server_that_closes_amid_calls_prints_no_traceback(pytestconfig):
    ended = subprocess.run(
        [sys.executable, "-m", "tests.deployment.closings"],
        cwd=pytestconfig.rootpath,
        env={**os.environ, "GRPC_VERBOSITY": "NONE"},
        capture_output=True,
        text=True,
        timeout=SECONDS,
    )
    assert ended.returncode == 0 and "Traceback" not in ended.stderr, ended.stderr


def test_clients_that_do_not_fit_are_refused_at_joining(lab):
    model = f"{PLUGIN}:narrow"
    server = lab.server("rounds=1", "partition.clients=2", f"model={model}", "model.width=5")
    first = lab.client(0, "--model", model)
    server.says("client c0 has joined")
    refused = {
        r"'1.weight' is a parameter \[6, 64\].* and a parameter \[5, 64\]": lab.client(
            1, "--model", f"{PLUGIN}:wider"
        ),
        # Also as c1: under another name it would race the one above for the partition.
        "runs no code that the server names.*--model": lab.client(1),
        "partitions 0 to 1": lab.client(2, "--model", model),
        "belongs to another client": lab.client("other", "--partition", 0, "--model", model),
        "give --partition INDEX": lab.client("site", "--data", PLUGIN),
    }
    for message, client in refused.items():
        client.exits(2, message)
    twin = lab.client(0, "--model", model)
    first.exits(1, "another process has joined as c0")
    all_exit(server, twin, lab.client(1, "--model", model))
    assert counted(lab) == [["c0", "c1"]]
