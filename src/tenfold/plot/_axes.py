"""Panels, curves, scales and legends that all figures share."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tenfold._utils.optional import import_optional

# The size of one panel, in inches.
_PANEL_WIDTH, _PANEL_HEIGHT = 4.6, 3.6
# A curve has markers up to this many points, and an axis this many text labels.
_MAX_MARKER_COUNT, MAX_TICK_LABEL_COUNT = 60, 24
# Below this ratio of the largest to the smallest value, a logarithmic axis has too few ticks.
_MIN_LOG_RATIO = 10.0


def create_panels(count: int, column_count: int | None = None) -> tuple[Any, list[Any]]:
    # A bare Figure keeps pyplot's global state, and its need for a display, out of the library.
    column_count = column_count or (2 if count == 4 else min(count, 3))
    row_count = math.ceil(count / column_count)
    size = (column_count * _PANEL_WIDTH, row_count * _PANEL_HEIGHT)
    figure = import_optional("matplotlib.figure", "plot").Figure(figsize=size, layout="constrained")
    return figure, [figure.add_subplot(row_count, column_count, n + 1) for n in range(count)]


def draw_curve(axes: Any, values: Any, label: str, positions: Any = None, **style: Any) -> Any:
    """Draw `values` at `positions`, or at 1, 2, …, and return the line."""
    positions = np.arange(1, len(values) + 1) if positions is None else positions
    marker = "." if len(values) <= _MAX_MARKER_COUNT else ""
    return axes.plot(positions, values, label=label, **{"marker": marker} | style)[0]


def set_integer_ticks(axes: Any) -> None:
    ticker = import_optional("matplotlib.ticker", "plot")
    axes.xaxis.set_major_locator(
        ticker.MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1)
    )


def select_scale(axes: Any, name: str) -> None:
    """Make axis "x" or "y" logarithmic, with plain labels, if its values span enough."""
    ticker, axis = import_optional("matplotlib.ticker", "plot"), getattr(axes, f"{name}axis")
    columns = [np.asarray(getattr(line, f"get_{name}data")(), float) for line in axes.get_lines()]
    values = np.concatenate([[], *columns])
    positive = values[(values > 0) & np.isfinite(values)]
    if (values < 0).any() or not len(positive) or positive.max() < _MIN_LOG_RATIO * positive.min():
        axes.ticklabel_format(axis=name, useOffset=False)
        return
    getattr(axes, f"set_{name}scale")("log", nonpositive="mask")
    if positive.max() < _MIN_LOG_RATIO**2.5 * positive.min():
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_formatter(ticker.NullFormatter())


def add_legend(axes: Any, lines: Sequence[Any], labels: Sequence[str] | None = None) -> None:
    # Labels that are passed explicitly are shown even if they begin with an underscore.
    legend = axes.legend(lines, labels or [line.get_label() for line in lines], fontsize="small")
    for text in legend.get_texts():
        text.set_parse_math(False)
