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
    legacy = np.random.get_state(legacy=False)["state"]
    return [
        *(state.numpy().tobytes() for state in _torch_states(device)),
        random.getstate(),
        legacy["key"].tobytes(),
        legacy["pos"],
    ]


def unseeded_state(device: torch.device) -> list[object]:
    """`global_state` at a moment when no other thread has the generators seeded."""
    with _global_generators:
        return global_state(device)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Run users' code that draws from the global generators, one thread at a time, and put them back."""
    with fork_rng(device):
        seed_all(seed, device)
        yield


@contextmanager
def fork_rng(device: torch.device | None) -> Iterator[None]:
    """Locks the global generators, and restores them afterwards. `seed_all` may be called meanwhile."""
    with _global_generators:
        states, python_state, numpy_state = _torch_states(device), random.getstate(), np.random.get_state()
        try:
            yield
        finally:
            torch.set_rng_state(states[0])
            for state in states[1:]:
                torch.get_device_module(device).set_rng_state(state, device)
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def seed_all(seed: int, device: torch.device | None) -> None:
    torch.default_generator.manual_seed(seed)
    if device is not None and device.type != "cpu":  # torch.manual_seed would seed the other GPUs too
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def _torch_states(device: torch.device | None) -> list[torch.Tensor]:
    """The CPU's, then the accelerator's."""
    if device is None or device.type == "cpu":
        return [torch.get_rng_state()]
    return [torch.get_rng_state(), torch.get_device_module(device).get_rng_state(device)]
