"""What the engine measures in order to size its drafts: their acceptance, and a step's cost."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rollout_grpc.speculation.lookup import Evidence

Floats = NDArray[np.float64]

# A prior counts as so many observations, and the memory is about so many long.
_PRIOR_COUNT, _MEMORY = 4, 200

# The logarithms of the numbers of rows at which the cost curve may bend.
_KNOTS = np.log([1, *(first << shift for shift in range(12) for first in (2, 3))])
_WIDTHS = np.diff(_KNOTS)
_LEARNING_RATE, _LARGEST_ERROR = 0.05, 0.5
# The curve drifts back to its prior, so that a size which once seemed slow is tried again.
_FORGETTING = 0.001


class Acceptance:
    """How often a guess was the sampled token, given that the guesses before it were."""

    def __init__(self) -> None:
        self._rates: dict[Evidence, tuple[float, int]] = {}

    def __getitem__(self, evidence: Evidence) -> float:
        return self._rate(evidence)[0]

    def observe(self, evidence: Evidence, accepted: bool) -> None:
        rate, count = self._rate(evidence)
        count = min(count + 1, _MEMORY)
        self._rates[evidence] = rate + (accepted - rate) / count, count

    def _rate(self, evidence: Evidence) -> tuple[float, int]:
        return self._rates.get(evidence) or (1 - 3 / (evidence.matched + 4), _PRIOR_COUNT)


class StepCost:
    """The time of a decode step by its rows, up to a common factor.

    It learns from how the time changes between one step and the next, by normalised least mean
    squares on its logarithm. So growing contexts and other programs' load do not mislead it.
    """

    def __init__(self, cheap_rows: int) -> None:
        """Before any measurement, so many rows are taken to double the time of a step."""
        self._prior = np.append(np.diff(np.log1p(np.exp(_KNOTS) / cheap_rows)), 0)
        # The growth from each knot to the next, and last what it costs not to overlap.
        self._weights = self._prior.copy()
        self._last: tuple[int, bool, float] | None = None

    def __call__(self, rows: ArrayLike, *, serial: bool) -> Floats:
        """A `serial` step is launched with no other in flight."""
        at_knots = np.append(0, self._weights[:-1].cumsum())
        cost: Floats = np.exp(
            np.interp(np.log(rows), _KNOTS, at_knots) + serial * self._weights[-1]
        )
        return cost

    def observe(self, rows: int, seconds: float, *, serial: bool) -> None:
        last, self._last = self._last, (rows, serial, seconds)
        weights = self._weights
        weights += _FORGETTING * (self._prior - weights)
        if last and last[:2] != (rows, serial):
            change = _features(rows, serial) - _features(*last[:2])
            error = math.log(seconds / last[2]) - float(weights @ change)
            error = min(max(error, -_LARGEST_ERROR), _LARGEST_ERROR)
            weights += _LEARNING_RATE * error * change / max(1.0, float(change @ change))
            np.maximum(weights, 0, out=weights)

    def interrupt(self) -> None:
        """The next step is not to be compared with the last."""
        self._last = None


def _features(rows: int, serial: bool) -> Floats:
    return np.append(((math.log(rows) - _KNOTS[:-1]) / _WIDTHS).clip(0, 1), serial)
