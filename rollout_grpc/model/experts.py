"""Records which experts each token was routed to."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedModel

Routes = NDArray[np.int32]
"""`[positions, layers, experts per token]`"""


class RoutedExperts:
    """One sequence's routes. A position that is computed again keeps its first ones."""

    def __init__(self, known: int) -> None:
        self.known = known
        """How many positions have been added, or need not be."""
        self.untaken_numbers = 0
        self._untaken: list[Routes] = []

    def add(self, start: int, routes: Routes) -> None:
        if len(new := routes[self.known - start :]):
            self._untaken.append(new)
            self.known += len(new)
            self.untaken_numbers += new.size

    def take(self) -> tuple[tuple[tuple[int, ...], ...], ...]:
        parts, self._untaken, self.untaken_numbers = self._untaken, [], 0
        return tuple(tuple(map(tuple, layers)) for part in parts for layers in part.tolist())


class ExpertRecorder:
    """Reads the indices that the experts are called with, so they are the ones that were used."""

    def __init__(self, model: PreTrainedModel) -> None:
        modules = model.get_decoder().modules()
        self._experts = [m for m in modules if type(m).__name__.endswith(("Experts", "NaiveMoe"))]
        self._chosen: list[torch.Tensor] = []
        self.shape = (0, 0)
        """Layers, and experts per token."""
        self.refusal = "The served model has no mixture-of-experts layers."
        """Empty if routes can be recorded."""
        if self._experts:
            self._try(model)

    @contextmanager
    def recording(self, wanted: bool) -> Iterator[None]:
        self._chosen = []
        with ExitStack() as hooks:
            for module in self._experts if wanted else ():
                hooks.enter_context(module.register_forward_pre_hook(self._note, with_kwargs=True))
            yield

    def routes(self) -> Routes:
        """Of the latest recording, over all its rows."""
        return torch.stack(self._chosen, dim=1).cpu().numpy()

    def _note(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.Tensor) and value.ndim > 1 and not value.is_floating_point():
                self._chosen.append(value.flatten(0, -2).to(torch.int32, copy=True))
                return

    def _try(self, model: PreTrainedModel) -> None:
        with self.recording(True):
            model(input_ids=torch.arange(3, device=model.device)[None], use_cache=False)
        shapes = {chosen.shape for chosen in self._chosen}
        if len(shapes) == 1 and len(self._chosen[0]) == 3:
            self.shape, self.refusal = (len(self._chosen), self._chosen[0].shape[1]), ""
        else:
            self.refusal = "The served model does not hand its experts one list for each token."
