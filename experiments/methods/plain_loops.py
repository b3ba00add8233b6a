"""Each method in plain torch, tuned for an nn.Sequential whose last layer is the head.

There is one resident model and whole-model updates are single calls. Whatever stands still in a round, such
as a teacher's scores or a frozen body's features, is computed for all of a client's examples in one batch.
The settings are fedopt's defaults.
"""

import torch
from torch.nn import functional as F


class FedAvg:
    def __init__(self, work):
        self.work, self.model, self.lr = work, work.model(), work.optimizer["lr"]
        self.tensors = [parameter.detach() for parameter in self.model.parameters()]
        self.optimizer = torch.optim.SGD(self.model.parameters(), self.lr)
        self.server, self.kept = copied(self.tensors), {}
        self.shared = len(self.tensors)  # the first so many are averaged

    def round(self, members):
        sums, total = [torch.zeros_like(tensor) for tensor in self.server[: self.shared]], 0
        for client in members:
            weight = self.train(client, *self.work.shares[client])
            torch._foreach_add_(sums, self.tensors[: self.shared], alpha=weight)
            total += weight
        torch._foreach_div_(sums, total)
        self.server[: self.shared] = sums

    def train(self, client, x, y):
        """Leaves the client's model in `tensors`, and returns its weight."""
        self.load(self.server)
        self.epoch(self.loss, x, y)
        return len(y)

    def load(self, tensors):
        torch._foreach_copy_(self.tensors, tensors)

    def loss(self, x, y):
        return F.cross_entropy(self.model(x), y)

    def epoch(self, loss, *columns, before_step=None):
        for batch in zip(*(column.split(self.work.batch) for column in columns), strict=True):
            self.optimizer.zero_grad()
            loss(*batch).backward()
            if before_step:
                before_step(*batch)
            self.optimizer.step()

    def pulled_epoch(self, x, y, anchor, strength):
        share = self.lr * strength
        self.epoch(self.loss, x, y, before_step=lambda *_: torch._foreach_lerp_(self.tensors, anchor, share))

    @torch.no_grad()
    def start_loss(self, x, y):
        self.load(self.server)
        return float(self.loss(x, y))


class FedPer(FedAvg):
    def __init__(self, work):
        super().__init__(work)
        self.shared -= 2

    def train(self, client, x, y):
        self.load(self.server[:-2] + self.kept.get(client, self.server[-2:]))
        self.fit(x, y)
        self.kept[client] = copied(self.tensors[-2:])
        return len(y)

    def fit(self, x, y):
        self.epoch(self.loss, x, y)


class FedRep(FedPer):
    def fit(self, x, y):
        with torch.no_grad():
            features = self.model[:-1](x)
        head = self.model[-1].requires_grad_(True)
        self.epoch(lambda inputs, targets: F.cross_entropy(head(inputs), targets), features, y)
        head.requires_grad_(False)
        self.epoch(self.loss, x, y)


class FedBABU(FedAvg):
    def __init__(self, work):
        super().__init__(work)
        self.model[-1].requires_grad_(False)


class Ditto(FedAvg):
    def train(self, client, x, y):
        self.load(self.kept.get(client, self.server))
        self.pulled_epoch(x, y, self.server, 0.1)
        self.kept[client] = copied(self.tensors)
        return super().train(client, x, y)


class Local(FedAvg):
    def round(self, members):
        for client in members:
            self.load(self.kept.get(client, self.server))
            self.epoch(self.loss, *self.work.shares[client])
            self.kept[client] = copied(self.tensors)


class Pooled(FedAvg):
    def round(self, members):
        for x, y in self.work.shares:
            self.epoch(self.loss, x, y)


class FedDyn(FedAvg):
    def __init__(self, work):
        super().__init__(work)
        self.h = [torch.zeros_like(tensor) for tensor in self.server]

    def train(self, client, x, y):
        if client not in self.kept:
            self.kept[client] = [torch.zeros_like(tensor) for tensor in self.server]
        self.load(self.server)
        self.pulled_epoch(x, y, torch._foreach_sub(self.server, self.kept[client]), 0.01)
        torch._foreach_add_(self.kept[client], torch._foreach_sub(self.tensors, self.server))
        return 1

    def round(self, members):
        start = list(self.server)
        super().round(members)
        torch._foreach_add_(
            self.h, torch._foreach_sub(self.server, start), alpha=len(members) / self.work.clients
        )
        torch._foreach_add_(self.server, self.h)


