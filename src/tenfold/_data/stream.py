"""Data that is read in passes, each of which sums small results, here or on a cluster."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from tenfold._backend import Array, HostArray
from tenfold._data import passes
from tenfold._data.cluster import ClusterRunner, get_active_client
from tenfold._data.passes import HostTucker, PartialSums, PassTask
from tenfold._data.source import TensorSource, is_stored
from tenfold._linalg.matrix import ldexp
from tenfold._linalg.rounding import is_safe_scale
from tenfold._utils.memory import format_bytes

# A region has this fraction of the memory limit, and at most this many bytes: products with it
# make temporaries of a few times its size, and gain nothing from a larger one.
_REGION_FRACTION, _MAX_REGION_BYTES = 1 / 12, 64 << 20
# A chunk up to this fraction of the limit is one region. A larger one is decoded several times.
_WHOLE_CHUNK_FRACTION = 1 / 8
# Decoding a chunk holds its stored bytes and its values at once.
_CHUNK_MEMORY_FACTOR = 2.5
# The fraction of the limit for the mask of missing entries.
_MASK_FRACTION = 1 / 16

# For each mode, the data multiplied along all the other modes.
type Projections = dict[int, HostArray]


@dataclass
class StreamState:
    """What the passes have found. Norms and the mean are those of the data over 2^exponent."""

    pass_count: int = 0
    exponent: int = 0
    squared_norm: float = 0.0
    mean: complex = 0.0
    missing_fraction: float = 0.0
    # Broadcasts against the data. None if no entry is missing, or if it exceeds its memory limit.
    missing_mask: HostArray | None = None
    empty_slices: Mapping[int, tuple[int, ...]] | None = None


class Stream:
    """A source that is too large to load, or that stays on a cluster.

    `x` is an empty array in the library, device and dtype that its regions are processed in.
    Passes see the data with each of `merged_modes` as one mode. Under a memory limit of
    `load_bytes` it would be loaded instead.
    """

    # Missing entries are found by the first pass, and described by `state`.
    observed = None

    def __init__(
        self,
        source: TensorSource,
        memory: int,
        template: Array,
        progress: bool,
        load_bytes: float = math.inf,
    ) -> None:
        self.load_bytes = load_bytes
        self.source, self.shape, self.memory, self.x = source, source.shape, memory, template
        self.state, self._progress = StreamState(), progress
        self.merged_modes: Sequence[Sequence[int]] = [[k] for k in range(len(self.shape))]
        if (required := _CHUNK_MEMORY_FACTOR * source.chunk_bytes) > memory:
            raise MemoryError(
                f"a memory limit of {format_bytes(memory)} is too small for chunks of "
                f"{format_bytes(source.chunk_bytes)}, which need {format_bytes(1.01 * required)}"
            )
        self._regions = source.split_into_regions(
            int(min(_REGION_FRACTION * memory, _MAX_REGION_BYTES)) // source.dtype.itemsize,
            int(_WHOLE_CHUNK_FRACTION * memory) // source.dtype.itemsize,
        )
        client = get_active_client() if is_stored(source.array) else None
        self._cluster = client and ClusterRunner(client, source, self._regions)

    @property
    def is_on_cluster(self) -> bool:
        return self._cluster is not None

    @property
    def region_shape(self) -> tuple[int, ...]:
        return tuple(span.stop for span in self._regions[0])

    @property
    def merged_shape(self) -> tuple[int, ...]:
        return passes.merge_shape(self.shape, self.merged_modes)

    def merge_modes(self, merged_modes: Sequence[Sequence[int]]) -> Self:
        """The same stream and `state`, with each group of adjacent modes seen as one mode."""
        stream = copy.copy(self)
        stream.merged_modes = merged_modes
        return stream

    def compute_sketches(self, matrices: Mapping[int, HostArray]) -> Projections:
        """Projections of the data, with its mean at the missing entries. This fills in `state`."""
        sums = self._run_first_pass(partial(passes.project_region, matrices, None), True)
        sketches, exponent = sums.get_per_mode("projection"), self.state.exponent
        sketches = {mode: ldexp(sketch, -exponent) for mode, sketch in sketches.items()}
        for mode, mask_sketch in sums.get_per_mode("projection of mask").items():
            sketches[mode] += self.state.mean * mask_sketch
        return sketches

    def sketch_mode(self, matrix: HostArray, mode: int) -> HostArray:
        """x ×_mode matrix, or MissingEntriesError. This fills in `state`."""
        sums = self._run_first_pass(partial(passes.compress_region, matrix, mode), False)
        (product,) = sums.get_per_mode("compressed").values()
        return ldexp(product, -self.state.exponent)

    def _run_first_pass(
        self, map_region: Callable[..., Iterable[Any]], allows_missing: bool
    ) -> PartialSums:
        state, state.exponent = self.state, 0
        sums = self._run_pass(map_region, int(_MASK_FRACTION * self.memory), allows_missing)
        assert sums.masks is not None
        state.missing_fraction = sums.masks.count / math.prod(self.shape)
        if state.missing_fraction == 1:
            raise ValueError("x has no observed entry: all are NaN or masked")
        state.missing_mask, state.empty_slices = sums.masks.assemble(), sums.masks.empty_slices
        if not is_safe_scale((norm := sums.norms["data"]) * norm, self.x):
            state.exponent = math.frexp(norm)[1]
        mean = sums.arrays["mean",].item() / (1 - state.missing_fraction)
        state.mean = ldexp(mean, -state.exponent)
        state.squared_norm = math.ldexp(norm, -state.exponent) ** 2
        return sums

    def compute_projections(self, matrices: Mapping[int, HostArray]) -> Projections:
        """For each mode, complete data times the matrices of all the other modes."""
        sums = self._run_pass(partial(passes.project_region, matrices, None))
        return sums.get_per_mode("projection")

    def project_residual(
        self, matrices: Mapping[int, HostArray], model: HostTucker
    ) -> tuple[Projections, float]:
        """The projections and the squared norm of x − model, which is 0 at missing entries."""
        sums = self._run_pass(partial(passes.project_region, matrices, model))
        return sums.get_per_mode("projection"), sums.norms["residual"] ** 2

    def compress_mode(self, matrix: HostArray, mode: int) -> HostArray:
        """x ×_mode matrix, with NaN for each fibre that has a missing entry."""
        (product,) = self._run_pass(partial(passes.compress_region, matrix, mode)).arrays.values()
        return product

    def compute_squared_residuals(self, models: Sequence[HostTucker]) -> list[float]:
        """‖x − model‖² over the observed entries, for each model."""
        has_missing = self.state.missing_fraction > 0
        norms = self._run_pass(partial(passes.measure_region, models, has_missing)).norms
        return [norms[index] ** 2 for index in range(len(models))]

    def _run_pass(self, map_region: Callable[..., Iterable[Any]], *options: Any) -> PartialSums:
        exponent = self.state.exponent
        task = PassTask(map_region, self.shape, self.merged_modes, self.x, exponent, *options)
        if not self._progress:
            return self._run_task(task, lambda count: None)
        from tqdm import tqdm

        label = f"pass {self.state.pass_count + 1}"
        with tqdm(desc=label, total=len(self._regions), leave=False, unit="region") as bar:
            return self._run_task(task, bar.update)

    def _run_task(self, task: PassTask, advance: Callable[[int], Any]) -> PartialSums:
        sums = (
            self._cluster.run_pass(task, advance)
            if self._cluster
            else task.process_regions(self.source.iter_regions(self._regions, advance))
        )
        self.state.pass_count += 1
        return sums
