"""Figures of a fit: its history, and the ranks and formats that were tried."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tenfold._decomposition.api import compress
from tenfold._decomposition.rank_selection import RankSelection
from tenfold._solver.result import Fit
from tenfold.plot._axes import (
    MAX_TICK_LABEL_COUNT,
    add_legend,
    create_panels,
    draw_curve,
    select_scale,
    set_integer_ticks,
)
from tenfold.plot._models import draw_images, draw_spectrum, get_mode_names, is_image_shape

# `summary` computes the data's spectrum only up to this many multiply-adds.
_MAX_SUMMARY_SPECTRUM_COST = 2e10


def _draw_history(axes: Any, fit: Fit[Any]) -> None:
    preferred_name = "loss" if fit.error is None else "error"
    name = preferred_name if preferred_name in fit.history else "validation"
    lines = [draw_curve(axes, fit.history[name], name)]
    if "validation" in fit.history and name == "error":
        lines.append(draw_curve(axes, fit.history["validation"], "validation"))
    select_scale(axes, "y")
    axes.set(xlabel="iteration", ylabel=name)
    if "validation" in fit.history and name == "loss":
        twin, mrr = axes.twinx(), np.array(fit.history["validation"])
        epochs = np.flatnonzero(~np.isnan(mrr))
        lines.append(draw_curve(twin, mrr[epochs], "validation MRR", epochs + 1, color="C1"))
        twin.set_ylabel("validation MRR")
    if "sensitivity" in fit.history:
        twin = axes.twinx()
        lines.append(draw_curve(twin, fit.history["sensitivity"], "sensitivity", color="C3"))
        select_scale(twin, "y")
        twin.set_ylabel("sensitivity")
    set_integer_ticks(axes)
    # The last twin is drawn on top, so a legend there is not crossed out.
    add_legend(lines[-1].axes, lines)


def history(fit: Fit[Any]) -> Any:
    """Plot the error or loss per iteration, with validation and sensitivity if the fit has them."""
    figure, (axes,) = create_panels(1)
    _draw_history(axes, fit)
    return figure


def rank_selection(selection: RankSelection) -> Any:
    """Plot the errors and the diagnostics of each rank, with the selected one marked.

    Parameters
    ----------
    selection : RankSelection
        The result of `select_rank`. Core consistencies below −0.1 are drawn at −0.1.

    Returns
    -------
    matplotlib.figure.Figure
    """
    figure, panels = create_panels(2)
    ranks, _, errors, validation_errors, consistencies, agreements = zip(
        *selection.table, strict=True
    )
    draw_curve(panels[0], errors, "fitted entries")
    draw_curve(panels[0], validation_errors, "held-out entries")
    select_scale(panels[0], "y")
    panels[0].set_ylabel("relative error")
    draw_curve(panels[1], agreements, "agreement between fits", color="C2")
    if any(value is not None for value in consistencies):
        values = np.maximum(np.array(consistencies, float), -0.1)
        draw_curve(panels[1], values, "core consistency", color="C3")
    panels[1].set_ylim(-0.15, 1.05)
    for axes in panels:
        marker = axes.axvline(ranks.index(selection.rank) + 1, color="0.6", linestyle="--")
        marker.set_label("selected rank")
        ticks = range(0, len(ranks), math.ceil(len(ranks) / MAX_TICK_LABEL_COUNT))
        rotation = 90 if isinstance(selection.rank, tuple) else 0
        axes.set_xticks([k + 1 for k in ticks], [str(ranks[k]) for k in ticks], rotation=rotation)
        axes.set_xlabel("rank")
        add_legend(axes, axes.get_lines())
    return figure


def _draw_tradeoff(axes: Any, fits: Sequence[Fit[Any]]) -> None:
    points: dict[str, list[tuple[float, int]]] = {}
    for candidate in (candidate for fit in fits for candidate in fit.candidates):
        if candidate.error is not None and candidate.n_params is not None:
            point = (max(candidate.error, 1e-16), candidate.n_params)
            points.setdefault(candidate.name, []).append(point)
    for name, pairs in points.items():
        axes.plot(*zip(*sorted(pairs), strict=True), marker="o", label=name)
    select_scale(axes, "x")
    select_scale(axes, "y")
    if axes.get_xscale() == "linear":
        axes.locator_params(axis="x", nbins=4)
    if axes.get_yscale() == "linear":
        axes.set_ylim(0, 1.1 * axes.get_ylim()[1])
    axes.set(xlabel="relative error", ylabel="parameters")
    add_legend(axes, axes.get_lines())


def tradeoff(x: Any, rtols: Sequence[float] = (0.2, 0.1, 0.05, 0.02)) -> Any:
    """Plot size against error for each format, from one `compress` of x per tolerance."""
    figure, (axes,) = create_panels(1)
    _draw_tradeoff(axes, [compress(x, rtol=rtol) for rtol in rtols])
    return figure


def summary(fit: Fit[Any], x: Any = None, names: Sequence[str] | None = None) -> Any:
    """Plot everything that applies to a fit: spectrum, history, formats tried, and the image.

    `x` and `names` are as in `spectrum`. The data's spectrum is left out if it would take long.
    """
    names = get_mode_names(fit.model, names)
    shape = fit.model.shape
    has_images = x is not None and is_image_shape(shape)
    figure, panels = create_panels(1 + bool(fit.iterations) + bool(fit.candidates) + 2 * has_images)
    if has_images:
        draw_images([panels.pop(0), panels.pop(0)], x, fit.model)
    cost = math.prod(shape) * sum(min(size, math.prod(shape) // size) for size in shape)
    draw_spectrum(
        panels.pop(0), fit.model, names, x if cost <= _MAX_SUMMARY_SPECTRUM_COST else None
    )
    if fit.iterations:
        _draw_history(panels.pop(0), fit)
    if fit.candidates:
        _draw_tradeoff(panels.pop(0), [fit])
    return figure
