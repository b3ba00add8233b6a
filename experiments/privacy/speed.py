"""A step of DP-SGD in fedopt, beside each of Opacus's modes.

    python experiments/privacy/speed.py [--threads N] [MODEL ...]

fedopt is timed by whole rounds of a simulation, with secret noise. Opacus is spared its data loader and its
accountant, draws its noise from torch's generator, and is also tried with its products sent to oneDNN.
"""

import argparse
import statistics
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from itertools import pairwise

import networks
import torch
from opacus import PrivacyEngine
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import fedopt
from fedopt.backends.kernels.products import can_batch, with_onednn

MODELS = {"mlp": (networks.mlp, 60), "cnn": (networks.cnn, 12), "transformer": (networks.Transformer, 4)}
MODES = ("hooks", "ghost", "functorch", "ew")
EXAMPLES, BATCH, ROUNDS = 12_800, 256, 5


def data(name: str) -> tuple[Tensor, Tensor]:
    tokens = torch.randint(networks.TOKENS, (EXAMPLES, networks.LENGTH))
    return tokens if name == "transformer" else torch.rand(EXAMPLES, 1, 28, 28), torch.randint(
        10, (EXAMPLES,)
    )


def with_fedopt(build: Callable[[], nn.Module], x: Tensor, y: Tensor, steps: int, threads: int) -> float:
    ends: list[float] = []
    fedopt.simulate(
        model=build,
        clients=[(x, y)],
        algorithm="fedavg",
        rounds=1 + ROUNDS,
        client={"steps": steps, "batch_size": BATCH, "optimizer": {"lr": 0.1}},
        privacy={"unit": "example", "noise_multiplier": 1, "examples": EXAMPLES},
        executor={"workers": threads},
        callbacks=[lambda _: ends.append(time.perf_counter())],
    )
    return statistics.median(end - start for start, end in pairwise(ends)) / steps


def with_opacus(build: Callable[[], nn.Module], x: Tensor, y: Tensor, steps: int, mode: str) -> float:
    model, loss = build(), nn.CrossEntropyLoss()
    model, optimizer, *rest = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        criterion=loss,
        data_loader=DataLoader(TensorDataset(x, y), BATCH),
        noise_multiplier=1,
        max_grad_norm=1,
        grad_sample_mode=mode,
    )
    optimizer.attach_step_hook(lambda _: None)
    loss, seconds = rest[0] if mode == "ghost" else loss, []
    for _ in range(2 + steps):
        start = time.perf_counter()
        batch = (torch.rand(EXAMPLES) < BATCH / EXAMPLES).nonzero()[:, 0]
        optimizer.zero_grad()
        loss(model(x[batch]), y[batch]).backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
        if len(seconds) > 3 and sum(seconds) > 2:  # a slow mode is not the one that counts
            break
    return statistics.median(seconds[2:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    arguments, ratios = parser.parse_args(), []
    warnings.simplefilter("ignore")
    torch.set_num_threads(arguments.threads)
    print(f"| Milliseconds a step | fedopt | {' | '.join(MODES)} | Faster by |")
    print("|---|" + "--:|" * (len(MODES) + 2))
    for name in arguments.models:
        (build, steps), (x, y), theirs = MODELS[name], data(name), {}
        ours = with_fedopt(build, x, y, steps, arguments.threads)
        for mode in MODES:
            with suppress(RuntimeError):  # the mode cannot run this model
                theirs[mode] = with_opacus(build, x, y, 3 * steps, mode)
                if can_batch():
                    theirs[mode] = min(theirs[mode], with_onednn(with_opacus, build, x, y, 3 * steps, mode))
        ratios.append(min(theirs.values()) / ours)
        cells = (f"{1e3 * theirs[mode]:.1f}" if mode in theirs else "fails" for mode in MODES)
        print(f"| {name} | {1e3 * ours:.1f} | {' | '.join(cells)} | {ratios[-1]:.2f} |", flush=True)
    print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
