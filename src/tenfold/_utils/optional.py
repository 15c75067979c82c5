"""Late imports of optional libraries."""

import sys
from importlib import import_module
from typing import Any

# The packages whose names differ from those of their modules.
_PACKAGE_NAMES = {"PIL": "pillow", "cupy": "cupy-cuda12x", "dask": '"dask[array,distributed]"'}


def import_optional(module: str, extra: str) -> Any:
    """Import `module`, or say which extra provides it."""
    try:
        return import_module(module)
    except ImportError as error:
        name = module.partition(".")[0]
        advice = (
            f"run: pip install {_PACKAGE_NAMES.get(name, name)}, or for all that the extra "
            f'has, in a clone of tenfold: pip install ".[{extra}]"'
        )
        if name == "h5py" and sys.version_info >= (3, 15):
            advice = (
                "it has no wheel for Python 3.15, so run tenfold on Python 3.14, or install the "
                "HDF5 headers and run: pip install h5py"
            )
        raise ImportError(f"this needs {name} ({error}); {advice}") from error
