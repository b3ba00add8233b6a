"""What a setting refines, which values are paths, and what is refused at once."""

import pytest
import torch

import fedopt
from fedopt.config.files import read_arguments, read_file
from fedopt.config.resolve import resolve
from fedopt.core.run_files import read_rows
from tests.support import fedopt_command, random_clients

NAMED = dict(zip(["north", "south"], random_clients([20, 30]), strict=True))


@pytest.mark.parametrize("data", [{"data": {"name": "synthetic", "clients": 4}}, {"clients": NAMED}])
def test_local_test_keeps_the_datas_own_clients(data, tmp_path):
    settings = {**data, "model": "linear", "rounds": 1}
    fedopt.simulate(**settings, out=tmp_path / "plain")
    result = fedopt.simulate(**settings, partition={"local_test": 0.2}, out=tmp_path / "tested")
    plain, tested = (read_rows(tmp_path / name / "clients.jsonl")[0] for name in ("plain", "tested"))
    assert result.config.partition.name == "natural" and sorted(tested["test"]) == sorted(plain["clients"])
    with pytest.raises(fedopt.SettingsError, match=r"partition\.clients: .* of its own.*partition=iid"):
        fedopt.simulate(**settings, partition={"clients": 5})


def test_data_without_clients_is_dealt_out():
    partition = fedopt.simulate(partition={"local_test": 0.2, "clients": 3}, rounds=1).config.partition
    assert partition.dump() == {"name": "iid", "local_test": 0.2, "unseen": 0, "clients": 3}


def test_a_setting_refines_a_tables_own_model():
    table = ["data=table", "data.label=y"]
    assert resolve(read_arguments([*table, "model.dtype=float64"])).model.dump() == {
        "name": "linear",
        "dtype": "float64",
    }
    with pytest.raises(fedopt.SettingsError, match=r"model\.hidden: unknown.*The model here is linear"):
        resolve(read_arguments([*table, "model.hidden=[8]"]))


def test_a_study_refines_data_from_python(tmp_path):
    base = {"data": random_clients([60])[0], "model": "linear", "rounds": 1}
    results = fedopt.sweep(base=base, tune={"client.batch_size": [4, 8]}, out=tmp_path, workers=1)
    assert results.runs["status"].tolist() == ["done", "done"]


def test_only_fedopts_own_paths_are_resolved(tmp_path):
    own = {"drop_path": 0, "cache_dir": "c", "act": "f.py:g", "data": {"path": "p"}}
    columns = {"label": "a.py:b", "features": {"file_path": "category"}}
    (tmp_path / "config.yaml").write_text(
        str(
            {
                "model": {"name": "net.py:build", **own},
                "data": {"path": "t.csv", **columns},
                "server": {"warm_start": "first"},
                "trackers": [{"name": "tensorboard", "dir": "board"}],
                "grid": {"data.test_path": ["u.csv"], "loss": ["l.py:f"], "model.drop_path": [0, 1]},
            }
        )
    )
    assert read_file(tmp_path / "config.yaml") == {
        "model": {"name": f"{tmp_path}/net.py:build", **own},
        "data": {"path": f"{tmp_path}/t.csv", **columns},
        "server": {"warm_start": f"{tmp_path}/first"},
        "trackers": [{"name": "tensorboard", "dir": f"{tmp_path}/board"}],
        "grid": {
            "data.test_path": [f"{tmp_path}/u.csv"],
            "loss": [f"{tmp_path}/l.py:f"],
            "model.drop_path": [0, 1],
        },
    }


@pytest.mark.parametrize(
    "words",
    [
        "model.hidden=[1e9]",
        "model.hidden=[60000,60000,60000]",
        "model.width=1e6 model=cnn",
        "model.hidden=1e6 model=lstm",
        "model.layers=1e6 model=lstm",
        "server.optimizer.lr=1e300",
        "partition.alpha=1e308 partition=dirichlet",
        "client.steps=1e12",
        "client.epochs=1e9",
        "algorithm.tau=1e200 algorithm=fedadam",
        "client.batch_size=1e18",
    ],
)
def test_a_number_beyond_any_use_is_refused(words):
    with pytest.raises(fedopt.SettingsError, match=f"^{words.partition('=')[0]}"):
        fedopt.simulate(**read_arguments(words.split()), rounds=1)


@pytest.mark.parametrize("text", ["", "# to do\n"])
def test_an_empty_config_is_refused(tmp_path, text):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(fedopt.SettingsError, match="is empty"):
        fedopt.simulate(tmp_path / "config.yaml", rounds=1)


@pytest.mark.parametrize("text", ["{}", "[]", "null", '{"format": 1}', '{"format": "1"}', '{"format": 2}'])
def test_a_run_json_that_is_not_one_is_refused(tmp_path, text):
    fedopt.simulate(model="linear", rounds=1, out=tmp_path)
    (tmp_path / "run.json").write_text(text)
    for use in (
        lambda: fedopt.simulate(model="linear", out=tmp_path, resume=True),
        lambda: fedopt.predict(tmp_path, torch.zeros(1, 1, 8, 8)),
        lambda: fedopt.write_report(tmp_path),
    ):
        with pytest.raises(fedopt.InputError, match=r"run\.json"):
            use()


@pytest.mark.parametrize("below", ["", "inner"])
def test_a_file_is_no_folder(tmp_path, below):
    run = fedopt.simulate(model="linear", rounds=1, out=tmp_path / "run").folder
    (tmp_path / "file").write_text("mine")
    out = tmp_path / "file" / below
    for use in (
        lambda: fedopt.simulate(out=out, resume=True),
        lambda: fedopt.sweep(out=out),
        lambda: fedopt.write_report(run, out=out),
    ):
        with pytest.raises(fedopt.InputError, match="--out"):
            use()
    assert (tmp_path / "file").read_text() == "mine"


def test_control_bytes_in_names_reach_no_terminal_and_no_report(tmp_path):
    (tmp_path / "study.yaml").write_text(
        'title: "t\\e[2J"\nbase: {model: linear, rounds: 1}\n'
        'variants: {"a\\e[2Jb": {}, "c\\e]0;d\\a": {server.warm_start: "x\\e[2J"}}\n'
    )
    done = fedopt_command("sweep", "study.yaml", "--out", "out", "--workers", "1", cwd=tmp_path)
    assert "a [2Jb" in done.stderr and "2Jb" in done.stdout
    files = [
        path for path in (tmp_path / "out").rglob("*") if path.suffix in (".tex", ".md", ".html", ".svg")
    ]
    for text in (done.stdout, done.stderr, *(path.read_text() for path in files)):
        assert not {"\x1b", "\a"} & set(text)
    assert any(path.suffix == ".tex" for path in files)


def test_control_bytes_in_names_reach_no_message():
    with pytest.raises(fedopt.InputError) as refusal:
        fedopt.simulate(clients={"a\x1b[2J": (torch.zeros(3, 2), torch.zeros(2))})
    assert "a [2J" in str(refusal.value)
