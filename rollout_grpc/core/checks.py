"""Range checks whose errors name the field, the value and the limit."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

from rollout_grpc.core.errors import InvalidRequestError


def check_count(name: str, value: object, *, low: int = 0, bits: int = 32) -> None:
    """Accepts a whole number from `low` up to what an unsigned field of `bits` holds."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise _refusal(name, f"must be a whole number, not {value!r}.")
    if int(value) < low:
        raise _refusal(name, f"must be at least {low}, not {value}.")
    if int(value) >= 2**bits:
        raise _refusal(name, f"must be below 2**{bits}, not {value}.")


def check_real(
    name: str, value: object, *, allow_zero: bool = True, high: float = math.inf
) -> None:
    """Accepts a finite number between zero and `high`."""
    number = float(value) if isinstance(value, Real) else math.nan
    if not (math.isfinite(number) and 0 <= number <= high and (allow_zero or number > 0)):
        limits = "at least 0" if allow_zero else "above 0"
        if high < math.inf:
            limits += f" and at most {high}"
        raise _refusal(name, f"must be a finite number, {limits}, not {value!r}.")


def check_within(name: str, value: object, limit: int) -> None:
    """Accepts a number from `-limit` to `limit`."""
    if isinstance(value, bool) or not isinstance(value, Real) or not -limit <= value <= limit:  # type: ignore[operator]
        raise _refusal(name, f"must be a number from {-limit} to {limit}, not {value!r:.60}.")


def check_token_ids(name: str, token_ids: Sequence[int], vocab_size: int = 2**32) -> None:
    """Accepts ids that lie inside the vocabulary."""
    if not token_ids or (min(token_ids) >= 0 and max(token_ids) < vocab_size):
        return
    position, token = next((i, t) for i, t in enumerate(token_ids) if not 0 <= t < vocab_size)
    rule = "cannot be negative" if token < 0 else f"must be below {vocab_size}"
    raise _refusal(name, f"has {token} at position {position}, but a token id {rule}.")


def _refusal(name: str, fault: str) -> InvalidRequestError:
    return InvalidRequestError(f"{name} {fault}", name if name.isidentifier() else "")
