"""Small randomly initialised networks, and inputs for them."""

import torch
from torch import nn


def create_convnet():
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(inplace=True),
        nn.Conv2d(16, 32, 3, stride=2, padding=1, groups=2, padding_mode="reflect"),
        nn.ReLU(inplace=True),
        nn.Conv2d(32, 32, 1),
        nn.Flatten(),
        nn.Linear(512, 24),
        nn.Linear(24, 2),
    )


class LanguageModel(nn.Module):
    """Has tied weights, a layer that is used twice, and weights that a parent reads directly."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(50, 32, padding_idx=0), nn.Linear(32, 50)
        self.head.weight = self.embedding.weight
        self.block = nn.TransformerEncoderLayer(32, 4, 256, batch_first=True)
        self.first = self.second = nn.Linear(32, 32)
        self.register_buffer("offset", torch.linspace(0, 1, 32), persistent=False)

    def forward(self, tokens, scale=1.0):
        hidden = self.block(self.first(self.embedding(tokens) + self.offset))
        return {"logits": self.head(self.second(hidden)) * scale}


def count_parameters(model):
    return sum(parameter.numel() for parameter in model.parameters())


def count_bytes(model):
    return sum({t.data_ptr(): t.nbytes for t in model.state_dict().values()}.values())


def compute_relative_error(actual, expected):
    return ((actual - expected).float().norm() / expected.float().norm()).item()


def create_image_batches(batch_count):
    """Inputs that vary in few directions, as real ones do."""
    basis = torch.randn(6, 3 * 8 * 8)
    return [(torch.randn(16, 6) @ basis).reshape(16, 3, 8, 8) for _ in range(batch_count)]
