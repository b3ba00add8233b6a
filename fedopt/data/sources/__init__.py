"""The built-in values of `data`. Importing this registers them."""

from fedopt.data.sources import digits, given, hf, images, mnist, npz, speakers, synthetic, table

__all__ = ["digits", "given", "hf", "images", "mnist", "npz", "speakers", "synthetic", "table"]
