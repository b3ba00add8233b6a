import math
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedopt.config.files import read_file
from fedopt.config.resolve import validate
from fedopt.core.errors import SettingsError
from fedopt.sweeps import scores
from fedopt.sweeps.plan import StudyPlan
from fedopt.sweeps.scores import Measure
from fedopt.sweeps.study import Scoring, StudySettings

EXPERIMENTS = Path(__file__).parents[2] / "experiments"


def plan_of(base=None, **keys):
    return StudyPlan(validate(StudySettings, keys), base or {}, {}, Path("unused"))


def rows(**columns):
    lines = zip(*columns.values(), strict=True)
    return [
        {"round": number, **dict(zip(columns, line, strict=True))} for number, line in enumerate(lines, 1)
    ]


@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 2))
def test_every_combination_is_one_run(variants, values, seeds):
    plan = plan_of(
        variants=["fedavg", "ida", "fedsgd"][:variants], grid={"rounds": [1, 2, 3][:values]}, seeds=seeds
    )
    found = {(config.algorithm.name, config.rounds, config.seed) for config in plan.configs.values()}
    assert len(found) == len(plan.trials) == variants * values * seeds


def test_a_variant_refines_a_section_and_replaces_a_named_part():
    base = {"client": {"epochs": 3, "optimizer": {"name": "sgd", "momentum": 0.5}}}
    variants = {"a": {"client": {"batch_size": 7}}, "b": {"client": {"optimizer": {"name": "adam"}}}}
    plan = plan_of(base, variants=variants, grid={"client.optimizer.lr": [0.25]})
    a, b = (config.client for config in plan.configs.values())
    assert (a.epochs, a.batch_size, a.optimizer.momentum, a.optimizer.lr) == (3, 7, 0.5, 0.25)
    assert (b.epochs, b.optimizer.name, b.optimizer.lr) == (3, "adam", 0.25)


def test_a_grid_alone_takes_its_algorithms_as_variants():
    trials = plan_of(grid={"rounds": [1, 2], "algorithm": ["fedavg", "ida"]}).trials
    assert [(trial.variant, trial.condition) for trial in trials[:2]] == [
        ("fedavg", {"rounds": "1"}),
        ("ida", {"rounds": "1"}),
    ]


def test_a_variant_that_sets_a_rate_is_not_tuned_on_it():
    plan = plan_of(variants={"a": {}, "b": {"client.optimizer.lr": 9}}, tune={"client.optimizer.lr": [1, 2]})
    assert [config.client.optimizer.lr for config in plan.configs.values()] == [1, 2, 9]
    assert {config.data.validation for config in plan.configs.values()} == {0.1}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"varients": {}}, "Did you mean 'variants'"),
        ({"variants": {"a": {}, "b": {"client.epocs": 2}}}, r"(?s)epochs.*runs of b"),
        ({"variants": ["ida", "ida"]}, "listed twice"),
        ({"variants": {"a": {"rounds": 1}}, "grid": {"rounds": [2]}}, "set twice"),
        ({"grid": {"rounds": []}}, "grid.rounds"),
        ({"grid": {"seed": [1, 2]}}, "under `seeds`"),
        ({"seeds": [1, 1]}, "repeated"),
        ({"seeds": 0}, "seeds"),
        ({"seeds": 10**12}, "more than 100,000 runs"),
        ({"grid": {f"k{axis}": list(range(10)) for axis in range(20)}}, "more than 100,000 runs"),
        ({"stop_at_target": True}, "target"),
        ({"variants": {"a": {"tune": {"rounds": 3}}}}, "list of values"),
    ],
)
def test_a_wrong_study_is_refused_with_its_cause(keys, message):
    with pytest.raises(SettingsError, match=message):
        plan_of(**keys)


def test_scores_by_hand():
    history = rows(test_accuracy=[0.2, 0.9, None, 0.4], test_loss=[3, 1, None, 2])
    assert [Measure.named("accuracy").score(history, rule) for rule in ("last", "best", 2)] == [
        0.4,
        0.9,
        0.65,
    ]
    assert Measure.named("loss").score(history, "best") == 1
    assert Measure.named("accuracy").rounds_to(history, 0.9) == 2
    assert Measure.named("loss").rounds_to(history, 1.5) == 2
    assert math.isnan(Measure.named("accuracy").rounds_to(history, 0.95))


def test_test_data_has_no_say_where_there_is_validation_data():
    quick = rows(test_accuracy=[0.9, 0.9], validation_accuracy=[0.6, 0.7])
    good = rows(test_accuracy=[0.3, 0.1], validation_accuracy=[0.1, 0.8])
    assert Measure.named("accuracy").score(good, "best") == 0.1
    assert scores.merit([good], Measure("accuracy"), Scoring(), 0.5) > scores.merit(
        [quick], Measure("accuracy"), Scoring(), 0.5
    )
    by_rounds = Scoring(choose_by="rounds")
    assert scores.merit([good], Measure("accuracy"), by_rounds, 0.5) < scores.merit(
        [quick], Measure("accuracy"), by_rounds, 0.5
    )
    assert scores.merit([good], Measure("accuracy"), by_rounds, 0.75) > scores.merit(
        [quick], Measure("accuracy"), by_rounds, 0.75
    )


@pytest.mark.parametrize("name", ["niid_bench", "local_work", "ida", "server_optimizers"])
def test_the_published_studies_resolve(name):
    study = validate(StudySettings, read_file(EXPERIMENTS / name / "study.yaml"))
    plan = StudyPlan(study, study.base_settings(EXPERIMENTS / name), {}, Path("unused"))
    assert len(plan.jobs) == len(plan.trials) >= 8
