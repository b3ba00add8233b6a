"""Modules as users write them. Each comes with the shape of one example."""

import random
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


class Custom(nn.Module):
    """Two linear layers and whatever else is named, joined by `forward(self, x)`."""

    def __init__(self, forward, **members):
        super().__init__()
        self.a, self.b, self.run = nn.Linear(6, 6), nn.Linear(6, 3), forward
        for name, member in members.items():
            if type(member) is torch.Tensor:
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, x):
        return self.run(self, x)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.conv = (
            nn.Conv2d(2, 4, 3, padding="same"),
            nn.Conv2d(4, 4, 3, padding=1, groups=2, bias=False),
        )
        self.norm, self.head = nn.BatchNorm2d(4), nn.Linear(4, 3)

    def forward(self, x):
        x = F.relu(self.stem(x), inplace=True)
        y = self.norm(self.conv(x))
        y += x
        return self.head(F.adaptive_avg_pool2d(y.relu_(), 1).view(x.size(0), -1))


class Transformer(nn.Module):
    def __init__(self, dropout=0.0, position=None, **settings):
        super().__init__()
        self.position = position
        self.words, self.places = nn.Embedding(7, 8, padding_idx=0), nn.Embedding(5, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True, **settings)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        tokens = (x.abs() * 3).long().clamp(max=6)
        x = self.words(tokens) + self.places(torch.arange(x.shape[1], device=x.device))
        x = self.layer(x)
        return self.head(x.mean(1) if self.position is None else x[:, self.position])


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def _running_average(self, x):
    self.average = 0.9 * self.average + 0.1 * x.mean(0).detach()
    self.calls += 1
    return self.b(self.a(x - self.average))


def _writes_through_a_view(self, x):
    hidden = self.a(x)
    hidden[:, :2].mul_(2)
    return self.b(hidden)


def _renormalizes(self, x):
    self.a.weight.data = torch.renorm(self.a.weight.data, 2, 0, 0.3)
    return self.b(self.a(x))


def _attends(self, x):
    query, key, value = self.c(self.norm(x)).split(6, dim=-1)
    weights = F.softmax(query @ key.transpose(1, 2) / 2, dim=1)
    return self.b(self.norm(torch.matmul(weights, value)).mean(dim=(1,), keepdim=True)[..., 0, :])


def _position_and_rest(self, x):
    hidden = self.a(x).tanh()
    return self.b((hidden + hidden + x + 1).relu()[:, 2] + hidden.mean(1))


def _slices(self, x):
    hidden = self.a(x) + self.shift
    left, _ = hidden.chunk(2, 1)
    mixed = hidden[:, None, 0] + left[:, 1:] * 3 + hidden[..., ::5].mean(2)[:, :, None]
    return self.b(mixed.softmax(-1)[:, -1] + hidden[:, 0])


def _activations(self, x):
    x = F.leaky_relu(self.a(x), 0.2, inplace=True) + F.elu(3 * x, 0.5) + F.gelu(x, approximate="tanh")
    x = F.hardtanh(x, -0.5, 0.7) + F.relu6(4 * x) + F.hardswish(3 * x) + F.leaky_relu(x)
    return F.log_softmax(self.b(x), dim=1)


def _gates_and_joins(self, x):
    y = self.a(x)
    pair = torch.stack([y * y.sigmoid(), x - y], dim=-1) * self.b.bias[:2] - self.a.bias[0]
    return self.b(self.c(torch.cat((pair.flatten(1), y, y[:, :3]), 1)))


def _group_norm():
    pools = [nn.AvgPool2d(3, 2, 1, count_include_pad=False), nn.AvgPool2d(2, ceil_mode=True)]
    return nn.Sequential(
        nn.Conv2d(2, 6, 2), nn.GroupNorm(2, 6), nn.Tanh(), *pools, nn.Flatten(), nn.Linear(24, 3)
    )


def _upsampling():
    transposed = nn.ConvTranspose2d(4, 6, (3, 2), 2, (1, 0), output_padding=(1, 0), groups=2)
    larger = [nn.Upsample(scale_factor=1.5, mode="bilinear"), transposed, nn.InstanceNorm2d(6, affine=True)]
    smaller = [nn.AdaptiveMaxPool2d(4), nn.InstanceNorm2d(6), nn.AdaptiveAvgPool2d((3, 1))]
    return nn.Sequential(nn.Conv2d(2, 4, 2), *larger, *smaller, nn.Flatten(), nn.Linear(18, 3))


def _volumes():
    down = [nn.Conv3d(2, 3, 3, padding="same"), nn.BatchNorm3d(3), nn.ReLU(), nn.MaxPool3d(2)]
    up = [nn.ConvTranspose3d(3, 2, 2, (1, 1, 2)), nn.GroupNorm(1, 2), nn.AvgPool3d(3)]
    return nn.Sequential(*down, *up, nn.Flatten(), nn.Linear(4, 3))


