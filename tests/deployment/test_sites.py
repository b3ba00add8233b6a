"""A site decides what leaves it, and hears why a study cannot go on."""

import json
import signal

import numpy as np
import pytest

from fedopt.config.resolve import resolve
from fedopt.core.errors import SettingsError
from fedopt.transport.settings import ClientOptions, client_config, shared_settings
from tests.deployment.lab import PLUGIN, all_exit
from tests.deployment.test_same_result import assert_like_simulation

COLUMNS = ("age", "weight", "hiv", "outcome")
STUDY = ["data=table", "data.label=outcome", "deployment.clients=2", "algorithm=fedavg", "rounds=2"]


def table(lab, name, columns=COLUMNS, rows=40):
    rng = np.random.default_rng(list(name.encode()))
    cells = {column: rng.normal(50, 10, rows).round(1) for column in ("age", "weight")}
    cells |= {"hiv": rng.choice(["pos", "neg"], rows), "outcome": np.resize(["ill", "well"], rows)}
    (path := lab.folder / f"sites/{name}.csv").parent.mkdir(exist_ok=True)
    lines = [columns, *zip(*(cells[column] for column in columns), strict=True)]
    path.write_text("\n".join(",".join(map(str, line)) for line in lines))
    return path


def site(lab, name, *words, **shape):
    return lab.client(name, "--data", table(lab, name, **shape), *words)


def stop(server):
    server.send(signal.SIGTERM)
    server.exits(130)


def test_one_of_two_sites_is_no_quorum_and_the_last_line_names_the_absent(lab):
    lab.certify("north", "south")
    north = site(lab, "north")
    north.says("cannot reach")
    server = lab.server(*STUDY, "deployment={gather: 0, patience: 4}")
    server.exits(1, r"server\.quorum is 2\. Missing: south")
    north.exits(1, "the run has failed")
    assert not lab.rows()

    server = lab.server(*STUDY, "deployment.gather=0", "server.quorum=1")
    all_exit(server, site(lab, "north"))
    assert server.log.splitlines()[-1].endswith(" Never counted, so not in the model: south")


def test_two_of_three_partitions_are_a_quorum(lab):
    server = lab.server("model=linear", "rounds=2", "partition.clients=3", "deployment.gather=0")
    all_exit(server, lab.client(0), lab.client(2))
    assert [row["clients"] for row in lab.rows()] == [2, 2]
    assert server.log.splitlines()[-1].endswith(": partition 1")


def test_a_client_serves_only_the_study_that_it_first_accepted(lab):
    first, north = lab.server(*STUDY), site(lab, "north")
    first.says("north is waiting")
    north.says(r'study \w{8} asks for 2 rounds of fedavg.*"label": "outcome"')
    stop(first)

    other = lab.server(*STUDY, "data.label=hiv", out="other")
    north.exits(2, "the server now runs study .*--new-study")
    site(lab, "north").exits(2, "the server now runs study")
    other.says("north cannot take part: it has accepted another study")
    assert "is waiting" not in other.log
    stop(other)

    changed = lab.server(*STUDY, "data.label=hiv", "--resume")
    site(lab, "north").exits(2, "the server has changed `data`")
    assert "is waiting" not in changed.log
    all_exit(changed, site(lab, "north", "--new-study"), site(lab, "south"))
    all_exit(lab.server(*STUDY, out="next"), site(lab, "north"), site(lab, "south"))


def test_clients_follow_their_study_through_restarts_and_allowed_changes(lab):
    settings = [*STUDY, f"plugins={PLUGIN}", "algorithm=steered", "rounds=3", "--resume"]
    hold, server, north = lab.hold(0, 2), lab.server(*settings), site(lab, "north")
    server.says("north is waiting")
    stop(server)
    server, south = lab.server(*settings), site(lab, "south")
    lab.holds(0, 2)
    stop(server)
    lab.server(*settings, "client.optimizer.lr=9").exits(2, "client.optimizer.lr")
    south.kill()
    hold.unlink()
    all_exit(lab.server("rounds=4", "--resume"), north, site(lab, "south"))
    assert [row["clients"] for row in lab.rows()] == [2] * 4


