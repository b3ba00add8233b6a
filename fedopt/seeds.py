"""All randomness derives from (seed, purpose, round, client), so no executor can change a result."""

import hashlib
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

_global_generators = threading.RLock()


def derive(seed: int, purpose: str, *keys: int) -> int:
    """An independent 63-bit seed."""
    text = ",".join([purpose, *(str(int(key)) for key in (seed, *keys))])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def generator(seed: int, purpose: str, *keys: int) -> np.random.Generator:
    return np.random.default_rng(derive(seed, purpose, *keys))


def scramble(state: np.ndarray, counter: np.ndarray) -> np.ndarray:
    """Output number `counter` of the SplitMix64 streams at `state`: random bits for many clients at once."""
    bits = state + (counter.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


def client_seeds(seed: int, purpose: str, round: int, clients: np.ndarray) -> np.ndarray:
    """One uint64 seed for each client."""
    return scramble(np.array([derive(seed, purpose, round)], np.uint64), clients)


def global_state(device: torch.device) -> list[object]:
    """Equal before and after code that drew nothing from the global generators."""
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
    legacy = np.random.get_state(legacy=False)["state"]
    return [
        *(state.numpy().tobytes() for state in states),
        random.getstate(),
        legacy["key"].tobytes(),
        legacy["pos"],
    ]


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Run users' code that draws from the global generators, one thread at a time, and put them back."""
    with put_back(device):
        sow(seed, device)
        yield


@contextmanager
def put_back(device: torch.device | None) -> Iterator[None]:
    """Holds the global generators, within which `sow` may be called."""
    generators = _torch_generators(device)
    with _global_generators:
        torch_states = [each.get_state() for each in generators]
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            yield
        finally:
            for each, state in zip(generators, torch_states, strict=True):
                each.set_state(state)
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def sow(seed: int, device: torch.device | None) -> None:
    for each in _torch_generators(device):
        each.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def _torch_generators(device: torch.device | None) -> list[torch.Generator]:
    if device is None or device.type != "cuda":
        return [torch.default_generator]
    index = torch.cuda.current_device() if device.index is None else device.index
    return [torch.default_generator, torch.cuda.default_generators[index]]