class Moon(FedAvg):
    def __init__(self, work):
        super().__init__(work)
        self.body, self.head = self.model[:-1], self.model[-1]

    @torch.no_grad()
    def features(self, tensors, x):
        self.load(tensors)
        return F.normalize(self.body(x))

    def train(self, client, x, y):
        away = self.features(self.kept.get(client, self.server), x) - self.features(self.server, x)
        self.epoch(self.contrast, x, y, away / 0.5)
        self.kept[client] = copied(self.tensors)
        return len(y)

    def contrast(self, x, y, away):
        features = self.body(x)
        return (
            F.cross_entropy(self.head(features), y) + F.softplus((F.normalize(features) * away).sum(1)).mean()
        )


class FedSAM(FedAvg):
    def __init__(self, work):
        super().__init__(work)
        self.parameters = list(self.model.parameters())

    def train(self, client, x, y):
        self.load(self.server)
        self.epoch(self.loss, x, y, before_step=self.ascend)
        return len(y)

    def ascend(self, x, y):
        gradients = [parameter.grad for parameter in self.parameters]
        scale = 0.05 / float(torch.stack(torch._foreach_norm(gradients)).norm())
        torch._foreach_add_(self.tensors, gradients, alpha=scale)
        self.optimizer.zero_grad()
        self.loss(x, y).backward()
        torch._foreach_sub_(self.tensors, gradients, alpha=scale)


class FedNTD(FedAvg):
    def train(self, client, x, y):
        self.load(self.server)
        with torch.no_grad():
            scores = self.model(x)
            places = torch.arange(scores.shape[1] - 1)
            others = places + (places >= y[:, None])
            teacher = scores.gather(1, others).softmax(1)
        self.epoch(self.distil, x, y, others, teacher)
        return len(y)

    def distil(self, x, y, others, teacher):
        scores = self.model(x)
        return F.cross_entropy(scores, y) + F.cross_entropy(scores.gather(1, others), teacher)


class FedLC(FedAvg):
    def train(self, client, x, y):
        margins = y.bincount(minlength=self.model[-1].out_features).clamp(min=1e-8).pow(-0.25)
        self.load(self.server)
        self.epoch(lambda inputs, targets: F.cross_entropy(self.model(inputs) - margins, targets), x, y)
        return len(y)


class QFFL(FedAvg):
    def round(self, members):
        sums, total = [torch.zeros_like(tensor) for tensor in self.server], 0
        for client in members:
            loss = self.start_loss(*self.work.shares[client])
            self.epoch(self.loss, *self.work.shares[client])
            change = torch._foreach_sub(self.tensors, self.server)
            torch._foreach_add_(sums, change, alpha=loss)
            total += float(torch.stack(torch._foreach_norm(change)).square().sum()) / self.lr + loss
        torch._foreach_add_(self.server, sums, alpha=1 / total)


class AFL(FedAvg):
    def __init__(self, work):
        super().__init__(work)
        self.weights = torch.full((work.clients,), 1 / work.clients)

    def train(self, client, x, y):
        self.kept[client] = self.start_loss(x, y)
        self.epoch(self.loss, x, y)
        return float(self.weights[client])

    def round(self, members):
        super().round(members)
        total = self.weights[members].sum()
        moved = self.weights[members] + 0.01 * torch.tensor([self.kept[client] for client in members])
        excess = (moved.sort(descending=True).values.cumsum(0) - total) / torch.arange(1, len(members) + 1)
        self.weights[members] = (moved - excess.max()).clamp(min=0)


def copied(tensors):
    return [tensor.clone() for tensor in tensors]


LOOPS = {
    "fedavg": FedAvg,
    "fedper": FedPer,
    "fedrep": FedRep,
    "fedbabu": FedBABU,
    "ditto": Ditto,
    "local": Local,
    "pooled": Pooled,
    "feddyn": FedDyn,
    "moon": Moon,
    "fedsam": FedSAM,
    "fedntd": FedNTD,
    "fedlc": FedLC,
    "q-ffl": QFFL,
    "afl": AFL,
}
