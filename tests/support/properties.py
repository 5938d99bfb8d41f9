"""Hypothesis, with the same examples in every run."""

from hypothesis import settings
from hypothesis.internal.conjecture import providers

# It would mix in constants from whichever of our modules happen to be imported.
providers._get_local_constants = providers.Constants

seeded = settings(derandomize=True, deadline=None, database=None)