def test_a_sites_ignored_columns_add_to_the_servers(lab):
    server = lab.server(*STUDY, "data.ignore=[weight]")
    north = site(lab, "north", "--set", "data.ignore=[hiv]")
    all_exit(server, north, site(lab, "south", "--set", "data={ignore: hiv}", "--set", "data.ignore=[]"))
    manifest = json.loads((lab.folder / "run/run.json").read_text())
    assert [feature["name"] for feature in manifest["description"]["encoding"]["features"]] == ["age"]


def test_a_setting_that_would_do_nothing_is_refused_before_any_call(lab):
    site(lab, "north", "--set", "privacy.epsilon=0.1", "--patience", 0).exits(
        2, "privacy.epsilon: the server"
    )


@pytest.mark.parametrize(
    "key",
    [
        *("privacy", "privacy.clip", "rounds", "server.quorum", "server.optimizer.lr", "deployment.grace"),
        *("faults.dropout", "evaluate_every", "checkpoint_seconds", "gather_mib", "executor", "trackers"),
        *("plugins", "device", "data", "data.path", "data.test_path", "data.test_examples", "dta.ignore"),
    ],
)
def test_a_client_takes_no_setting_that_it_does_not_act_on(key):
    with pytest.raises(SettingsError, match=f"^{key}: "):
        ClientOptions(partition=0, overrides={key: 1})


def test_a_site_can_tighten_what_leaves_it_and_the_servers_limits_hold_too(tmp_path):
    data = {"name": "table", "label": "y", "min_count": 5, "share_class_counts": True, "categorical": ["a"]}
    text = shared_settings(resolve({"data": data, "algorithm": "fedsgd"}))

    def config(**overrides):
        return client_config(text, ClientOptions(tmp_path, overrides=overrides))

    assert [config(**{"data.min_count": count}).data.min_count for count in (3, 9)] == [5, 9]
    assert not config(**{"data.share_class_counts": False}).data.share_class_counts
    assert config(**{"data.categorical": "b"}).data.categorical == ("a", "b")
    with pytest.raises(SettingsError, match="both used and under `ignore`"):
        config(**{"data.ignore": ["y"]})
    with pytest.raises(SettingsError, match=r"client\.clip: it would do nothing"):
        config(**{"client.clip": 1})
    with pytest.raises(SettingsError, match="holds out rows already"):
        config(**{"partition.local_test": 0.5})


def test_a_site_with_one_test_row_sends_no_figures_and_the_simulation_agrees(lab):
    clients = [site(lab, "north", rows=100), site(lab, "south", rows=6)]
    simulation = lab.start("simulate", *STUDY, "data.path=sites", "--out", "simulated")
    all_exit(server := lab.server(*STUDY), simulation, *clients)
    assert [list(line["test"]) for line in lab.rows(name="clients")] == [["north"]] * 2
    assert "test_auc" in lab.rows()[-1] and "left out" not in server.log
    assert_like_simulation(lab)


def test_when_a_site_lacks_a_feature_it_hears_which_and_the_others_hear_who(lab):
    server, north = lab.server(*STUDY, "data.incomplete=drop"), site(lab, "north")
    south = site(lab, "south", columns=("age", "hiv", "outcome"))
    server.exits(2, "site 'south' has no column 'weight'")
    south.exits(1, "this site does not fit the others: it has no column 'weight'")
    north.exits(1, "the data of site south does not fit")
    assert "weight" not in north.log


def test_a_site_that_cannot_take_part_says_why_and_may_come_again(lab):
    server, north = lab.server(*STUDY), site(lab, "north")
    site(lab, "south", columns=("age", "weight", "hiv")).exits(2, "no column 'outcome'")
    server.says("south cannot take part: it has no column 'outcome'\n")
    north.says("the server says: client south cannot take part")
    site(lab, "south", "--set", "data.ignore=[outcome]").exits(2, "both used and under")
    server.says("south cannot take part: data: .*both used and under")
    assert "hiv" not in server.log + north.log and "south.csv" not in server.log
    all_exit(server, north, site(lab, "south"))
