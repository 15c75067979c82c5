"""Random draws, made on the host so that a seed means the same on every backend."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tenfold._backend.adapter import Array
from tenfold._backend.dtypes import cast, get_dtype_name, is_complex
from tenfold._backend.transfer import asarray_like, to_device_of
from tenfold._utils.validation import validate_integer

type Generator = np.random.Generator
type Seed = int | np.random.Generator


def create_generator(rng: Any) -> Generator:
    if isinstance(rng, np.random.Generator):
        return rng
    try:
        return np.random.default_rng(validate_integer("rng", rng, minimum=0))
    except TypeError:
        raise TypeError(f"rng must be an integer or a numpy Generator, not {rng!r}") from None


def draw_test_matrix(generator: Generator, shape: Sequence[int], template: Array) -> Array:
    """Real entries of 256 levels in [−2, 2), which sketch like Gaussian ones at less cost."""
    levels = np.frombuffer(generator.bytes(math.prod(shape)), np.int8).reshape(shape)
    return cast(to_device_of(levels, template), get_dtype_name(template)) / 64


def draw_gaussian(generator: Generator, shape: Sequence[int], template: Array) -> Array:
    """Standard normal draws in the library, device and dtype of `template`."""
    if is_complex(template):
        pairs = generator.standard_normal((*shape, 2)) * 0.5**0.5
        return asarray_like(pairs.view(np.complex128)[..., 0], template)
    return asarray_like(generator.standard_normal(tuple(shape)), template)
