"""Times with events, and tables in float64."""

import numpy as np
import pytest
import torch

import fedopt
from tests.tables.support import clinic, save, table, tensors


def followed(died):
    frame = clinic(12).drop(columns="outcome")
    return frame.assign(days=np.arange(12) % 3 + 1, died=np.resize(np.array(died, object), 12))


@pytest.mark.parametrize(
    ("died", "settings"),
    [
        ([1, 0, None], {}),
        (["Yes", "no", "NA"], {}),
        ([True, False, None], {}),
        (["Dead", "alive", ""], {}),
        ([2, 1, None], {"event_values": 2}),
    ],
)
def test_an_event_makes_the_label_an_unscaled_time(tmp_path, died, settings):
    splits = table(save(tmp_path / "t.csv", followed(died)), label="days", event="died", **settings).load(0)
    assert tensors(splits.train).targets.tolist() == [[1, 1], [2, 0]] * 4
    encoding = splits.description.encoding
    assert encoding["event"] == "died" and "died" not in str(encoding["features"])


def test_an_event_that_could_mean_either_is_refused(tmp_path):
    for event, frame in {"died": followed([1, 2]), "censored": followed([0, 1])}.items():
        path = save(tmp_path / "t.csv", frame.rename(columns={"died": event}))
        with pytest.raises(fedopt.InputError, match=r"may mean the event or a censored time.*event_values"):
            table(path, label="days", event=event).load(0)
    with pytest.raises(fedopt.InputError, match=r"line 2.* negative time"):
        table(
            save(tmp_path / "t.csv", followed([0, 1]).eval("days = -days")), label="days", event="died"
        ).load(0)


def test_float64_keeps_every_digit(tmp_path):
    frame = clinic().assign(cost=lambda own: own.cost / 7)
    settings = {"label": "cost", "label_scale": {}, "features": ["age"], "weight": "age2", "dtype": "float64"}
    sample = tensors(table(save(tmp_path / "t.csv", frame.assign(age2=frame.age)), **settings).load(0).train)
    assert {part.dtype for part in sample} == {torch.float64} and sample.targets.tolist() == list(frame.cost)
    np.testing.assert_allclose(
        sample.inputs[:, 0], (frame.age - frame.age.mean()) / frame.age.std(ddof=0), 1e-13
    )
