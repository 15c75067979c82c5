"""Time, peak memory and error of each feature, on each array library that is installed."""

from importlib import import_module
from importlib.util import find_spec
from itertools import pairwise
from typing import ClassVar

import numpy as np

import tenfold
from tenfold import kg, riemann

LIBRARIES = [name for name in ("numpy", "torch", "cupy") if find_spec(name)]


def make_grid(size):
    axis = np.arange(1, size + 1) / size
    return 1 / (axis[:, None, None] + 2 * axis[:, None] + 3 * axis)


def make_noisy_tucker(shape, rank):
    x = riemann.TuckerManifold(shape, rank).random_point().to_dense()
    return x + 0.1 * x.std() * np.random.default_rng(1).standard_normal(shape)


def remove_entries(x):
    return np.where(np.random.default_rng(2).random(x.shape) < 0.2, x, np.nan)


JOBS = {
    "tucker": (lambda: make_noisy_tucker((150,) * 3, 12), tenfold.tucker, {"rank": 12}),
    "shared": (lambda: make_grid(150), tenfold.tucker, {"rtol": 1e-10, "shared": (0, 1, 2)}),
    "train": (lambda: make_noisy_tucker((8,) * 6, 3), tenfold.tensor_train, {"rank": 9}),
    "ring": (lambda: make_noisy_tucker((64, 9, 64), 9), tenfold.tensor_ring, {"rank": 3}),
    "compress": (lambda: make_noisy_tucker((60, 60, 8), 8), tenfold.compress, {"rtol": 0.3}),
    "cp": (lambda: make_noisy_tucker((60,) * 3, 4), tenfold.cp, {"rank": 6}),
    "nonnegative": (
        lambda: np.abs(make_noisy_tucker((40,) * 3, 4)),
        tenfold.cp,
        {"rank": 6, "nonnegative": True},
    ),
    "rank selection": (
        lambda: make_noisy_tucker((20,) * 3, 2),
        lambda x: tenfold.select_rank(x, max_rank=3).fit,
        {},
    ),
    "completion": (
        lambda: remove_entries(make_noisy_tucker((60,) * 3, 5)),
        tenfold.tucker,
        {"rank": 5},
    ),
    "streamed": (lambda: make_grid(150), tenfold.tucker, {"rtol": 1e-8, "memory": "20MB"}),
}


class Fits:
    params: ClassVar = [list(JOBS), LIBRARIES]
    param_names: ClassVar = ["job", "library"]

    def setup(self, job, library):
        build, function, options = JOBS[job]
        x = import_module(library).asarray(build())
        self.run = lambda: function(x, **options)

    def time_fit(self, job, library):
        self.run()

    def peakmem_fit(self, job, library):
        self.run()

    def track_error(self, job, library):
        return self.run().error


class OnEachLibrary:
    params: ClassVar = [LIBRARIES]
    param_names: ClassVar = ["library"]

    def setup(self, library):
        self.xp = import_module(library)


class ExactRings(OnEachLibrary):
    def track_unsolved_fraction(self, library):
        all_cores = self.xp.asarray(np.random.default_rng(0).standard_normal((20, 3, 3, 7, 3)))
        tensors = (tenfold.TensorRing(list(cores)).to_dense() for cores in all_cores)
        return float(np.mean([tenfold.tensor_ring(x, 3).error > 1e-6 for x in tensors]))


class Codec:
    def setup(self):
        self.x = make_noisy_tucker((100,) * 3, 12).astype(np.float32)
        self.atol = 0.1 * float(self.x.std())
        self.data = tenfold.encode(self.x, atol=self.atol)
        self.chunked_data = tenfold.encode(self.x[:40], atol=self.atol, chunks=(10, 100, 100))

    def time_encode(self):
        tenfold.encode(self.x, atol=self.atol)

    def time_decode(self):
        tenfold.decode(self.data)

    def time_decode_region(self):
        tenfold.decode(self.chunked_data, region=7)

    def peakmem_encode(self):
        self.time_encode()

    def track_bytes(self):
        return len(self.data)


