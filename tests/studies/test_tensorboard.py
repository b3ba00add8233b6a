import pytest

import fedopt
from tests.studies.conftest import QUICK

accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")


def test_tensorboard_reads_each_round_once_after_a_resume(tmp_path):
    settings = QUICK | {"trackers": ["tensorboard"], "out": tmp_path, "resume": True}
    fedopt.simulate(**settings)
    history = fedopt.simulate(**settings | {"rounds": 5}).history
    events = accumulator.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("test/accuracy")
    assert [event.step for event in events] == [1, 2, 3, 4, 5]
    assert [event.value for event in events] == pytest.approx([row["test_accuracy"] for row in history])


def test_tensorboard_needs_somewhere_to_write():
    with pytest.raises(fedopt.SettingsError, match="needs a run folder"):
        fedopt.simulate(**QUICK, trackers=["tensorboard"])
