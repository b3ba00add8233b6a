"""The example of docs/extending.md with a method of docs/own-method.md, as written there."""

import json
import re
from pathlib import Path

import yaml

from tests.support import fedopt_command

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "extending.md").read_text(encoding="utf-8")


def test_the_documented_plugin_trains(tmp_path):
    code, command = (re.search(f"```{kind}\n(.*?)```", PAGE, re.DOTALL)[1] for kind in ("python", "sh"))
    methods = (DOCS / "own-method.md").read_text(encoding="utf-8")
    (tmp_path / "my_parts.py").write_text(code + re.search("(class Tethered.*?)```", methods, re.DOTALL)[1])
    done = fedopt_command(*command.split()[1:], "algorithm=tethered", "--out", "run", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    config = yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())
    assert config["algorithm"] == {"name": "tethered", "pull": 0.001}
    assert config["client"]["optimizer"] == {"name": "signum", "lr": 0.001, "momentum": 0.9}
    assert config["server"]["aggregator"] == {"name": "midrange"}
    last = json.loads((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["test_accuracy"] > 0.7
