"""Writes stand-ins for three clinics' scans, from scikit-learn's digits: python make_folders.py FOLDER"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

NAMES = ("zero", "one", "two", "three")
# Each clinic has its own scanner, and lacks one of the classes.
CLINICS = (("east", 16, "L", "png"), ("north", 24, "RGB", "jpg"), ("south", 20, "RGBA", "png"))


def main(folder: Path) -> None:
    digits = load_digits(n_class=len(NAMES))
    for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        site = number % len(CLINICS)
        clinic, side, mode, suffix = CLINICS[site]
        if number < len(NAMES):
            path = folder / "new" / f"{NAMES[label]}.{suffix}"
        elif label != site:
            path = folder / "scans" / clinic / NAMES[label] / f"{number}.{suffix}"
        else:
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 15).astype(np.uint8)).resize((side, side)).convert(mode).save(path)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
