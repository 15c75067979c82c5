"""Riemannian optimisation over Tucker tensors of fixed rank, with or without shared factors."""

from tenfold.riemann._diagnostics import Slope, check_gradient, check_retraction
from tenfold.riemann._losses import LeastSquares, Logistic
from tenfold.riemann._manifold import TuckerManifold
from tenfold.riemann._minimize import iter_steps, minimize
from tenfold.riemann._objective import Derivatives, Loss
from tenfold.riemann._optimisers import SGD, Adam, ConjugateGradient, GradientDescent, Optimiser
from tenfold.riemann._point import OrthonormalPoint
from tenfold.riemann._sampling import Entries, Sampling, create_sampling
from tenfold.riemann._tangent import TangentVector

__all__ = [
    "SGD",
    "Adam",
    "ConjugateGradient",
    "Derivatives",
    "Entries",
    "GradientDescent",
    "LeastSquares",
    "Logistic",
    "Loss",
    "Optimiser",
    "OrthonormalPoint",
    "Sampling",
    "Slope",
    "TangentVector",
    "TuckerManifold",
    "check_gradient",
    "check_retraction",
    "create_sampling",
    "iter_steps",
    "minimize",
]
