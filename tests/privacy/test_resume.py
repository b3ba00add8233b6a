"""The budget holds across resumes."""

import shutil
from contextlib import closing

import pytest

import fedopt
from fedopt.runs.folder import RunFolder
from fedopt.runs.session import Session
from tests.scripted import Vector, scripted_engine
from tests.support import assert_same_state

SETTINGS = {"model": "linear", "server": {"clients_per_round": 5}, "rounds": 6, "algorithm": "fedavgm"}


def crashed(tmp_path, after, checkpoint_after=None, **settings):
    """A copy of the folder as a kill after round `after` leaves it, and the run that was not killed."""
    live, copy = tmp_path / "live", tmp_path / "crashed"

    def stop(row):
        if row["round"] == checkpoint_after:
            raise KeyboardInterrupt

    def snapshot(row):
        if row["round"] == after:
            shutil.copytree(live, copy)

    if checkpoint_after:
        with pytest.raises(KeyboardInterrupt):
            fedopt.simulate(out=live, callbacks=[stop], **settings)
    return copy, fedopt.simulate(
        out=live, resume=True, callbacks=[snapshot], checkpoint_seconds=1e9, **settings
    )


@pytest.mark.parametrize("checkpoint_after", [None, 2])
def test_a_seeded_run_resumes_to_the_same_bits(checkpoint_after, tmp_path):
    settings = SETTINGS | {"privacy": {"epsilon": 4, "clip_quantile": 0.5, "secret": False}}
    folder, _ = crashed(tmp_path, 4, checkpoint_after, **settings)
    resumed, whole = fedopt.simulate(out=folder, resume=True, **settings), fedopt.simulate(**settings)
    assert_same_state(resumed.model, whole.model, tolerance=0)
    assert [row["epsilon"] for row in resumed.history] == [row["epsilon"] for row in whole.history]


@pytest.mark.parametrize("checkpoint_after", [None, 2])
def test_a_secret_round_that_is_played_again_is_not_released_again(checkpoint_after, tmp_path):
    settings = SETTINGS | {"privacy": {"epsilon": 4, "clip_quantile": 0.5, "secret": True}}
    folder, first = crashed(tmp_path, 4, checkpoint_after, **settings)
    second = fedopt.simulate(out=folder, resume=True, **settings)
    assert second.history[:4] == first.history[:4]
    assert second.history[4]["test_loss"] != first.history[4]["test_loss"]
    assert len(second.history) == 6 and second.history[-1]["epsilon"] <= 4


def test_a_release_is_on_disk_before_the_model_moves_and_goes_once_checkpointed(tmp_path):
    engine = scripted_engine(Vector(3), 2, lambda *_: {}, False, privacy={}, rounds=12, checkpoint_seconds=0)
    step, on_disk, waiting = engine.model.step, [], []

    def watched(round, *rest):
        on_disk.append((tmp_path / f"released-{round}.safetensors").exists())
        waiting.append(len(list(tmp_path.glob("released-*"))))
        step(round, *rest)

    engine.model.step = watched
    with closing(RunFolder(tmp_path, resume=False)) as folder:
        Session(engine.executor.experiment, engine, folder, {}).run()
    assert on_disk == [True] * 12
    assert max(waiting) <= 3 and not list(tmp_path.glob("released-*"))


def test_a_finished_secret_run_leaves_no_releases_and_still_knows_what_it_spent(tmp_path):
    settings = SETTINGS | {"privacy": {"epsilon": 9, "noise_multiplier": 2, "secret": True}, "out": tmp_path}
    checkpoint = tmp_path / "checkpoint.safetensors"
    first = fedopt.simulate(**settings | {"rounds": 3})
    assert not list(tmp_path.glob("released-*"))
    older = checkpoint.read_bytes()
    second = fedopt.simulate(resume=True, **settings)
    assert second.history[:3] == first.history and len(second.history) == 6
    assert not list(tmp_path.glob("released-*"))

    checkpoint.write_bytes(older)
    with pytest.raises(fedopt.InputError, match="released 6 rounds, and its checkpoint holds 3"):
        fedopt.simulate(resume=True, **settings)
    checkpoint.unlink()
    with pytest.raises(fedopt.InputError, match="checkpoint"):
        fedopt.simulate(resume=True, **settings)


@pytest.mark.parametrize("secret", [False, True])
def test_more_rounds_than_the_budget_pays_for_are_refused(secret, tmp_path):
    settings = SETTINGS | {"privacy": {"epsilon": 4, "secret": secret}}
    folder, _ = crashed(tmp_path, 2, **settings)
    for out in (folder, tmp_path / "live"):
        before = (out / "config.yaml").read_text()
        with pytest.raises(fedopt.SettingsError, match=r"rounds: 7 .* pays for 6"):
            fedopt.simulate(out=out, resume=True, **settings | {"rounds": 7})
        assert (out / "config.yaml").read_text() == before


def test_fewer_rounds_keep_the_noise_and_the_rest_can_follow(tmp_path):
    settings = SETTINGS | {"privacy": {"epsilon": 4}}
    folder, whole = crashed(tmp_path, 2, **settings)
    for rounds in (4, 6):
        resumed = fedopt.simulate(out=folder, resume=True, **settings | {"rounds": rounds})
        assert resumed.history[-1]["epsilon"] == whole.history[rounds - 1]["epsilon"]


def test_without_a_budget_epsilon_counts_on(tmp_path):
    settings = SETTINGS | {"privacy": {"noise_multiplier": 1.5, "secret": True}}
    fedopt.simulate(out=tmp_path, **settings | {"rounds": 3})
    resumed = fedopt.simulate(out=tmp_path, resume=True, **settings)
    assert resumed.history[-1]["epsilon"] == fedopt.simulate(**settings).history[-1]["epsilon"]


@pytest.mark.parametrize(
    ("lost", "change", "reason"),
    [
        ("checkpoint.safetensors", {}, "would exceed the privacy budget"),
        ("privacy.json", {}, "what it has spent is not known"),
        (None, {"rounds": 3}, "already released 4"),
        (None, {"privacy": {"epsilon": 9, "secret": True}}, "privacy.epsilon"),
        (None, {"privacy": {"epsilon": 4, "secret": False}}, "had secret noise"),
        (None, {"privacy": None}, "privacy"),
    ],
)
def test_a_resume_that_would_misstate_the_cost_is_refused(lost, change, reason, tmp_path):
    settings = SETTINGS | {"privacy": {"epsilon": 4, "secret": True}}
    folder, _ = crashed(tmp_path, 4, 2, **settings)
    if lost:
        (folder / lost).unlink()
    with pytest.raises(fedopt.InputError, match=reason):
        fedopt.simulate(out=folder, resume=True, **settings | change)


def test_an_engine_cannot_be_wound_back_without_its_ledger():
    engine = scripted_engine(Vector(1), 2, lambda *_: {}, False, privacy={})
    with pytest.raises(fedopt.InputError, match="ledger"):
        engine.restore(engine.state())
