"""Times a table from file to tensors, against pandas reading the same file and doing nothing more.

python experiments/tables/load_time.py [ROWS ...]
"""

import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from fedopt.data.table import Table

FORMS = {"commas": {}, "semicolons, decimal commas": {"sep": ";", "decimal": ","}}


def write(path: Path, rows: int, **form: str) -> None:
    """Ten numbers, one of them with gaps, two categories and a label. Rows repeat every 100,000."""
    rng, count = np.random.default_rng(0), min(rows, 100_000)
    frame = pd.DataFrame(rng.normal(50, 20, (count, 10)).round(4)).add_prefix("x")
    frame.loc[rng.random(count) < 0.05, "x0"] = np.nan
    frame["sex"] = rng.choice(["female", "male"], count)
    frame["ward"] = rng.choice(["north", "east", "south", "west"], count)
    frame["outcome"] = rng.choice(["well", "ill"], count)
    header, body = frame.to_csv(index=False, na_rep="NA", **form).split("\n", 1)
    path.write_text(f"{header}\n{body * (rows // count)}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        for rows in map(int, sys.argv[1:] or [100_000, 1_000_000]):
            for name, form in FORMS.items():
                write(path, rows, **form)
                readers = (
                    partial(pd.read_csv, path, **form),
                    partial(Table(path=path, label="outcome").load, 0),
                )
                theirs, ours = (min(timeit.repeat(reader, number=1, repeat=3)) for reader in readers)
                print(f"{rows:>9,} rows, {name}: pandas {theirs:.3f} s, fedopt {ours:.3f} s")


if __name__ == "__main__":
    main()
