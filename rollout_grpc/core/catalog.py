"""Which served tensor a sender's name stands for, and whether what is sent fits it."""

import difflib
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache

from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.weights import DType, ServedTensor, ServedWeights, TensorSpec

_INNER_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "base_layer"}
_OUTER_WRAPPERS = re.compile(r"^(module\.|base_model\.model\.)+")
_NAMES_SHOWN = 3
_NAME_LENGTH_SHOWN = 160


def unwrap(name: str) -> str:
    """Removes what DDP, FSDP, torch.compile, checkpointing and PEFT add to a name."""
    parts = (part for part in name.split(".") if part not in _INNER_WRAPPERS)
    return _OUTER_WRAPPERS.sub("", ".".join(parts))


def quoted(name: str) -> str:
    return repr(name if len(name) <= _NAME_LENGTH_SHOWN else name[:_NAME_LENGTH_SHOWN] + "...")


def first_few(names: Sequence[str]) -> str:
    shown = ", ".join(map(quoted, names[:_NAMES_SHOWN]))
    return shown + (f" and {len(names) - _NAMES_SHOWN:,} more" if names[_NAMES_SHOWN:] else "")


class Catalog:
    """The served tensors, by every name that they may be sent under.

    `checkpoint_tensors` can be many, and is called only once a tensor might be one of them.
    """

    def __init__(
        self,
        weights: ServedWeights,
        checkpoint_tensors: Callable[[], Sequence[ServedTensor]] = tuple,
        *,
        checkpoint_first: bool = False,
    ) -> None:
        self.tensors = weights.tensors
        self._by_name = _by_name(weights.tensors)
        self._tables: list[Callable[[], Mapping[str, Sequence[ServedTensor]]]] = [
            lambda: self._by_name,
            cache(lambda: _by_name(checkpoint_tensors())),
        ]
        if checkpoint_first:
            self._tables.reverse()
        self._obsolete = [re.compile(pattern) for pattern in weights.obsolete_patterns]

    def find(self, name: str, shape: tuple[int, ...] | None = None) -> ServedTensor | None:
        """Where several go by this name, the first of this shape."""
        misfit = None
        for table in self._tables:
            for tensor in table().get(name) or table().get(unwrap(name), ()):
                if shape in (None, tensor.shape):
                    return tensor
                misfit = misfit or tensor
        return misfit

    def is_obsolete(self, name: str) -> bool:
        return self.find(name) is None and any(rule.search(name) for rule in self._obsolete)

    def missing(self, given: Collection[str], *, or_language_model: bool = True) -> list[str]:
        """What `given` lacks to be the whole model or, if that will do, its language model."""
        others = any(t.outside_language_model and t.name in given for t in self.tensors)
        everything = others or not or_language_model
        return [
            t.name
            for t in self.tensors
            if t.name not in given and (everything or not t.outside_language_model)
        ]

    def check_known(self, names: Iterable[str]) -> None:
        unknown = [name for name in names if not (self.find(name) or self.is_obsolete(name))]
        if not unknown:
            return
        examples = "; ".join(
            f"{quoted(name)} (nearest: {quoted(self._nearest(name))})"
            for name in unknown[:_NAMES_SHOWN]
        )
        advice = "Check that the trainer and the server hold the same architecture."
        if any("lora_" in name for name in unknown):
            advice = "To send LoRA weights, pass the PEFT model itself, not its tensors."
        raise InvalidRequestError(
            f"The served model has no tensor for {len(unknown):,} of the names given: "
            f"{examples}. {advice}"
        )

    def _nearest(self, name: str) -> str:
        wanted = unwrap(name)[:_NAME_LENGTH_SHOWN]
        return difflib.get_close_matches(wanted, self._by_name, n=1, cutoff=0)[0]


def _by_name(tensors: Iterable[ServedTensor]) -> dict[str, list[ServedTensor]]:
    table: dict[str, list[ServedTensor]] = {}
    for tensor in tensors:
        for name in tensor.names:
            table.setdefault(name, []).append(tensor)
    return table


def check_fit(spec: TensorSpec, served: ServedTensor) -> None:
    if spec.shape != served.shape:
        raise InvalidRequestError(
            f"{quoted(spec.name)} has shape {list(spec.shape)}, but the served tensor has "
            f"{list(served.shape)}. Send whole tensors, of the architecture that is served."
        )
    if (spec.dtype is DType.INT64) != (served.dtype is DType.INT64):
        raise InvalidRequestError(
            f"{quoted(spec.name)} is {spec.dtype}, but the served tensor is {served.dtype}. "
            "Integers and floating-point numbers are not cast to each other."
        )
