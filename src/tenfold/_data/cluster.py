"""Passes on a Dask cluster. Workers read their own regions, and only small sums are transferred."""

import copy
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from tenfold._backend import iter_slices
from tenfold._data.passes import PartialSums, PassTask, add_partial_sums
from tenfold._data.source import Region, TensorSource
from tenfold._data.source_identity import FileMetadataError, PickledSource, compute_checksum
from tenfold._utils.optional import import_optional

# More tasks balance better and lose less with a worker; each sends one set of sums.
_TASKS_PER_THREAD = 3
# Sums are added this many at a time: more need fewer tasks, and more memory on a worker.
_FAN_IN = 4
CONNECT_TIMEOUT_SECONDS, NO_WORKER_TIMEOUT_SECONDS = 10, 60


def get_active_client() -> Any:
    if "distributed" in sys.modules:
        with suppress(ValueError):
            return sys.modules["distributed"].default_client()
    return None


@contextmanager
def connect_to_scheduler(address: str | None) -> Iterator[None]:
    if address is None:
        yield
        return
    distributed = import_optional("distributed", "dask")
    try:
        client = distributed.Client(address, timeout=CONNECT_TIMEOUT_SECONDS)
    except (OSError, ValueError) as error:
        raise ConnectionError(f"cannot reach the Dask scheduler at {address}: {error}") from error
    with client:
        yield


class ClusterRunner:
    """Distributes the regions of one source, and adds the results in a fixed order."""

    def __init__(self, client: Any, source: TensorSource, regions: Sequence[Region]) -> None:
        self._client, self._source, self._regions = client, source, regions
        self._distributed = import_optional("distributed", "dask")
        is_persisted = hasattr(source.array, "dask") and self._distributed.futures_of(source.array)
        self._pickled = None if is_persisted else PickledSource.from_source(source, regions)
        self._checksums: list[int] | None = None

    def run_pass(self, task: PassTask, advance: Callable[[int], Any]) -> PartialSums:
        if (sums := self._wait_for_sum(self._submit_tasks(task), advance)) is not None:
            return sums
        items = self._source.iter_regions(self._regions)
        self._checksums = [compute_checksum(values) for _, values in items]
        return self._wait_for_sum(self._submit_tasks(task), advance)

    def _submit_tasks(self, task: PassTask) -> dict[Any, int]:
        """Futures of partial sums, each with its number of regions."""
        client, regions, checksums = self._client, self._regions, self._checksums
        if self._pickled is None:
            # Chunks that workers hold are reached through the scheduler, by a task per region.
            decoder = copy.copy(self._source)
            decoder.array = None
            process = import_optional("dask", "dask").delayed(
                partial(_process_chunk, task, decoder)
            )
            tasks = [process(region, self._source.array[region]) for region in regions]
            return dict.fromkeys(client.compute(tasks), 1)
        task_count = _TASKS_PER_THREAD * max(sum(client.nthreads().values()), 1)
        return {
            client.submit(
                _process_regions,
                task,
                self._pickled,
                regions[span],
                checksums and checksums[span],
                pure=False,
            ): span.stop - span.start
            for span in iter_slices(len(regions), math.ceil(len(regions) / task_count))
        }

    def _wait_for_sum(self, pending: dict[Any, int], advance: Callable[[int], Any]) -> Any:
        client, distributed, level = self._client, self._distributed, list(pending)
        try:
            while len(level) > 1:
                spans = iter_slices(len(level), _FAN_IN)
                level = [client.submit(_add_results, *level[span]) for span in spans]
            pending.setdefault(level[0], 0)
            last_worker_time = time.monotonic()
            while pending:
                with suppress(TimeoutError):
                    for future in distributed.wait(list(pending), 1, "FIRST_COMPLETED").done:
                        if future.status == "error":
                            future.result()
                        advance(pending.pop(future))
                    continue
                if client.nthreads():
                    last_worker_time = time.monotonic()
                elif time.monotonic() - last_worker_time > NO_WORKER_TIMEOUT_SECONDS:
                    raise ConnectionError(
                        f"the Dask cluster has had no worker for {NO_WORKER_TIMEOUT_SECONDS} s"
                    )
            return level[0].result()
        except (distributed.KilledWorker, distributed.client.FutureCancelledError) as error:
            raise ConnectionError(f"the Dask cluster could not finish a pass: {error}") from error
        finally:
            client.cancel(list(pending))


def _process_regions(
    task: PassTask, source: PickledSource, regions: Sequence[Region], checksums: list[int] | None
) -> PartialSums | None:
    """The sums, or None if this worker needs checksums. A raised error would be logged."""
    with suppress(FileMetadataError):
        return task.process_regions(source.iter_verified_regions(regions, checksums))
    return None


def _add_results(*parts: Any) -> PartialSums | None:
    return None if any(part is None for part in parts) else add_partial_sums(*parts)


def _process_chunk(task: PassTask, source: TensorSource, region: Region, raw: Any) -> PartialSums:
    values = source.apply_observed(source.decode_region(raw, region), region)
    return task.process_regions([(region, values)])
