"""Records which experts each token was routed to."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

Experts = NDArray[np.int32]
"""`[positions, layers, experts per token]`"""


class RoutedExperts:
    """One sequence's experts. A position that is computed again keeps its first ones."""

    def __init__(self, known: int) -> None:
        self.known = known
        """How many positions have been added, or need not be."""
        self._untaken: list[Experts] = []

    def add(self, start: int, experts: Experts) -> None:
        if len(new := experts[self.known - start :]):
            self._untaken.append(new)
            self.known += len(new)

    def take(self, stop: int) -> Experts:
        """The positions before `stop` that have not been taken. There is at least one."""
        untaken = np.concatenate(self._untaken)
        count = len(untaken) - (self.known - stop)
        self._untaken = [untaken[count:]]
        return untaken[:count]

    def discard(self) -> None:
        """Forgets the positions that have not been taken, whose tokens were wrong."""
        self.known -= sum(map(len, self._untaken))
        self._untaken = []


class ExpertRecorder:
    """Reads the indices that the experts are called with, so they are the ones that were used."""

    def __init__(self, model: PreTrainedModel) -> None:
        modules = model.get_decoder().modules()
        self._experts = [m for m in modules if type(m).__name__.endswith(("Experts", "NaiveMoe"))]
        self._chosen: list[torch.Tensor] = []
        self.shape = (0, 0)
        """Layers, and experts per token."""
        self.refusal = "The served model has no mixture-of-experts layers."
        """Empty if experts can be recorded."""
        if self._experts:
            self._try(model)

    @contextmanager
    def recording(self) -> Iterator[None]:
        self._chosen = []
        with ExitStack() as hooks:
            for module in self._experts:
                # Before a rank renumbers the experts that it holds.
                hook = module.register_forward_pre_hook(self._note, with_kwargs=True, prepend=True)
                hooks.enter_context(hook)
            yield

    def chosen(self) -> Experts:
        """Of the latest recording, over all its rows."""
        return torch.stack(self._chosen, dim=1).cpu().numpy()

    def _note(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Tensor) and value.ndim > 1 and not value.is_floating_point():
                self._chosen.append(value.flatten(0, -2).to(torch.int32, copy=True))
                return

    def _try(self, model: PreTrainedModel) -> None:
        with self.recording():
            model(input_ids=torch.arange(3, device=model.device)[None], use_cache=False)
        shapes = {chosen.shape for chosen in self._chosen}
        if len(shapes) == 1 and len(self._chosen[0]) == 3:
            self.shape, self.refusal = (len(self._chosen), self._chosen[0].shape[1]), ""
        else:
            self.refusal = "The served model does not hand its experts one list for each token."
