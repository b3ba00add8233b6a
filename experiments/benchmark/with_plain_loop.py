"""Clients one after another in plain torch: `with_plain_loop.py WORKLOAD DEVICE`.

One resident model, fused optimizers, and rounds that take turns between all cores and one.
"""

import copy
import sys

import torch
from measure import Clock, evaluate, make_optimizer, train_epoch
from torch.nn import functional as F
from workloads import workload

work, device = workload(sys.argv[1]), sys.argv[2]
model = work.model().to(device)
optimizer, clock = make_optimizer(work, model.parameters()), Clock(work)
shares = [(x.to(device), y.to(device)) for x, y in work.shares]
test = [tensor.to(device) for tensor in work.test] if work.evaluate else None
local = [tensor for tensor in model.state_dict().values() if tensor.is_floating_point()]
thread_counts = (torch.get_num_threads(), 1)


def distil_epoch(teacher, x, y):
    for inputs, targets in zip(x.split(work.batch), y.split(work.batch), strict=True):
        optimizer.zero_grad()
        outputs = model(inputs)
        (F.cross_entropy(outputs, targets) + F.mse_loss(outputs, teacher(inputs))).backward()
        optimizer.step()


def weighted_models(server, members):
    teacher = copy.deepcopy(model).requires_grad_(False) if work.algorithm == "distil" else None
    for client in members:
        torch._foreach_copy_(local, server)
        if teacher is None:
            train_epoch(model, optimizer, *shares[client], work.batch)
        else:
            distil_epoch(teacher, *shares[client])
        yield local, len(shares[client][1])


def by_inverse_distance(models):
    models = [[tensor.clone() for tensor in tensors] for tensors, _ in models]
    centre = [sum(alike) / len(models) for alike in zip(*models, strict=True)]
    for tensors in models:
        yield tensors, 1 / float(sum(torch._foreach_norm(torch._foreach_sub(tensors, centre), 1)))


for number in range(work.rounds):
    torch.set_num_threads(thread_counts[number % 2])
    models = weighted_models([tensor.clone() for tensor in local], work.members(number))
    sums, total = [torch.zeros_like(tensor) for tensor in local], 0
    for tensors, weight in by_inverse_distance(models) if work.algorithm == "ida" else models:
        torch._foreach_add_(sums, tensors, alpha=weight)
        total += weight
    torch._foreach_copy_(local, torch._foreach_div(sums, total))
    if test:
        evaluate(model, *test)
    float(local[0].sum())  # waits for a GPU
    clock.tick()
clock.report(model.cpu(), thread_counts)
