"""Distribution of a parameter budget over the layers."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice
from typing import Any

import numpy as np
from torch.nn import Module

from tenfold._backend import Generator
from tenfold._solver.monitor import Monitor
from tenfold.nn._calibration import record_calls
from tenfold.nn._candidates import Candidate, Option, count_min_params
from tenfold.nn._dense_layers import is_embedding, promote_to_single
from tenfold.nn._hooks import count_output_positions
from tenfold.nn._layer import FactorizedLayer
from tenfold.nn._replacement import count_parameters, create_tied_layers
from tenfold.nn._selection import LayerGroup
from tenfold.nn._splits import CalibrationSplit

# Bisection steps on the Lagrange multiplier; more steps leave less to the greedy phase.
_BISECTION_STEPS = 40
# Rounds of fitting, measuring and allocating before the final fit.
_ROUND_COUNT = 3
# A round ends after this many inputs or batches; more reduce the noise of its measurements.
_PROBE_INPUT_COUNT, _MAX_PROBE_BATCH_COUNT = 64, 8
# The price of 1% of the multiplications, where 1% of the parameters costs 1. A higher price moves
# parameters out of the layers that run on many pixels, which trades accuracy for speed.
_MULTIPLICATION_PRICE = 0.5
# A layer with fewer multiplications for a batch is no faster when factorised, so they are free.
_MIN_PRICED_MULTIPLICATIONS = 10_000_000
# The first round keeps at most this fraction of each layer, so that its error is measurable.
_MAX_INITIAL_FRACTION = 0.7


def compute_max_params(model: Module, groups: Sequence[LayerGroup], ratio: float) -> int:
    """The parameters that the weights of the selected layers may have together."""
    selected = [group.modules for group in groups if not group.note]
    count = count_parameters(model)
    fixed_count = count - sum(layers[0].weight.numel() for layers in selected)
    min_count = fixed_count + sum(map(count_min_params, selected))
    if min_count > count / ratio:
        limits = _describe_fixed_parameters(groups, fixed_count)
        raise ValueError(
            f"ratio={ratio!r} cannot be reached: {fixed_count:,} of the {count:,} parameters are "
            f"not factorised{limits}, and the other layers need {min_count - fixed_count:,} at "
            f"rank 1; the largest that can is {math.floor(100 * count / min_count) / 100:g}"
        )
    return int(count / ratio) - fixed_count


def _describe_fixed_parameters(groups: Sequence[LayerGroup], fixed_count: int) -> str:
    """The parameters that each reason keeps, most first, with its largest layer."""
    sizes: dict[str, Counter[str]] = {}
    seen_ids = set()
    for group in (group for group in groups if group.note):
        name, layer = next(iter(group.layers.items()))
        for parameter in layer.parameters(recurse=False):
            if parameter.ndim > 1 and id(parameter) not in seen_ids:
                seen_ids.add(id(parameter))
                sizes.setdefault(group.note, Counter())[name] += parameter.numel()
    parts = []
    for note, counts in sizes.items():
        others = f" and {len(counts) - 1} more" if len(counts) > 1 else ""
        parts.append((counts.total(), f"{counts.most_common(1)[0][0]!r}{others}: {note}"))
    parts.append((fixed_count - sum(count for count, _ in parts), "biases and other vectors"))
    texts = [f"{count:,} in {text}" for count, text in sorted(parts, reverse=True) if count]
    return f" ({'; '.join(texts)})" if texts else ""


def fit_to_budget(
    model: Module,
    candidates: list[Candidate],
    max_params: int,
    format: str,
    held_out: CalibrationSplit,
    monitor: Monitor,
    generator: Generator,
) -> list[FactorizedLayer | None]:
    """A new layer for each candidate, or None to stay dense."""
    if not candidates:
        return []
    batches = held_out.batches
    fraction = max_params / sum(candidate.weight.numel() for candidate in candidates)
    options = [c.find_nearest_option(min(fraction, _MAX_INITIAL_FRACTION)) for c in candidates]
    prices, batch_cycle = _compute_parameter_prices(model, candidates, batches), cycle(batches)
    # A metric ranks one layer's options well, but only running the model can compare layers.
    for _ in range(_ROUND_COUNT if batches else 1):
        probed = {c: o for c, o in zip(candidates, options, strict=True) if o and c.metric.roots}
        probes = {c: c.fit_probe(o, format) for c, o in probed.items() if monitor.check_limits()}
        errors = _estimate_output_errors(model, probes, held_out, batch_cycle, monitor, generator)
        for candidate, squared_error in errors.items():
            candidate.record_measurement(probed[candidate], probes[candidate], squared_error)
        options = _allocate_parameters(candidates, prices, max_params)
    pairs = zip(candidates, options, strict=True)
    return [None if option is None else c.fit_option(option, format) for c, option in pairs]


def _compute_parameter_prices(
    model: Module, candidates: Sequence[Candidate], batches: Sequence[Any]
) -> list[float]:
    """The price of one parameter of each candidate, which is multiplied once at each position.

    An embedding counts as average: its lookups are free, but that should not exempt it. A strided
    convolution's positions are free, because its first stage would cost what the others save.
    """
    products = [c for c in candidates if not any(map(is_embedding, c.layers))]
    layers = [m for c in products for m in c.layers if math.prod(getattr(m, "stride", ())) == 1]
    counts = count_output_positions(model, layers, batches[0]) if batches else Counter()
    uses = {candidate: sum(counts[layer] for layer in candidate.layers) for candidate in products}
    uses = {
        c: n if n * c.weight.numel() >= _MIN_PRICED_MULTIPLICATIONS else 0 for c, n in uses.items()
    }
    if not any(uses.values()):
        return [1.0] * len(candidates)
    mean = statistics.fmean(list(uses.values()), [c.weight.numel() for c in products])
    return [1 + _MULTIPLICATION_PRICE * uses.get(c, mean) / mean for c in candidates]


def _estimate_output_errors(
    model: Module,
    probes: Mapping[Candidate, FactorizedLayer],
    held_out: CalibrationSplit,
    batches: Iterator[Any],
    monitor: Monitor,
    generator: Generator,
) -> dict[Candidate, float]:
    """The squared error that each probe alone adds to the outputs for a batch, to first order.

    It is the mean of ⟨gradient, change of the layer's output⟩² over random projections of the
    outputs, so one backward pass serves all layers. A batch's inputs are independent samples.
    """
    owners = {layer: candidate for candidate in probes for layer in candidate.layers}
    replacements: dict[Module, FactorizedLayer] = {}
    for candidate, probe in probes.items():
        replacements |= create_tied_layers(candidate.layers, probe)
    sums: dict[Candidate, float] = defaultdict(float)
    input_count = batch_count = 0
    for batch in islice(batches, _MAX_PROBE_BATCH_COUNT if probes else 0):
        if input_count >= _PROBE_INPUT_COUNT or not monitor.check_limits():
            break
        calls = record_calls(
            model, replacements, batch, generator, lambda layer, x, y: replacements[layer](x) - y
        )
        for layer, change, gradient in calls:
            products = (promote_to_single(change) * gradient)[..., None].flatten(1).sum(1)
            sums[owners[layer]] += float(held_out.select_inputs(products).double().square().sum())
        input_count += statistics.median_low([len(change) for _, change, _ in calls] or [0])
        batch_count += 1
    return {candidate: total / batch_count for candidate, total in sums.items()}


def _allocate_parameters(
    candidates: list[Candidate], prices: Sequence[float], max_params: int
) -> list[Option | None]:
    """An option for each candidate, or None to stay dense, within `max_params` in total.

    Each layer minimises error + multiplier · price · parameters for one Lagrange multiplier. The
    remaining parameters go greedily to the layers whose error they decrease most for their price.
    """
    sizes = [np.array([*(o.params for o in c.options), c.weight.numel()]) for c in candidates]
    default_rate = statistics.median([m.rate for c in candidates for m in c.measurements] or [1.0])
    errors = [
        candidate.estimate_output_errors(default_rate) / price
        for candidate, price in zip(candidates, prices, strict=True)
    ]

    def select_indices(multiplier: float) -> list[int]:
        return [int(np.argmin(e + multiplier * s)) for e, s in zip(errors, sizes, strict=True)]

    def count_remaining(indices: list[int]) -> int:
        return max_params - sum(int(size[n]) for size, n in zip(sizes, indices, strict=True))

    high = 2 * max(error.max() for error in errors) + 1e-200
    low = 1e-30 * high
    for _ in range(_BISECTION_STEPS):
        middle = math.sqrt(low) * math.sqrt(high)
        is_feasible = count_remaining(select_indices(middle)) >= 0
        low, high = (low, middle) if is_feasible else (middle, high)
    indices = select_indices(high)
    while True:
        remaining = count_remaining(indices)
        upgrades = [
            int(np.searchsorted(size, size[n] + remaining, "right")) - 1
            for size, n in zip(sizes, indices, strict=True)
        ]
        decreases = [e[n] - e[m] for e, n, m in zip(errors, indices, upgrades, strict=True)]
        if decreases[best := int(np.argmax(decreases))] <= 0:
            return [[*c.options, None][n] for c, n in zip(candidates, indices, strict=True)]
        indices[best] = upgrades[best]
