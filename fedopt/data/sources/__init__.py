"""The built-in values of `data`. Importing this registers them."""

from fedopt.data.sources import cifar, digits, given, hf, images, leaf, mnist, npz, speakers, synthetic, table

__all__ = [
    "cifar",
    "digits",
    "given",
    "hf",
    "images",
    "leaf",
    "mnist",
    "npz",
    "speakers",
    "synthetic",
    "table",
]
