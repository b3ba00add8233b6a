"""The example notebook's code, with a smaller study."""

import json
import re
import subprocess
import sys
from pathlib import Path

NOTEBOOK = Path(__file__).parents[2] / "examples/new_method.ipynb"
SMALL = "ROUNDS, SEEDS, RATES, ALPHAS = 2, 1, [0.1], [0.1]"


def test_the_notebook_ends_with_a_table_of_every_method(tmp_path):
    cells = [cell for cell in json.loads(NOTEBOOK.read_text())["cells"] if cell["cell_type"] == "code"]
    code = [
        SMALL if "parameters" in cell["metadata"].get("tags", ()) else "".join(cell["source"])
        for cell in cells
    ]
    done = subprocess.run(
        [sys.executable, "-c", "\n".join(code)], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    for method in ("Local", "FedAvg", "FedAvg, fine-tuned", "FedPer", "Ditto", "Blend", "Pooled"):
        assert re.search(rf"^{method} & \S*\d\d\.\d", done.stdout, re.MULTILINE), done.stdout
