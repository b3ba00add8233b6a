"""A small U-Net, the loss that is usual for it, and a metric of one's own."""

import torch
from torch import nn
from torch.nn import functional as F


def block(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(2, outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.down, self.bottom, self.up = block(1, width), block(width, 2 * width), block(3 * width, width)
        self.head = nn.Conv2d(width, 1, 1)
        nn.init.constant_(self.head.bias, -2.0)  # most pixels are background

    def forward(self, scans):
        fine = self.down(scans)
        coarse = F.interpolate(self.bottom(F.max_pool2d(fine, 2)), scale_factor=2.0)
        return self.head(self.up(torch.cat([fine, coarse], 1)))


def dice_loss(logits, masks):
    """Soft Dice plus cross-entropy, for each scan."""
    logits, masks = logits.flatten(1), masks.flatten(1)
    lesion = logits.sigmoid()
    overlap = (2 * (lesion * masks).sum(1) + 1) / (lesion.sum(1) + masks.sum(1) + 1)
    return 1 - overlap + F.binary_cross_entropy_with_logits(logits, masks, reduction="none").mean(1)


def area_error(logits, masks):
    """By how many pixels each lesion's size is missed."""
    return ((logits > 0).flatten(1).sum(1) - masks.flatten(1).sum(1)).abs()
