"""Each published method as a plain torch loop, written from its paper and without fedopt.

A loop returns the server's model, and each client's own where the method has one.
"""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from tests.support import random_clients

CLIENTS = random_clients([10, 6, 12, 7, 12], classes=4)
CLIENTS[1][1].clamp_(max=1)  # it lacks two classes
# Newcomers and returning clients share rounds.
COHORTS = [[0, 1, 2], [1, 2, 4], [0, 2, 3], [1, 3, 4]]
LR = 0.1


class Net(nn.Module):
    """Its head is not declared last."""

    def __init__(self, norm=False):
        super().__init__()
        torch.manual_seed(0)
        self.head = nn.Linear(8, 4)
        middle = nn.BatchNorm1d(8) if norm else nn.Identity()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), middle, nn.Linear(8, 8), nn.Tanh())
        self.double()

    def forward(self, x):
        return self.head(self.body(x))


def flat(model):
    return parameters_to_vector(model.parameters())


def cross_entropy(model, x, y):
    return F.cross_entropy(model(x), y)


def size(client):
    return len(CLIENTS[client][1])


@torch.no_grad()
def whole_loss(model, client):
    return cross_entropy(copy.deepcopy(model).eval(), *CLIENTS[client])


def average(server, models, weights, but=()):
    states, total = [model.state_dict() for model in models], sum(weights)
    for name, tensor in server.state_dict().items():
        if not name.startswith(but):
            mean = sum(w / total * state[name].double() for w, state in zip(weights, states, strict=True))
            tensor.copy_(mean if tensor.is_floating_point() else mean.round())