def _sequence_convolutions(*middle):
    first = [nn.Conv1d(2, 4, 3, stride=2, padding=1), *middle, nn.ReLU(), nn.MaxPool1d(3, 2, ceil_mode=True)]
    second = [nn.Conv1d(4, 6, 3, padding="same", dilation=2, groups=2), nn.BatchNorm1d(6), nn.MaxPool1d(2)]
    return nn.Sequential(*first, *second, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(6, 3))


def _embeds(self, x):
    return self.b(self.words((3 * x.abs()).long().clamp(max=8)).tanh().mean(1))


def _embeds_and_scores(self, x):
    return F.linear(self.words((3 * x.abs()).long().clamp(max=8)).mean(1), self.words.weight)


class Recurrent(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network, self.head = network, nn.Linear(network.hidden_size * (1 + network.bidirectional), 3)

    def forward(self, x):
        outputs, ends = self.network(x)
        return self.head(outputs.mean(1)) + ends[..., :3].sum(0)


def _tied():
    first, second = nn.Linear(6, 6), nn.Linear(6, 6)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second, nn.Linear(6, 3))


def _frozen():
    model = nn.Sequential(nn.Linear(6, 9), nn.ReLU(), nn.Linear(9, 9), nn.ReLU(), nn.Linear(9, 3))
    model[2].requires_grad_(False)
    return model


def _hooked():
    model = nn.Linear(6, 3)
    model.register_full_backward_pre_hook(lambda _, gradients: (2 * gradients[0],))
    return model


def wide_mlp():
    """Wide enough that small clients never get weights of their own."""
    return nn.Sequential(nn.Linear(6, 80), nn.ReLU(), nn.Linear(80, 90), nn.ReLU(), nn.Linear(90, 3))


def convnet():
    return nn.Sequential(
        nn.Conv2d(2, 3, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(3, 4, 2, stride=1),
        nn.Flatten(),
        nn.Linear(16, 3),
    )


def pooled(kernel, **settings):
    return nn.Sequential(nn.Conv2d(3, 2, kernel, **settings), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(24, 3))


STACKED = {
    "mlp": (wide_mlp, (6,)),
    "convnet": (convnet, (2, 8, 8)),
    "pooled, odd sides": (partial(pooled, (2, 3), padding=(0, 2)), (3, 8, 7)),
    "pooled, no bias": (partial(pooled, 1, bias=False), (3, 7, 8)),
    "pooled, with ties": (lambda: nn.Sequential(nn.Threshold(0.8, 0), pooled(3, padding="same")), (3, 6, 9)),
    "strided shortcut": (
        lambda: nn.Sequential(nn.Conv2d(2, 3, 2), nn.Conv2d(3, 2, 1, (2, 3)), nn.Flatten(), nn.Linear(12, 3)),
        (2, 6, 7),
    ),
    "residual": (Residual, (2, 4, 4)),
    "transformer": (Transformer, (5,)),
    "last position": (partial(Transformer, position=-1), (5,)),
    "first position": (partial(Transformer, position=0, norm_first=True, activation="gelu"), (5,)),
    "a position and the rest": (lambda: Custom(_position_and_rest), (4, 6)),
    "own attention": (lambda: Custom(_attends, c=nn.Linear(6, 18), norm=nn.LayerNorm((4, 6))), (4, 6)),
    "broadcasts and slices": (lambda: Custom(_slices, shift=nn.Parameter(torch.tensor(0.5))), (3, 6)),
    "activations": (
        lambda: Custom(lambda m, x: m.b(F.silu(F.gelu(m.a(x)).sigmoid() + -1, inplace=True))),
        (6,),
    ),
    "tied": (_tied, (6,)),
    "frozen": (_frozen, (6,)),
    "conv1d": (
        lambda: nn.Sequential(
            nn.Conv1d(2, 4, 3), nn.GroupNorm(2, 4), nn.GELU(), nn.Flatten(), nn.Linear(12, 3)
        ),
        (2, 5),
    ),
    "batch norm": (lambda: nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Linear(5, 3)), (6,)),
    "skip": (
        lambda: Custom(lambda m, x: m.b(x + torch.tanh(m.a(x)) * m.gain), gain=nn.Parameter(torch.ones(6))),
        (6,),
    ),
    "a parameter as input": (
        lambda: Custom(
            lambda m, x: m.b(x + m.wide(m.query.T)[:, :6]),
            query=nn.Parameter(torch.ones(40, 1)),
            wide=nn.Linear(40, 40),
        ),
        (6,),
    ),
    "settings of activations": (lambda: Custom(_activations), (6,)),
    "gates and joins": (lambda: Custom(_gates_and_joins, c=nn.Linear(21, 6)), (6,)),
    "group norm": (_group_norm, (2, 7, 6)),
    "group norm without a bias": (
        lambda: Custom(
            lambda m, x: m.b(F.group_norm(m.c(x), 2, m.gain).mean((2, 3))),
            c=nn.Conv2d(2, 6, 2),
            gain=nn.Parameter(torch.rand(6)),
        ),
        (2, 4, 3),
    ),
    "upsampling": (_upsampling, (2, 4, 3)),
    "volumes": (_volumes, (2, 5, 4, 6)),
    "sequence convolutions": (_sequence_convolutions, (2, 19)),
    "embedding": (lambda: Custom(_embeds, words=nn.Embedding(9, 6, padding_idx=1)), (4,)),
    "embedding tied to the head": (lambda: Custom(_embeds_and_scores, words=nn.Embedding(9, 6)), (4,)),
    "gru": (lambda: Recurrent(nn.GRU(2, 12, batch_first=True)), (4, 2)),
    "gru with a learned start": (
        lambda: Custom(
            lambda m, x: m.b(m.gru(x.transpose(0, 1), m.a(x[:, 0].repeat(1, 3))[None])[1][0]),
            gru=nn.GRU(2, 6),
        ),
        (4, 2),
    ),
    "deep gru": (
        lambda: Recurrent(nn.GRU(2, 3, 2, bias=False, bidirectional=True, batch_first=True)),
        (3, 2),
    ),
    "unused layer": (lambda: Custom(lambda m, x: m.b(x)), (6,)),
    "detached": (lambda: Custom(lambda m, x: m.b(m.a(x).detach())), (6,)),
    "layer used twice": (lambda: Custom(lambda m, x: m.b(m.a(m.a(x).relu()))), (6,)),
    "mixes its batch": (lambda: Custom(lambda m, x: m.b(m.a(x - x.mean(0)))), (6,)),
    "reads the batch size": (lambda: Custom(lambda m, x: m.b(m.a(x)) / len(x)), (6,)),
    "branches on one size": (
        lambda: Custom(lambda m, x: m.b(m.a(x) * (x.max().item() if len(x) == 2 else 1))),
        (6,),
    ),
    "own buffers": (lambda: Custom(_running_average, average=torch.zeros(6), calls=torch.tensor(0)), (6,)),
    "bool buffer": (
        lambda: Custom(lambda m, x: m.b(m.a(x).masked_fill(m.mask, 0)), mask=torch.arange(6) > 3),
        (6,),
    ),
}

