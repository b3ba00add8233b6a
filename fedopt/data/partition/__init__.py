"""The values of `partition`. A module added to this folder registers its partitions by itself."""

from fedopt.data.partition.base import Partition
from fedopt.data.partition.natural import Natural

__all__ = ["Natural", "Partition"]
