"""Figures of a model: its spectrum, its loadings and its image."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tenfold._backend import HostArray, to_double, to_host
from tenfold._cf_conventions import read_physical_values
from tenfold._data.prepare import prepare_dense_input
from tenfold._linalg.groups import list_unfoldings
from tenfold._linalg.subspace import TruncationRule, find_leading_subspace
from tenfold._models.base import Model
from tenfold._solver.result import Fit
from tenfold._utils.optional import import_optional
from tenfold._utils.validation import validate_integer
from tenfold.plot._axes import (
    MAX_TICK_LABEL_COUNT,
    add_legend,
    create_panels,
    draw_curve,
    select_scale,
    set_integer_ticks,
)

# The data's spectrum is drawn up to slope · rank + offset.
_SPECTRUM_SLOPE, _SPECTRUM_OFFSET = 2, 8


def get_mode_names(model: Model, names: Sequence[str] | None) -> list[str]:
    if not isinstance(model, Model):
        hint = "; pass fit.model" if isinstance(model, Fit) else ""
        raise TypeError(f"model must be a Tucker, TensorRing or CP model, not {model!r}{hint}")
    if names is not None and (isinstance(names, str) or len(names) != model.ndim):
        raise ValueError(f"names must be {model.ndim} strings, one per mode, not {names!r}")
    defaults = model.dims or [f"mode {mode}" for mode in range(model.ndim)]
    return [str(name) for name in (defaults if names is None else names)]


def _compute_data_spectra(x: Any, model: Any) -> list[HostArray]:
    """Return each mode's singular values, with the model's estimates at missing entries."""
    data = prepare_dense_input(read_physical_values(model.labels.align_array(x)))
    if data.shape != model.shape:
        raise ValueError(f"x must have the model's shape {model.shape}, not {data.shape}")
    values = to_host(data.x)
    if data.observed is not None:
        estimates = to_host(model.scale_by_power_of_two(-data.exponent).to_dense())
        values = np.where(data.observed, values, estimates)
    values = to_double(values)
    rules = (TruncationRule(size) for size in model.shape)
    subspaces = (
        find_leading_subspace(list_unfoldings(values, (k,)), r) for k, r in enumerate(rules)
    )
    return [np.ldexp(np.sqrt(squared_values), data.exponent) for _, squared_values in subspaces]


def draw_spectrum(axes: Any, model: Any, names: Sequence[str] | None, x: Any) -> None:
    labels = get_mode_names(model, names)
    spectra = [to_host(model.spectrum(mode)) for mode in range(model.ndim)]
    lines = [draw_curve(axes, values, label) for values, label in zip(spectra, labels, strict=True)]
    if x is not None:
        count = _SPECTRUM_SLOPE * max(map(len, spectra)) + _SPECTRUM_OFFSET
        for line, values in zip(lines, _compute_data_spectra(x, model), strict=True):
            draw_curve(
                axes, values[:count], "data", color=line.get_color(), linestyle=":", marker=""
            )
        lines, labels = [*lines, axes.get_lines()[len(lines)]], [*labels, "data (dotted)"]
    select_scale(axes, "y")
    set_integer_ticks(axes)
    axes.set(xlabel="index", ylabel="singular value")
    add_legend(axes, lines, labels)


def spectrum(model: Model, names: Sequence[str] | None = None, *, x: Any = None) -> Any:
    """Plot the singular values of each mode's unfolding.

    Parameters
    ----------
    model : Tucker, TensorRing or CP
        Its singular values are drawn as solid lines.
    names : sequence of str, optional
        One name per mode; by default the model's `dims`.
    x : array_like, optional
        The data, whose singular values are drawn as dotted lines that go on beyond the model's
        rank. The model's estimates stand in for missing entries.

    Returns
    -------
    matplotlib.figure.Figure
    """
    figure, (axes,) = create_panels(1)
    draw_spectrum(axes, model, names, x)
    return figure


def loadings(model: Any, names: Sequence[str] | None = None, *, max_components: int = 10) -> Any:
    """Plot the columns of each mode's factor against that mode's coordinates.

    Parameters
    ----------
    model : CP or Tucker
        A model fitted to an xarray `DataArray` gives its names, coordinates and units to the axes.
        Complex columns are drawn by magnitude.
    names : sequence of str, optional
        One name per mode; by default the model's `dims`.
    max_components : int, default=10
        Only this many leading columns are drawn.

    Returns
    -------
    matplotlib.figure.Figure
        It has one panel for each mode that has a factor.
    """
    if not any(factor is not None for factor in getattr(model, "factors", ())):
        hint = "; pass fit.model" if isinstance(model, Fit) else ""
        raise TypeError(f"model must be a CP or Tucker model with factors, not {model!r}{hint}")
    max_components, labels = (
        validate_integer("max_components", max_components),
        get_mode_names(model, names),
    )
    modes = [mode for mode, factor in enumerate(model.factors) if factor is not None]
    figure, panels = create_panels(len(modes))
    for axes, mode in zip(panels, modes, strict=True):
        factor = to_host(model.factors[mode])[:, :max_components]
        positions, unit = _set_coordinate_axis(axes, model, mode)
        order = np.argsort(positions, kind="stable")
        for index, column in enumerate((np.abs(factor) if np.iscomplexobj(factor) else factor).T):
            draw_curve(axes, column[order], f"component {index + 1}", positions[order])
        axes.set_xlabel(labels[mode] + (f" ({unit})" if unit else ""), parse_math=False)
        axes.set_ylabel("|loading|" if np.iscomplexobj(factor) else "loading")
    lines = max((axes.get_lines() for axes in panels), key=len)
    figure.legend(
        handles=lines, loc="outside upper center", ncols=min(len(lines), 5), fontsize="small"
    )
    return figure


def _set_coordinate_axis(axes: Any, model: Model, mode: int) -> tuple[HostArray, Any]:
    """Set the ticks for a mode, and return the position of each slice and their unit."""
    indices = np.arange(model.shape[mode])
    coordinate = model.labels.coords.get(model.dims[mode]) if model.dims else None
    values = indices if coordinate is None else coordinate.values
    unit = None if coordinate is None else coordinate.attrs.get("units")
    if values.dtype.kind in "iu":
        set_integer_ticks(axes)
    elif values.dtype.kind == "M":
        dates = import_optional("matplotlib.dates", "plot")
        axes.xaxis.set_major_locator(locator := dates.AutoDateLocator())
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    elif values.dtype.kind == "m":
        return values / np.timedelta64(1, "s"), "s"
    elif values.dtype.kind != "f":
        ticks = indices[:: math.ceil(len(indices) / MAX_TICK_LABEL_COUNT)]
        texts = [
            v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values[ticks]
        ]
        axes.set_xticks(ticks, texts, rotation=90, fontsize="small", parse_math=False)
        return indices, unit
    return values, unit


def is_image_shape(shape: Sequence[int]) -> bool:
    return len(shape) == 2 or (len(shape) == 3 and shape[2] in (1, 3, 4))


def draw_images(panels: Sequence[Any], x: Any, model: Model) -> None:
    x = read_physical_values(model.labels.align_array(x))
    original = np.ma.filled(np.ma.asarray(to_host(x)) + 0.0, np.nan)
    reconstruction = to_host(model.to_dense())
    if np.iscomplexobj(reconstruction):
        original, reconstruction = np.abs(original), np.abs(reconstruction)
    # Both images use one range, so that equal values get equal colours.
    low, high = min(np.nanmin(original), 0.0), np.nanmax(original)
    titles = ("data", f"model, {model.n_params:,} parameters")
    for axes, values, title in zip(panels, (original, reconstruction), titles, strict=True):
        intensities = np.clip((np.nan_to_num(values, nan=low) - low) / (high - low or 1.0), 0, 1)
        axes.imshow(intensities, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set_title(title)
        axes.set_axis_off()


def picture(x: Any, model: Model) -> Any:
    """Plot an image beside its model. Missing entries are drawn black."""
    if tuple(np.shape(x)) != model.shape or not is_image_shape(model.shape):
        raise ValueError(
            "x and model must both have shape (height, width) or (height, width, 1, 3 or 4), "
            f"not {tuple(np.shape(x))} and {model.shape}"
        )
    figure, panels = create_panels(2)
    draw_images(panels, x, model)
    return figure
