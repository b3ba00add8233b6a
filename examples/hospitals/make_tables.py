"""Writes three made-up hospitals' spreadsheets, and some new patients: python make_tables.py FOLDER"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd


def patients(count: int, mean_age: int, wards: list[str]) -> pd.DataFrame:
    rng = np.random.default_rng([count, mean_age])
    age, bmi = rng.normal(mean_age, 12, count).round(), rng.normal(27, 4, count).round(1)
    smoker = rng.random(count) < 0.3
    risk = (age - 60) / 6 + (bmi - 27) / 3 + 2 * smoker + rng.logistic(size=count)
    return pd.DataFrame(
        {
            "Patient ID": [f"P{mean_age}{number:04}" for number in range(count)],
            "Age": age.astype(int),
            "BMI": np.where(rng.random(count) < 0.05, np.nan, bmi),
            "Smoker": np.where(smoker, "yes", "no"),
            "Ward": rng.choice(wards, count),
            "Outcome": np.where(risk > 0, "readmitted", "stayed home"),
        }
    )


def main(folder: Path) -> None:
    sites = folder / "sites"
    sites.mkdir(parents=True, exist_ok=True)
    patients(400, 55, ["cardiology", "surgery"]).to_csv(sites / "east.csv", index=False, na_rep="NA")
    # Each hospital saves its table in its own way.
    north = patients(250, 66, ["cardiology", "geriatrics"]).rename(columns=str.upper).iloc[:, ::-1]
    text = north.to_csv(index=False, sep=";", decimal=",", na_rep="?", lineterminator="\r\n")
    (sites / "north.csv").write_text(f"Discharges, first quarter\r\n{text}", "utf-8-sig", newline="")
    patients(120, 60, ["Surgery", "Geriatrics"]).to_excel(sites / "south.xlsx", index=False, startrow=2)
    patients(5, 62, ["surgery"]).drop(columns="Outcome").to_csv(folder / "new.csv", index=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
