import json

import numpy as np
import pytest

import fedopt
from tests.data.helpers import everything, load
from tests.data.test_held_out import held, numbered

POOLED = {"name": "python", "pooled": numbered([300])[0]}


@pytest.fixture
def listing(tmp_path):
    def write(content, encoding="utf-8"):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / "split.json").write_text(text, encoding)
        return {"name": "file", "path": tmp_path / "split.json"}

    return write


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "more",
    [{}, {"validation": 0.3}, {"validation": 0.3, "validate_at": "clients"}, {"train_examples": 150}],
)
def test_an_index_means_the_same_example_whatever_is_held_back(listing, seed, more):
    shares = [own.tolist() for own in np.split(np.random.default_rng(seed).permutation(300)[:250], [40, 170])]
    dealt = load(data={**POOLED, **more}, partition=listing(shares), seed=seed)
    assert all(held(dealt.train, client) <= set(share) for client, share in enumerate(shares))
    used = held(dealt.train) | (held(dealt.local_validation) if dealt.local_validation else set())
    used |= set(everything(dealt.validation).inputs[:, 0].tolist()) if dealt.validation else set()
    assert len(used) == more.get("train_examples", 250) and used <= set(np.concatenate(shares))


def test_indices_count_a_files_rows_although_some_are_drawn_for_testing(listing, tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(100.0), y=np.arange(100) % 2)
    dealt = load(data={"name": "npz", "path": tmp_path / "a.npz"}, partition=listing([list(range(30, 80))]))
    tested = set(everything(dealt.test).inputs[:, 0].tolist())
    assert tested and held(dealt.train) == set(range(30, 80)) - tested


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_clients_have_names_and_tests_of_their_own(listing, encoding):
    content = {"south": {"train": [9, 4], "test": [7]}, "north": [1, 2], "east": {"train": [3], "test": []}}
    dealt = load(data=POOLED, partition=listing(content, encoding))
    assert list(dealt.train.names) == list(content)
    assert everything(dealt.train.examples, dealt.train.share(0)).inputs[:, 0].tolist() == [9, 4]
    assert [held(dealt.local_test, client) for client in range(3)] == [{7}, set(), set()]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"a": [1, 300]}, "client a the index 300"),
        ({"a": [1], "b": {"train": [2], "test": [1]}}, "both client a and client b's test"),
        ({"a": [1.5]}, "not a flat list of integers"),
        ({"a": []}, "client a no examples"),
        ({"a": {"training": [1]}}, "`train` and `test` lists"),
        ({"train": [1], "test": [2]}, "must list each client's indices"),
        ([], "no clients"),
        ('{"a": [1], "a": [2]}', "stands twice"),
        ("a,1", "as JSON"),
    ],
)
def test_a_faulty_file_is_refused(listing, content, message):
    with pytest.raises((fedopt.InputError, fedopt.SettingsError), match=message):
        load(data=POOLED, partition=listing(content))


@pytest.mark.parametrize("holdout", ["by-identity", "by-position"])
def test_a_table_whose_rows_may_be_left_out_is_refused(listing, tmp_path, holdout):
    (tmp_path / "t.csv").write_text("x,y\n" + "".join(f"{n * 0.37},{n % 2}\n" for n in range(40)))
    data = {"name": "table", "path": tmp_path / "t.csv", "label": "y", "holdout": holdout}
    with pytest.raises(fedopt.SettingsError, match="site_column"):
        load(data=data, partition=listing([[0, 1]]))
