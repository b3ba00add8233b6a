"""Writes stand-ins for four clinics' scans with a lesion in each: python make_scans.py FOLDER [SCANS]"""

import sys
from pathlib import Path

import numpy as np

SIDE = 32
# Each clinic's scanner has its own brightness, contrast and noise.
CLINICS = {
    "east": (0.2, 0.5, 0.15),
    "north": (0.4, 0.3, 0.1),
    "south": (0.3, 0.4, 0.25),
    "west": (0.1, 0.6, 0.3),
}


def main(folder: Path, scans: int = 80) -> None:
    random, (rows, columns) = np.random.default_rng(0), np.indices((SIDE, SIDE))
    folder.mkdir(parents=True, exist_ok=True)
    for clinic, (brightness, contrast, noise) in CLINICS.items():
        row, column = random.uniform(6, SIDE - 6, (2, scans, 1, 1, 1))
        height, width = random.uniform(2, 7, (2, scans, 1, 1, 1))
        masks = ((rows - row) / height) ** 2 + ((columns - column) / width) ** 2 < 1
        images = brightness + contrast * masks + random.normal(0, noise, masks.shape)
        np.savez(folder / f"{clinic}.npz", x=images.astype(np.float32), y=masks.astype(np.float32))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *map(int, sys.argv[2:]))
