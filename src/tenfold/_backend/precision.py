"""Suspends the settings with which libraries multiply float32 matrices in lower precision."""

import sys
import threading
from contextlib import ContextDecorator, ExitStack
from typing import Any

from tenfold._backend.adapter import import_adapter_class

_LIBRARIES = ("torch", "cupy", "jax")
# TF32 settings belong to the process, so the last open context of any thread restores them.
_LOCK, _PROCESS_SETTINGS = threading.RLock(), ExitStack()
_OPEN_CONTEXTS: list[None] = []


class _ThreadState(threading.local):
    depth = 0
    settings: ExitStack | None = None


class _FullPrecision(ContextDecorator):
    """Only the outermost context of a thread acts, which keeps calls within a solver cheap."""

    _state = _ThreadState()

    def __enter__(self) -> None:
        state = self._state
        if not state.depth and (libraries := list(filter(sys.modules.get, _LIBRARIES))):
            with ExitStack() as settings, _LOCK:
                _OPEN_CONTEXTS.append(None)
                settings.callback(_release_process_settings)
                for name in libraries:
                    import_adapter_class(name).use_full_precision(settings, _PROCESS_SETTINGS)
                state.settings = settings.pop_all()
        state.depth += 1

    def __exit__(self, *exception: Any) -> None:
        state = self._state
        state.depth -= 1
        if not state.depth and state.settings is not None:
            settings, state.settings = state.settings, None
            settings.close()


def use_full_precision() -> _FullPrecision:
    """Turn off autocast and TF32 in every imported library, as a context or a decorator."""
    return _FullPrecision()


def _release_process_settings() -> None:
    with _LOCK:
        _OPEN_CONTEXTS.pop()
        if not _OPEN_CONTEXTS:
            _PROCESS_SETTINGS.close()
