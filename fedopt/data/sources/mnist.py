"""MNIST and Fashion-MNIST."""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from fedopt.core.errors import InputError, describe
from fedopt.data.description import Description
from fedopt.data.examples import PixelExamples
from fedopt.data.inputs import Inputs
from fedopt.data.source import DataSplits, Source
from fedopt.data.sources.picture_source import picture_inputs

FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
CHUNK_BYTES = 1 << 20
LARGEST_BYTES = 1 << 31


class IdxSource(Source):
    path: Path | None = None  # a folder with the four .gz files, in place of a download

    seeded = False
    url: ClassVar[str]
    checksums: ClassVar[tuple[str, ...]]  # SHA-256 of FILES
    classes: ClassVar[tuple[str, ...]]
    installed: ClassVar[Path | None] = None

    def load(self, seed: int) -> DataSplits:
        images, labels, test_images, test_labels = map(read_idx, self._files())
        if (len(images), len(test_images)) != (len(labels), len(test_labels)):
            raise InputError(f"{self.name}: the files of images and of labels differ in length")
        train, test = (
            PixelExamples(torch.from_numpy(x).unsqueeze(1), torch.from_numpy(y).long())
            for x, y in ((images, labels), (test_images, test_labels))
        )
        shape = (1, *images.shape[1:])
        description = Description(input_shape=shape, classes=self.classes, outputs=len(self.classes))
        return DataSplits(train, test, description, labels.astype(np.int64))

    def read_inputs(self, given: Any, description: Description) -> Inputs:
        return picture_inputs(given, description)

    def _files(self) -> list[Path]:
        if self.path is not None:
            return [self.path.expanduser() / name for name in FILES]
        if self.installed is not None and all((self.installed / name).is_file() for name in FILES):
            return [self.installed / name for name in FILES]
        import pooch

        registry = dict(zip(FILES, self.checksums, strict=True))
        cache = pooch.create(pooch.os_cache("fedopt") / self.name, self.url, registry=registry)
        try:
            return [Path(cache.fetch(name)) for name in FILES]
        except (OSError, ValueError) as error:
            raise InputError(
                f"cannot download {self.name} from {self.url} ({describe(error)}). "
                f"Put {', '.join(FILES)} in a folder and set data.path to it, or use data=digits."
            ) from error


class MNIST(IdxSource, name="mnist"):
    """70,000 handwritten digits of 28 x 28 pixels, downloaded once."""

    url = "https://storage.googleapis.com/cvdf-datasets/mnist/"
    checksums = (
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    )
    classes = tuple("0123456789")


class FashionMNIST(IdxSource, name="fashion-mnist"):
    """70,000 pictures of clothes of 28 x 28 pixels, from Debian's package or downloaded once."""

    url = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
    checksums = (
        "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
        "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
    )
    classes = (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    )
    installed = Path("/usr/share/datasets/fashion-mnist")


def read_idx(path: Path) -> np.ndarray:
    try:
        with gzip.open(path) as file:
            magic, axes = struct.unpack(">3sB", file.read(4))
            shape = struct.unpack(f">{axes}I", file.read(4 * axes))
            if magic != b"\0\0\x08" or math.prod(shape) > LARGEST_BYTES:
                raise ValueError("not an IDX file of at most 2 GiB of bytes")
            values = np.empty(math.prod(shape), np.uint8)
            # In chunks, or gzip would hold a second copy of the whole.
            starts = range(0, len(values), CHUNK_BYTES)
            if sum(file.readinto(values[at : at + CHUNK_BYTES].data) for at in starts) < len(values):
                raise ValueError("it ends early")
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    return values.reshape(shape)
