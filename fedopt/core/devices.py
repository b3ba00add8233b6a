"""Chooses a device, and says what it can hold."""

import logging

import torch
from torch import Tensor

from fedopt.core.errors import SettingsError, describe

log = logging.getLogger(__name__)

ASSUMED_BYTES = 1 << 30  # free on a device that does not say


def find_device(name: str) -> torch.device:
    """The device that a setting names. Nothing runs on it, so another process can still claim it."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
        count = torch.get_device_module(device).device_count()
    except RuntimeError:
        raise SettingsError(
            f"device: torch cannot train on '{name}'. Give auto, cpu, or a name such as cuda, cuda:1 or mps."
        ) from None
    if (device.index or 0) >= count:
        raise SettingsError(f"device: torch sees no {name} on this machine. Use device=auto or device=cpu.")
    return device


def choose_device(name: str) -> torch.device:
    """`find_device`, with a trial: torch also lists cards that its build has no kernels for."""
    device = find_device(name)
    try:
        torch.ones(1, device=device).add_(1).item()
    except Exception as error:
        problem = f"torch cannot compute on {device} ({describe(error)})"
        if name != "auto":
            raise SettingsError(f"device: {problem}. Install a build for it, or use device=cpu.") from error
        log.warning("%s, so the CPU is used", problem)
        return torch.device("cpu")
    return device


def free_bytes(device: torch.device) -> int:
    module = torch.get_device_module(device)
    return module.mem_get_info(device)[0] if hasattr(module, "mem_get_info") else ASSUMED_BYTES


def as_float64(tensor: Tensor) -> Tensor:
    """On the CPU, unless it is on CUDA: Apple's GPUs and some of Intel's have no float64."""
    return (tensor if tensor.is_cuda else tensor.cpu()).double()
