"""The figure of `compress --plot` for the codec: a slice, its decoded values and their error."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tenfold._data.source import Region
from tenfold._datafiles.blocks import read_region
from tenfold._utils.atomic import write_atomically
from tenfold._utils.optional import import_optional

_PANEL_INCHES = (4.6, 3.4)
# The figure's limits: what it shows against the chunks that must be decoded for it.
_MAX_VARIABLE_COUNT, _MAX_SIDE = 8, 1024
# A shorter mode, such as an image's channels, is drawn only if there is no other.
_MIN_SIDE = 5


def _choose_slice(shape: Sequence[int]) -> tuple[Region, list[int]]:
    """Return the central part of the last two long modes, and those modes."""
    modes = [mode for mode, size in enumerate(shape) if size >= _MIN_SIDE][-2:]
    modes = modes or [int(np.argmax(shape))]
    lengths = [min(size, _MAX_SIDE) if mode in modes else 1 for mode, size in enumerate(shape)]
    starts = [(size - length) // 2 for size, length in zip(shape, lengths, strict=True)]
    return tuple(slice(s, s + length) for s, length in zip(starts, lengths, strict=True)), modes


def save_error_plot(path: Path, arrays: Mapping[str, tuple[Any, Any, Any]]) -> None:
    """Draw a row for each name, which maps to its original values, decoded values and dims."""
    names = list(arrays)[:_MAX_VARIABLE_COUNT]
    size = (3 * _PANEL_INCHES[0], max(len(names), 1) * _PANEL_INCHES[1])
    figure = import_optional("matplotlib.figure", "plot").Figure(size, layout="constrained")
    for row, name in enumerate(names):
        panels = [figure.add_subplot(len(names), 3, 3 * row + k + 1) for k in range(3)]
        _draw_variable(panels, name, *arrays[name])
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path)


def _draw_variable(
    panels: Sequence[Any], name: str, original: Any, decoded: Any, dims: Sequence[str] | None
) -> None:
    region, modes = _choose_slice(original.shape)
    dims = dims or [f"mode {mode}" for mode in range(len(region))]
    shape = [region[mode].stop - region[mode].start for mode in modes]
    blocks = (read_region(values, region).reshape(shape) for values in (original, decoded))
    x, y = (
        np.ma.masked_invalid((np.abs(block) if np.iscomplexobj(block) else block).astype(float))
        for block in blocks
    )
    max_error = float(np.abs((y - x).filled(0)).max())
    index = ", ".join(":" if k in modes else str(span.start) for k, span in enumerate(region))
    titles = f"{name}[{index}]", "decoded", f"error, up to {max_error:.3g}"
    value_style = {"vmin": x.min(), "vmax": x.max()} if x.count() else {}
    error_style = {"vmin": -max_error or -1, "vmax": max_error or 1, "cmap": "RdBu_r"}
    limits = [(region[mode].start - 0.5, region[mode].stop - 0.5) for mode in modes]
    for axes, values, title, style in zip(
        panels, (x, y, y - x), titles, (value_style, value_style, error_style), strict=True
    ):
        if len(modes) == 1:
            axes.plot(range(region[modes[0]].start, region[modes[0]].stop), values)
        else:
            extent = (*limits[1], *limits[0][::-1])
            image = axes.imshow(
                values, aspect="auto", extent=extent, interpolation="nearest", **style
            )
            axes.figure.colorbar(image, ax=axes)
            axes.set_ylabel(dims[modes[0]], parse_math=False)
        axes.set_xlabel(dims[modes[-1]], parse_math=False)
        axes.set_title(title, parse_math=False)
