"""Replaying a kernel's launches, where Python would take longer to issue them than a GPU to run."""

from collections.abc import Callable, Hashable
from typing import Any

from tenfold._backend.adapter import Array, Kernel, get_adapter, map_arrays

# Only the kernels that were called last are remembered, since each recording holds its arguments.
_MAX_KERNEL_COUNT = 8
# The temporaries of a recording stay reserved. A kernel with more entries in them than this also
# keeps a GPU busy without one.
_MAX_WORKSPACE_ENTRIES = 1 << 23


class KernelCache:
    """Runs the kernels of one tensor, and records each at its second call with equal shapes.

    A kernel maps arrays, or tuples of them, to arrays. It neither moves values between host and
    device nor assigns to an argument. Other arrays that it reads must outlive the cache.
    """

    def __init__(self, template: Array) -> None:
        self._adapter = get_adapter(template)
        self._can_record = self._adapter.can_record_kernel(template)
        # None marks a kernel that has been called once.
        self._recordings: dict[Hashable, Kernel | None] = {}

    def wrap_kernel[Result](
        self, name: Hashable, kernel: Callable[..., Result], workspace_entries: int
    ) -> Callable[..., Result]:
        """An equivalent of `kernel`. Kernels of one `name` must compute the same function."""
        if not self._can_record or workspace_entries > _MAX_WORKSPACE_ENTRIES:
            return kernel
        return lambda *arguments: self._run_kernel(name, kernel, arguments)

    def _run_kernel(self, name: Hashable, kernel: Kernel, arguments: tuple[Any, ...]) -> Any:
        key = name, map_arrays(lambda array: (array.shape, array.dtype), arguments)
        was_called, recording = key in self._recordings, self._recordings.pop(key, None)
        if recording is None and was_called:
            recording = self._adapter.record_kernel(kernel, arguments)
        self._recordings[key] = recording
        if len(self._recordings) > _MAX_KERNEL_COUNT:
            del self._recordings[next(iter(self._recordings))]
        return (recording or kernel)(*arguments)
