"""Users' files and classes: when they are edited, fail or exit."""

import os

import pytest

import fedopt
from tests.support import assert_same_state, fedopt_command

QUICK = {"data": {"name": "synthetic", "clients": 3}, "rounds": 1, "device": "cpu"}
NET = """from torch import nn
def build(in_features, outputs):
    from parts_of_net.sizes import WIDTH
    return nn.Sequential(nn.Linear(in_features, WIDTH * 1), nn.Linear(WIDTH * 1, outputs))
"""
METHOD = """import fedopt
RATE = 1.0
class Scaled(fedopt.Algorithm, name="test-scaled"):
    def server_update(self, aggregate, state, population):
        return {name: 1.0 * RATE * tensor for name, tensor in aggregate.tensors.items()}
"""


def edit(path, text):
    """Bytecode on disk looks current if a file keeps its size and its time."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    os.utime(path, (1e9, 1e9))


@pytest.fixture(autouse=True)
def bytecode(monkeypatch):
    monkeypatch.setattr("sys.dont_write_bytecode", False)


def test_an_edited_model_file_or_module_beside_it_runs_anew(tmp_path):
    def width(folder="a"):
        return fedopt.simulate(**QUICK, model=f"{tmp_path / folder}/net.py:build").model[0].out_features

    for folder, size in {"a": 2, "b": 7}.items():
        edit(tmp_path / folder / "net.py", NET)
        edit(tmp_path / folder / "parts_of_net/sizes.py", f"WIDTH = {size}")
    assert width() == 2
    edit(tmp_path / "a/net.py", NET.replace("* 1", "* 2"))
    assert width() == 4
    edit(tmp_path / "a/parts_of_net/sizes.py", "WIDTH = 3")
    assert [width(), width("b"), width()] == [6, 7, 6]


@pytest.mark.parametrize("in_file", [True, False])
@pytest.mark.parametrize("change", [("= 1.0", "= 0.5"), ("1.0 *", "0.5 *")])
def test_an_edited_algorithm_is_swept_again(tmp_path, in_file, change):
    base = QUICK | {"model": "linear", "algorithm": "test-scaled"}
    base |= {"plugins": [tmp_path / "method.py"]} if in_file else {}

    def sweep(source):
        edit(tmp_path / "method.py", source) if in_file else exec(source, {"__name__": "__main__"})
        return fedopt.sweep(base=base, out=tmp_path / "study", workers=1).trials[0].folder

    first, edited = sweep(METHOD), sweep(METHOD.replace(*change))
    halved = fedopt.simulate(**QUICK, model="linear", algorithm="fedavg", server={"optimizer": {"lr": 0.5}})
    assert_same_state(fedopt.load_model(edited), halved.model, 1e-6)
    assert sweep(METHOD) == first


def test_a_plugin_that_raises_is_named_with_its_line(tmp_path):
    edit(tmp_path / "method.py", METHOD.replace("1.0 * RATE", "state['g']"))
    with pytest.raises(
        fedopt.RunError, match=r"round 1 failed: KeyError: 'g' \(.*method\.py, line 5\)"
    ) as failure:
        fedopt.simulate(**QUICK, algorithm="test-scaled", plugins=[tmp_path / "method.py"])
    assert isinstance(failure.value.__cause__, KeyError)


def test_a_model_that_raises_inside_torch_is_named_with_its_own_line(tmp_path):
    edit(tmp_path / "net.py", "import torch\n\ndef build():\n    return torch.nn.Linear(-1, 3)\n")
    with pytest.raises(fedopt.InputError, match=r"RuntimeError: .*net\.py, line 4\)") as failure:
        fedopt.simulate(**QUICK, model=f"{tmp_path}/net.py:build")
    assert isinstance(failure.value.__cause__, RuntimeError)


def test_a_callbacks_exception_stays_the_callers_own():
    with pytest.raises(KeyError) as failure:
        fedopt.simulate(**QUICK, callbacks=[lambda row: row["g"]])
    assert len(failure.value.result.history) == 1


@pytest.mark.parametrize(
    "source",
    [
        "sys.exit(0)",
        "def build(): sys.exit(0)",
        "def build(): return type('Net', (nn.Linear,), {'forward': lambda *_: sys.exit(0)})(60, 10)",
    ],
)
def test_a_model_that_exits_is_an_error(tmp_path, source):
    edit(tmp_path / "net.py", f"import sys\nfrom torch import nn\n{source}\n")
    with pytest.raises(fedopt.InputError, match=r"sys\.exit\(0\) \(.*net\.py, line 3"):
        fedopt.simulate(**QUICK, model=f"{tmp_path}/net.py:build")


def test_the_command_names_the_line_of_a_plugin_that_exits_before_the_run(tmp_path):
    edit(tmp_path / "method.py", METHOD + "    def check(self, config):\n        raise SystemExit(0)\n")
    done = fedopt_command("simulate", "plugins=method.py", "algorithm=test-scaled", cwd=tmp_path)
    assert done.returncode == 1 and "method.py, line 7" in done.stderr and "Traceback" not in done.stderr
