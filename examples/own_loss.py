"""Recover a tensor from gross outliers with a loss written in PyTorch: own_loss.py FIGURE.png"""

import sys

import torch

import tenfold
from tenfold import riemann

torch.manual_seed(0)
truth = riemann.TuckerManifold((40, 40, 30), 4, shared=(0, 1)).random_point(xp=torch).to_dense()
truth /= truth.std()
data = truth + 10 * torch.randn_like(truth) * (torch.rand_like(truth) < 0.1)


def compute_huber_loss(point):
    return torch.nn.functional.huber_loss(point.to_dense(), data, reduction="sum", delta=0.01)


start = tenfold.tucker(data, 4, shared=(0, 1)).model
fit = riemann.minimize(compute_huber_loss, start, max_iter=60)
for name, model in (("least squares", start), ("Huber", fit.model)):
    print(f"{name}: error {(model.to_dense() - truth).norm() / truth.norm():.2g}")
tenfold.plot.history(fit).savefig(sys.argv[1], dpi=70)
