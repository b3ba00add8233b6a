"""What this process may use of the machine's processors."""

import sys

import joblib
import torch


def usable_cores() -> int:
    """torch's thread count, within the process's affinity and its container's quota, which torch ignores."""
    return min(torch.get_num_threads(), joblib.cpu_count())


def can_fork() -> bool:
    """Whether a forked child could train.

    Beside any accelerator, the first backward pass starts threads, even if it runs on the CPU. From then on
    autograd refuses to run in a fork.
    """
    return sys.platform == "linux" and not torch.accelerator.is_available()
