"""When a squared norm from Gram matrices is accurate enough to skip an orthogonalization."""

from tenfold._backend import Array, read_scalar

# A higher limit on the amplification of rounding avoids more orthogonalizations, and loses more
# digits.
_MAX_CANCELLATION = 200.0


def is_accurate_sum(total: Array, magnitude: Array) -> bool:
    """Whether a sum of terms of this total magnitude has not cancelled; False under `jax.jit`."""
    return _MAX_CANCELLATION * read_scalar(total) > read_scalar(magnitude)