class Cross(OnEachLibrary):
    def run(self):
        grids = [self.xp.asarray(np.linspace(0, 1, 32))] * 20
        return tenfold.cross(lambda *x: 1 / (1 + sum(x)), grids, rtol=1e-8)

    def time_cross(self, library):
        self.run()

    def peakmem_cross(self, library):
        self.run()

    def track_evaluation_count(self, library):
        return self.run().n_evaluations

    def track_validation_error(self, library):
        return self.run().validation_error


class Algebra(OnEachLibrary):
    def setup(self, library):
        super().setup(library)
        rng = np.random.default_rng(0)
        cores = [rng.standard_normal((a, 30, b)) for a, b in pairwise([1, *[8] * 7, 1])]
        self.train = tenfold.TensorRing(cores).to(self.xp)
        self.indices = rng.integers(30, size=(50_000, 8))

    def time_entries(self, library):
        self.train.entries(self.indices)

    def time_product_and_rounding(self, library):
        (self.train * self.train).round(rtol=1e-4)

    def peakmem_product_and_rounding(self, library):
        self.time_product_and_rounding(library)

    def track_rounded_parameter_count(self, library):
        return (self.train * self.train).round(rtol=1e-4).n_params


class Tables:
    def setup(self):
        rng = np.random.default_rng(0)
        users, items = rng.integers(100, size=(2, 3000))
        left, right = rng.standard_normal((2, 100, 2))
        ratings = 3 + np.vecdot(left[users], right[items]) + 0.5 * rng.standard_normal(3000)
        self.frame = {"user": users, "item": items, "rating": ratings}

    def run(self):
        return tenfold.complete_table(self.frame, ["user", "item"], "rating")

    def time_fit_and_predict(self):
        self.run().model.predict(self.frame)

    def peakmem_fit(self):
        self.run()

    def track_validation_error(self):
        return self.run().validation_error


class Manifold(OnEachLibrary):
    def time_ten_steps(self, library):
        start = riemann.TuckerManifold((2000,) * 3, 10, shared=(1, 2)).random_point(xp=self.xp)
        indices = np.random.default_rng(0).integers(2000, size=(20_000, 3))
        riemann.minimize(riemann.LeastSquares(indices, np.sin(indices.sum(1))), start, max_iter=10)


class Links(OnEachLibrary):
    def setup(self, library):
        super().setup(library)
        heads, relations, offsets = (
            np.random.default_rng(0).integers((1000, 8, 4), size=(12_000, 3)).T
        )
        tails = (heads // 20 + relations + 1) % 50 * 20 + offsets
        self.graph = kg.Graph.split(np.stack([heads, relations, tails], axis=1))

    def time_epochs(self, library):
        kg.train(self.graph, max_iter=3, xp=self.xp)

    def time_riemannian_epochs(self, library):
        kg.train(self.graph, method="riemannian", max_iter=3, xp=self.xp)

    def peakmem_epochs(self, library):
        self.time_epochs(library)

    def track_mrr_shortfall(self, library):
        return (
            1 - kg.evaluate(kg.train(self.graph, max_iter=3, xp=self.xp).model, self.graph)["mrr"]
        )


class Networks:
    def setup(self):
        if "torch" not in LIBRARIES:
            raise NotImplementedError("PyTorch is not installed")
        torch = import_module("torch")
        torch.manual_seed(0)
        self.model = torch.nn.Sequential(*(torch.nn.Conv2d(64, 64, 3) for _ in range(3)))
        self.batches = torch.randn(32, 64, 16, 16).split(8)

    def time_compress(self):
        tenfold.nn.compress(self.model, 3, calibration=self.batches)

    def peakmem_compress(self):
        self.time_compress()

    def track_output_error(self):
        return tenfold.nn.compress(self.model, 3, calibration=self.batches)[1].output_error

    def track_quantized_output_error(self):
        return tenfold.nn.compress(self.model, 3, bits=8, calibration=self.batches)[1].output_error
