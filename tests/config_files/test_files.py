import time
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from fedopt.config.files import LARGEST_FILE, dump, parse, read_arguments, read_file
from fedopt.config.resolve import resolve
from fedopt.core.errors import SettingsError

PLAIN = "rounds: 10\nclient:\n  optimizer: {name: sgd, lr: 0.001}\n"


@pytest.fixture
def config(tmp_path):
    def write(content):
        path = tmp_path / "config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.mark.parametrize(
    "content",
    [
        PLAIN.replace("0.001", "1e-3"),
        PLAIN.replace("0.001", "1E-03"),
        PLAIN.replace("0.001", ".001"),
        PLAIN.replace("10", "010"),
        PLAIN.replace("10", "1e1"),
        PLAIN.replace("10", "'10'"),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.encode("utf-8-sig"),
        PLAIN.encode("utf-16"),
        f"---\n# notes\n{PLAIN}...\n",
    ],
)
def test_other_ways_to_save_and_type_mean_the_same(config, content):
    assert resolve(read_file(config(content))) == resolve(yaml.safe_load(PLAIN))


def test_words_that_yaml_would_mangle_stay_text():
    words = ["no", "on", "Yes", "007", "12:30", "2024-01-02", "1_2", "0x10", "="]
    assert parse(f"[{', '.join(words)}]", "") == words
    assert parse("[1e-3, 1_000, -2, true, null]", "") == [0.001, 1000, -2, True, None]
    assert resolve(parse("stack: no", "")).stack is False


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("rounds: 1\nseed: 0\nrounds: 2\n", "line 3.*'rounds' was already given on line 1"),
        ("client:\n\tepochs: 1\n", "line 2.*not tabs"),
        ('data: {path: "C:\\data"}', "single quotes"),
        ("rounds:5", "space after each colon"),
        ("# caf\xe9\n".encode("latin-1"), "not UTF-8"),
        ("a: &a [*a]", "alias stands inside"),
        ("a: !!int x", "does not fit"),
        ("a: !!python/name:os.getcwd", "not valid YAML"),
        ("a: " + "[" * 100_000, "32 levels"),
        ("- " * 1000 + "x", "32 levels"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(2000)), "32 levels"),
        ("a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "aliases"),
        ("#" * (LARGEST_FILE + 1), "at most 4 MiB"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_file_is_refused_quickly_with_its_cause(config, content, cause):
    path, start = config(content), time.process_time()
    with pytest.raises(SettingsError, match=cause):
        read_file(path)
    assert time.process_time() - start < 2


def test_an_override_does_not_reach_through_an_alias(config):
    path = config("client: {optimizer: &o {lr: 1}}\nserver: {optimizer: *o}\nx: {<<: *o, lr: 3}")
    settings = read_arguments([str(path), "client.optimizer.lr=2e0"])
    assert (settings["client"]["optimizer"], settings["server"]["optimizer"]) == ({"lr": 2}, {"lr": 1})
    assert settings["x"] == {"lr": 3}


def test_paths_follow_the_file_or_the_working_directory(config, tmp_path):
    path = config("data: {path: sites, label: path}\nmodel: net.py:build\nplugins: [a.py, ~/b.py, /c.py]")
    assert read_arguments([str(path), "data.test_path=test.yaml", "data.weight=Case #"]) == {
        "data": {
            "path": str(tmp_path / "sites"),
            "label": "path",
            "test_path": str(Path.cwd() / "test.yaml"),
            "weight": "Case #",
        },
        "model": f"{tmp_path / 'net.py'}:build",
        "plugins": [str(tmp_path / "a.py"), str(Path.home() / "b.py"), "/c.py"],
    }


TRICKY = st.sampled_from(["1e-3", "no", "007", "null", "1_000", "<<", "", "12:30"])


@given(st.dictionaries(TRICKY, TRICKY | st.text() | st.integers() | st.floats(allow_nan=False) | st.none()))
def test_dumped_settings_read_back(settings):
    assert parse(dump(settings), "") == settings == yaml.safe_load(dump(settings))