class Loops:
    def __init__(self, norm=False, **optimizer):
        self.server, self.own, self.optimizer = Net(norm), {}, optimizer

    def train(self, model, client, loss=cross_entropy, part=None, epochs=1, between=None):
        """A trained copy of `model`. `client` is a number or a pair of tensors."""
        model = copy.deepcopy(model)
        trained = getattr(model, part) if part else model
        optimizer = torch.optim.SGD(trained.parameters(), lr=LR, **self.optimizer)
        data = CLIENTS[client] if isinstance(client, int) else client
        for x, y in epochs * list(zip(*(tensor.split(4) for tensor in data), strict=True)):
            model.zero_grad()
            loss(model, x, y).backward()
            if between:
                between(model, x, y)
            optimizer.step()
        return model

    def rounds(self, train, but=()):
        for cohort in COHORTS:
            average(self.server, list(map(train, cohort)), list(map(size, cohort)), but)

    def with_own_head(self, client):
        model = copy.deepcopy(self.server)
        model.head = self.own.get(client, model).head
        return model

    def keeping(self, client, model):
        self.own[client] = model
        return model

    def fedper(self):
        self.rounds(lambda c: self.keeping(c, self.train(self.with_own_head(c), c)), but="head")
        self.own = {client: self.with_own_head(client) for client in self.own}

    def fedrep(self, head_epochs):
        def train(client):
            model = self.train(self.with_own_head(client), client, part="head", epochs=head_epochs)
            return self.keeping(client, self.train(model, client, part="body"))

        self.rounds(train, but="head")
        self.own = {client: self.with_own_head(client) for client in self.own}

    def fedbabu(self):
        self.rounds(lambda client: self.train(self.server, client, part="body"))
        self.own = {client: self.train(self.server, client, epochs=5) for client in range(len(CLIENTS))}

    def ditto(self, mu, personal_epochs):
        def pulled(model, x, y):
            return cross_entropy(model, x, y) + mu / 2 * (flat(model) - flat(self.server)).square().sum()

        def train(client):
            self.own[client] = self.train(
                self.own.get(client, self.server), client, pulled, None, personal_epochs
            )
            return self.train(self.server, client)

        self.rounds(train)

    def local(self):
        self.rounds(lambda c: self.keeping(c, self.train(self.own.get(c, self.server), c)), but="")

    def pooled(self):
        for _ in COHORTS:
            self.server = self.train(self.server, [torch.cat(part) for part in zip(*CLIENTS, strict=True)])

    def feddyn(self, alpha):
        """In the paper's own terms, where a client keeps its gradient."""
        h, gradients = 0, [torch.zeros_like(flat(self.server)) for _ in CLIENTS]
        for cohort in COHORTS:
            start, models = flat(self.server).detach(), []
            for client in cohort:

                def loss(model, x, y, gradient=gradients[client], start=start):
                    penalty = alpha / 2 * (flat(model) - start).square().sum() - gradient @ flat(model)
                    return cross_entropy(model, x, y) + penalty

                models.append(self.train(self.server, client, loss))
                gradients[client] = gradients[client] - alpha * (flat(models[-1]).detach() - start)
            h = h - alpha / len(CLIENTS) * sum(flat(model).detach() - start for model in models)
            average(self.server, models, [1] * len(models))
            vector_to_parameters(flat(self.server).detach() - h / alpha, self.server.parameters())

    def moon(self, mu, temperature):
        last = {}

        def train(client):
            others = [copy.deepcopy(each).eval() for each in (self.server, last.get(client, self.server))]

            def loss(model, x, y):
                features = model.body(x)
                cosines = torch.stack([F.cosine_similarity(features, m.body(x).detach()) for m in others], 1)
                contrast = F.cross_entropy(cosines / temperature, torch.zeros_like(y))
                return F.cross_entropy(model.head(features), y) + mu * contrast

            last[client] = self.train(self.server, client, loss)
            return last[client]

        self.rounds(train)

    def fedsam(self, rho):
        def ascend(model, x, y):
            moved, slope = copy.deepcopy(model), parameters_to_vector(p.grad for p in model.parameters())
            vector_to_parameters(flat(model).detach() + rho * slope / slope.norm(), moved.parameters())
            gradients = torch.autograd.grad(cross_entropy(moved, x, y), list(moved.parameters()))
            for parameter, gradient in zip(model.parameters(), gradients, strict=True):
                parameter.grad = gradient

        self.rounds(lambda client: self.train(self.server, client, between=ascend))

    def fedntd(self, beta, temperature):
        def loss(model, x, y):
            outputs, others = model(x), F.one_hot(y, 4) == 0
            own, teachers = (
                F.log_softmax(scores[others].view(-1, 3) / temperature, 1)
                for scores in (outputs, copy.deepcopy(self.server).eval()(x).detach())
            )
            divergence = F.kl_div(own, teachers, reduction="batchmean", log_target=True)
            return F.cross_entropy(outputs, y) + beta * temperature**2 * divergence

        self.rounds(lambda client: self.train(self.server, client, loss))

    def fedlc(self, tau):
        def train(client):
            margins = tau * CLIENTS[client][1].bincount(minlength=4).double() ** -0.25
            return self.train(self.server, client, lambda model, x, y: F.cross_entropy(model(x) - margins, y))

        self.rounds(train)

    def q_ffl(self, q):
        for cohort in COHORTS:
            start, above, below = flat(self.server).detach(), 0, 0
            models = [self.train(self.server, client) for client in cohort]
            for client, model in zip(cohort, models, strict=True):
                loss, d = whole_loss(self.server, client), (start - flat(model).detach()) / LR
                above, below = above + loss**q * d, below + q * loss ** (q - 1) * d.dot(d) + loss**q / LR
            average(self.server, models, [1] * len(models))  # for the buffers
            vector_to_parameters(start - above / below, self.server.parameters())

    def afl(self, lr, step):
        weights = torch.full((len(CLIENTS),), 1 / len(CLIENTS), dtype=torch.float64)
        for cohort in COHORTS:
            own, losses = weights[cohort], torch.stack([whole_loss(self.server, client) for client in cohort])
            average(self.server, [self.train(self.server, client) for client in cohort], own.tolist())
            if step == "bregman":
                grown = own * (lr * losses).exp()
                weights[cohort] = grown / grown.sum() * own.sum()
            else:
                weights[cohort] = projected_by_bisection(own + lr * losses, own.sum())


def projected_by_bisection(point, total):
    low, high = point.min() - total, point.max()
    for _ in range(100):
        middle = (low + high) / 2
        low, high = (middle, high) if (point - middle).clamp(min=0).sum() > total else (low, middle)
    return (point - low).clamp(min=0)
