"""Takes the clock out of speculation."""

import numpy as np

from rollout_grpc.engine.speculator import Speculator
from rollout_grpc.speculation.estimates import StepCost


def always_draft(monkeypatch):
    """Rows and lookups cost nothing."""
    monkeypatch.setattr(StepCost, "__call__", lambda _, rows, serial: np.ones(np.shape(rows)))
    monkeypatch.setattr(Speculator, "_earn", lambda *_: None)
