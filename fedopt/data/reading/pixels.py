"""Turns picture files of any size and mode into batches of one shape."""

from __future__ import annotations

import io
import math
import os
import statistics
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fedopt.core.cores import usable_cores
from fedopt.core.errors import InputError, describe
from fedopt.data.examples import Examples, PixelExamples, Sample
from fedopt.data.joined import concatenate

if TYPE_CHECKING:
    from PIL.Image import Image

FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "WEBP", "GIF", "PPM")
SUFFIXES = {f".{suffix}" for suffix in "png jpg jpeg jpe jfif bmp tif tiff webp gif pbm pgm ppm".split()}  # noqa: SIM905
MOST_PIXELS = 80_000_000
ORIENTATION = 0x0112  # EXIF's tag; from 5 on, width and height swap
BITS_PER_SAMPLE = 0x0102
CHUNK_BYTES = 1 << 21


@dataclass(frozen=True)
class Pictures(Examples):
    """Decodes when asked, to bytes. A source is a path, a file's content or a PIL image."""

    sources: Sequence[Any]
    shape: tuple[int, ...] = ()  # channels, height, width
    white: int = 65535  # in pictures of over 8 bits

    uniform = True

    def __len__(self) -> int:
        return len(self.sources)

    def take(self, index: Tensor, seed: int | None = None) -> Sample:
        pixels = np.empty((len(index), *self.shape), np.uint8)
        for place, row in enumerate(index.tolist()):
            pixels[place] = self._decode(self.sources[row])
        return Sample(torch.from_numpy(pixels), None)

    def _decode(self, source: Any) -> np.ndarray:
        from PIL import Image, ImageOps

        channels, height, width = self.shape
        with _opened(source) as image:
            if image is not source:
                image.draft(None, (max(height, width),) * 2)  # a large JPEG decodes at a fraction of its size
            if self.white != 65535 and image.mode[0] not in "IF" and _over_8_bits(image):
                raise ValueError(
                    "only the top 8 bits of a picture with colour or transparency can be read, so data.white "
                    "cannot apply. Save it as 16-bit grey, or scaled to 8 bits"
                )
            image.load()  # which turns a TIFF upright
            if image.getexif().get(ORIENTATION, 1) != 1:
                image = ImageOps.exif_transpose(image)
            if image.mode[0] in "IF":
                image = Image.fromarray(self._to_bytes(np.asarray(image)))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            image = image.convert("L" if channels == 1 else "RGB")
            pixels = np.asarray(image.resize((width, height), Image.Resampling.BILINEAR))
        return pixels.reshape(height, width, channels).transpose(2, 0, 1)

    def _to_bytes(self, values: np.ndarray) -> np.ndarray:
        """Pillow's own conversion would clip all above 255 to white."""
        white = 1 if values.dtype.kind == "f" else self.white
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"its values run from {values.min()} to {values.max()}, outside 0 to {white}")
        return np.asarray(np.rint(values * np.float32(255 / white)), np.uint8)


def _over_8_bits(image: Image) -> bool:
    """Whether the file has over 8 bits a channel. Pillow shows that only before it loads the pixels."""
    tiles = getattr(image, "tile", ())
    if image.format == "PPM":
        return any(tile.codec_name != "raw" and image.mode == "RGB" and tile.args[-1] > 255 for tile in tiles)
    if image.format == "TIFF":
        return max(np.atleast_1d(image.tag_v2.get(BITS_PER_SAMPLE, 1))) > 8  # type: ignore[attr-defined]
    return image.format == "PNG" and any(";16" in tile.args for tile in tiles)


def typical_shape(sources: Iterable[Any]) -> tuple[int, int, int]:
    """Channels and the median height and width, from headers alone."""
    channels, heights, widths = 1, [], []
    for source in sources:
        with _opened(source) as image:
            # Asking a PNG for its EXIF would decode it.
            turned = "exif" in image.info and image.getexif().get(ORIENTATION) in (5, 6, 7, 8)
            heights.append(image.width if turned else image.height)
            widths.append(image.height if turned else image.width)
            if image.mode[0] not in "1LIF" or image.mode == "LAB":
                channels = 3
    return channels, statistics.median_high(heights), statistics.median_high(widths)


@contextmanager
def _opened(source: Any) -> Iterator[Image]:
    from PIL import Image

    name = source if isinstance(source, str | os.PathLike) else "a picture in the data"
    try:
        if isinstance(source, Image.Image):
            yield source
            return
        # Given a path, Pillow maps the file, which garbles a TIFF that is stored on its side.
        file = io.BytesIO(source) if isinstance(source, bytes) else open(source, "rb")  # noqa: SIM115, PTH123
        with file, Image.open(file, formats=FORMATS) as image:
            if image.width * image.height > MOST_PIXELS:
                raise ValueError(f"it is over the limit of {MOST_PIXELS:,} pixels")
            yield image
    except Image.UnidentifiedImageError:
        raise InputError(f"{name} is damaged, or no picture. Remove or replace it.") from None
    except Exception as error:  # Pillow's decoders raise all sorts
        raise InputError(f"cannot read {name}: {describe(error)}") from error


@dataclass(frozen=True)
class ScaledPixels(Examples):
    """Bytes as floats in [0, 1], converted on the device."""

    source: Examples
    destination: torch.device | None = None
    dtype: torch.dtype = torch.float32

    uniform = True

    def __len__(self) -> int:
        return len(self.source)

    def take(self, index: Tensor, seed: int | None = None) -> Sample:
        sample = self.source.take(index.cpu()).to(self.destination, self.dtype)
        return sample._replace(
            inputs=sample.inputs.to(self.dtype).mul_(torch.tensor(1 / 255, dtype=self.dtype))
        )

    def to(self, device: torch.device, dtype: torch.dtype) -> Examples:
        return replace(self, destination=device, dtype=dtype)


def decode_all(pictures: Examples, shape: tuple[int, ...]) -> Examples:
    """Decodes everything once, on all cores."""
    pixels = torch.empty((len(pictures), *shape), dtype=torch.uint8)

    def decode(index: Tensor) -> Sample:
        sample = pictures.take(index)
        pixels[index] = sample.inputs
        return sample._replace(inputs=None)

    chunks = torch.arange(len(pictures)).split(max(1, min(256, CHUNK_BYTES // math.prod(shape))))
    with ThreadPoolExecutor(usable_cores()) as pool:
        return PixelExamples(pixels, concatenate(list(pool.map(decode, chunks))).targets)
