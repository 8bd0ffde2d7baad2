"""Adversarial training in your own training loop. The model returns logits, and may be wrapped in DDP."""

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

import rlgc


def train(model, loader, optimizer, device):
    adversary = rlgc.Adversary(model, epsilon=4, activation="sigmoid")
    for images, masks in loader:
        images, masks = images.to(device), masks.to(device)
        with torch.autocast(images.device.type, torch.bfloat16):
            adversarial = adversary(images, masks)
            loss = binary_cross_entropy_with_logits(model(torch.cat([images, adversarial])), masks.repeat(2, 1, 1, 1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
