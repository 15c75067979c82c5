"""One gradient, transport and retraction beside tucker-riemopt, both on PyTorch."""

from functools import partial

import harness
import torch
from tucker_riemopt import SFTucker, SFTuckerRiemannian, set_backend

from tenfold import riemann

STEP = 0.01


def compute_sampled_loss(core, first, shared, indices, values):
    """Least squares on entries, written once so that both libraries differentiate the same code."""
    rows = first[indices[:, 0]] @ core.reshape(core.shape[0], -1)
    rows = rows.reshape(-1, *core.shape[1:]) @ shared[indices[:, 2]][:, :, None]
    return (((rows[:, :, 0] * shared[indices[:, 1]]).sum(1) - values) ** 2).sum()


def compare_step(shape, rank, repeats, dtype=torch.float32):
    manifold = riemann.TuckerManifold(shape, rank, shared=(1, 2))
    point = manifold.random_point(xp=torch, dtype=dtype)
    indices = torch.stack([torch.randint(size, (256,)) for size in shape], dim=1)
    values = torch.randn(256, dtype=dtype)
    start = SFTucker(point.core, [point.factors[0]], 2, point.factors[1])

    def run_tenfold():
        gradient = manifold.gradient(
            point, lambda x: compute_sampled_loss(x.core, *x.factors[:2], indices, values)
        )
        moved = manifold.retract(point, -STEP * gradient)
        manifold.transport(point, moved, gradient)
        return moved

    def run_peer():
        gradient, _ = SFTuckerRiemannian.grad(
            lambda x: compute_sampled_loss(
                x.core, x.regular_factors[0], x.shared_factor, indices, values
            ),
            start,
        )
        line = (-STEP) * gradient + SFTuckerRiemannian.TangentVector(start)
        moved = line.construct().round(list(rank))
        SFTuckerRiemannian.project(moved, gradient.construct())
        return moved

    (seconds, point_after), (peer_seconds, peer_point) = harness.time_interleaved(
        {
            n: partial(harness.call_repeatedly, f, repeats)
            for n, f in enumerate((run_tenfold, run_peer))
        }
    ).values()
    seconds, peer_seconds = seconds / repeats, peer_seconds / repeats
    peer_point = type(point_after)(
        peer_point.core, [peer_point.regular_factors[0], *[peer_point.shared_factor] * 2], (1, 2)
    )
    difference = float((point_after - peer_point).norm() / point_after.norm())
    harness.print_row(
        shape,
        rank,
        1e3 * seconds,
        1e3 * peer_seconds,
        f"{peer_seconds / seconds:.1f}",
        f"{difference:.0e}",
    )


def time_steps():
    set_backend("pytorch")
    torch.manual_seed(0)
    harness.print_header(
        "shape", "rank", "ms", "tucker-riemopt's ms", "ratio", "difference of results"
    )
    compare_step((30, 30, 30), (5, 5, 5), 50)
    compare_step((200, 200, 200), (20, 20, 20), 20)
    compare_step((40_000,) * 3, (100, 100, 100), 1)


if __name__ == "__main__":
    harness.run_benchmarks(time_steps)