PLAIN = {
    "lstm": (
        lambda: Custom(lambda m, x: m.b(m.lstm(x)[0][:, -1]), lstm=nn.LSTM(2, 6, batch_first=True)),
        (4, 2),
    ),
    "branches on data": (lambda: Custom(lambda m, x: m.b(m.a(x) if x.sum() > 0 else x)), (6,)),
    "custom backward": (lambda: Custom(lambda m, x: m.b(Reversed.apply(m.a(x)))), (6,)),
    "no vmap rule": (lambda: Custom(lambda m, x: m.b(m.cell(x, m.a(x))), cell=nn.GRUCell(6, 6)), (6,)),
    "backward hook": (_hooked, (6,)),
    "writes through a view": (lambda: Custom(_writes_through_a_view), (6,)),
    "constrains its weights": (lambda: Custom(_renormalizes), (6,)),
    "selects by mask": (lambda: Custom(lambda m, x: m.b(m.a(x)) * x[x > -1].mean()), (6,)),
}

RANDOM = {
    "dropout": (lambda: nn.Sequential(nn.Linear(6, 20), nn.Dropout(0.3), nn.ReLU(), nn.Linear(20, 3)), (6,)),
    "channel dropout": (lambda: nn.Sequential(nn.Dropout2d(0.3), convnet()), (2, 8, 8)),
    "dropout at one position": (lambda: Transformer(0.2, position=1), (5,)),
    "attention dropout": (lambda: Transformer(0.2), (5,)),
    "dropout in a gru": (lambda: Recurrent(nn.GRU(2, 5, 2, dropout=0.3, batch_first=True)), (3, 2)),
    "dropout in a sequence": (lambda: _sequence_convolutions(nn.Dropout(0.3)), (2, 19)),
    "noise": (lambda: Custom(lambda m, x: m.b(m.a(x) + torch.randn(6))), (6,)),
    "python random": (lambda: Custom(lambda m, x: m.b(m.a(x) * random.random())), (6,)),
    "checkpointed": (
        lambda: Custom(lambda m, x: m.b(checkpoint(m.drop, m.a(x), use_reentrant=True)), drop=nn.Dropout()),
        (6,),
    ),
}
