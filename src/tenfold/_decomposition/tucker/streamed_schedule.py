"""When the passes of orthogonal iteration over streamed data end."""

import math

from tenfold._data.stream import Stream
from tenfold._linalg.rounding import compute_min_rtol, compute_rounding_error_bound

# Passes end when the next would gain less than this fraction of the squared error, at a given rank
# and under `rtol`.
RANK_TOL, _RTOL_TOL = 3e-4, 3e-3
# Passes to which those tolerances apply, with the sketch and the measurement of the error.
_MAX_PASS_COUNT = 4
# Up to this many more follow while each would gain this fraction of the squared error. That happens
# on data that is nearly a matrix, where a sketch has a low rank and each pass gains less.
_MAX_EXTRA_PASS_COUNT, _EXTRA_PASS_TOL = 8, 0.01
# Convergence is fast if a pass's predicted gain is below this fraction of the previous one's.
_FAST_RATIO = 0.1


class PassSchedule:
    """The passes that follow a stream's latest one, which made the sketch.

    `max_squared_error` is infinite without `rtol`. Unless `are_ranks_final`, the model may have
    higher ranks than the truncation that predicts each gain.
    """

    def __init__(
        self,
        stream: Stream,
        max_squared_error: float,
        are_ranks_final: bool,
        is_measured_later: bool,
    ) -> None:
        self._stream, self._max_squared_error = stream, max_squared_error
        sketch_pass = stream.state.pass_count
        # Factors from a sketch may settle the truncation, and still lack directions of the model.
        self._min_last_pass = sketch_pass + (1 if are_ranks_final else 2)
        self._max_last_pass = sketch_pass + _MAX_PASS_COUNT - 1 - is_measured_later
        self._previous_decrease = 0.0

    def needs_another_pass(
        self, decrease: float, core_error: float, projection_error: float, needs_measurement: bool
    ) -> bool:
        """Whether a pass is worth the predicted `decrease` in the sum of the two squared errors.

        With `needs_measurement`, rounding hides `projection_error`, and a last pass will find it.
        """
        state, template = self._stream.state, self._stream.x
        previous_decrease, self._previous_decrease = self._previous_decrease, decrease
        if state.pass_count < self._min_last_pass:
            return True
        extra_count = state.pass_count + needs_measurement - self._max_last_pass
        if extra_count < 0:
            if math.isfinite(self._max_squared_error):
                return decrease > _RTOL_TOL * self._max_squared_error
            return decrease > RANK_TOL * (core_error + projection_error * (not needs_measurement))
        bound = compute_rounding_error_bound(state.squared_norm, template)
        min_decrease = _EXTRA_PASS_TOL * (core_error + max(projection_error - bound, 0.0))
        # Below `bound` the projection's error is unknown, and slow progress may be a fit of noise.
        if decrease < _FAST_RATIO * previous_decrease:
            bound = compute_min_rtol(template) ** 2 * state.squared_norm
        return extra_count < _MAX_EXTRA_PASS_COUNT and decrease > max(min_decrease, bound)
