"""Chooses a CUDA device's operators. Each tuned part is compared with the one that it replaces."""

import logging
import warnings
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from operator import methodcaller
from typing import Any

import torch
from transformers import PreTrainedModel

from rollout_grpc.core.errors import StartupError
from rollout_grpc.model.conventions import dtype_of, use_attention
from rollout_grpc.model.devices import raise_if_gpu_lost, to_device
from rollout_grpc.model.loading import one_line
from rollout_grpc.model.lora import Lora, LoraFactors, adapted
from rollout_grpc.ops.attention import IMPLEMENTATION, Attention, AttentionOptions
from rollout_grpc.ops.batch import FlatBatch
from rollout_grpc.ops.cuda import attention, modules
from rollout_grpc.ops.cuda.graphs import DecodeGraphs
from rollout_grpc.ops.cuda.lora import AdapterBank
from rollout_grpc.ops.cuda.operators import CudaOperators
from rollout_grpc.ops.cuda.recurrence import CONVOLUTION_ROWS, TritonRecurrence
from rollout_grpc.ops.kv_cache import KVCache, LayerShape
from rollout_grpc.ops.operators import Operators
from rollout_grpc.ops.portable.attention import PortableAttention
from rollout_grpc.ops.recurrence import Recurrence, ScanInputs
from rollout_grpc.runners.interface import Context, Runner
from rollout_grpc.scheduling.plan import EMPTY_STATE, Prefix, Span

_log = logging.getLogger(__name__)

_MODULES = {
    "fused norms": modules.norms,
    "fused activations": modules.activations,
    "fused rotary": modules.rotary_embeddings,
    "float32 logits": modules.float32_head,
    "stacked projections": modules.stacked_projections,
}
# More rows than a program of any fused kernel takes of a real model, and not a round number.
_TOKENS = 67
_DECODE_STEPS = 4
# In float32 the order of a long sum matters more than one rounding does.
_FLOAT32_TOLERANCE = 1e-4


class _DiffersError(Exception):
    pass


class CudaSelection:
    """Make it before a runner has changed the model."""

    def __init__(self, model: PreTrainedModel, sequences: int, context: int) -> None:
        self._model, self._sequences, self._context = model, sequences, context
        self._dtype, self._operators = dtype_of(model), CudaOperators(model)
        self._capability = torch.cuda.get_device_capability(model.device)
        self._in_use: list[str] = []
        # The ranks of a sharded model must make the same passes, so none may leave one early.
        self._sharded = any(hasattr(tensor, "placements") for tensor in model.parameters())

    def recurrence(self) -> Recurrence | None:
        """For a hybrid model whose layers have been intercepted: the kernels, if they pass."""
        self._add(TritonRecurrence.summary, self._compare_recurrence)
        return TritonRecurrence() if TritonRecurrence.summary in self._in_use else None

    def operators(
        self, paged_runner: Callable[[Operators], Runner] | None, recurrence: Recurrence | None
    ) -> Operators:
        """With all the parts that pass. Without a paged runner, only modules are replaced."""
        self._operators.recurrence = recurrence or self._operators.recurrence
        if not self._sharded:
            for part, forwards in _MODULES.items():
                self._add(part, partial(self._replace, forwards))
        if paged_runner:
            self._add("Triton attention", self._use_triton_attention)
            if not self._sharded:
                self._add("CUDA graphs", partial(self._use_graphs, paged_runner, recurrence))
            if self._operators.graphs:
                self._add("adapters in graphs", partial(self._use_bank, self._operators.graphs))
        self._operators.summary = ", ".join(self._in_use) or "portable torch operators"
        return self._operators

    def _add(self, part: str, install: Callable[[], bool]) -> None:
        """`install` returns whether the model has a use for the part, or raises and adds none."""
        try:
            if install():
                self._in_use.append(part)
        except Exception as error:  # Triton's compiler, its launcher and torch share no base class.
            reason = one_line(error)
            if not isinstance(error, _DiffersError):
                reason = f"{type(error).__name__}: {reason}"
            try:
                raise_if_gpu_lost()
            except RuntimeError:
                raise StartupError(
                    f"The check of {part} has left the GPU unusable ({reason}). Try --portable."
                ) from error
            _log.warning("Leaving out %s: %s", part, reason)

    def _replace(self, find: Callable[[PreTrainedModel], modules.Forwards]) -> bool:
        """First runs the model with both forward passes of each module, on the same inputs."""
        if not (forwards := find(self._model)):
            return False
        names = {module: name for name, module in self._model.named_modules()}
        trial = Operators(self._model, self._operators.attention, "")
        try:
            for module, tuned in forwards.items():
                trial.replace_forward(
                    module, partial(self._both, names[module], module.forward, tuned)
                )
            for length in (1, min(_TOKENS, self._context)):
                tokens = torch.tensor([self._random_tokens(length)], device=self._model.device)
                self._model(input_ids=tokens, use_cache=False)
        finally:
            trial.uninstall()
        for module, tuned in forwards.items():
            self._operators.replace_forward(module, tuned)
        return True

    def _both(
        self, name: str, own: Callable[..., Any], tuned: Callable[..., Any], *args: Any, **kw: Any
    ) -> Any:
        got, expected = tuned(*args, **kw), own(*args, **kw)
        firsts = (got[0], expected[0]) if isinstance(expected, tuple) else (got, expected)
        self._require_close(*firsts, f"the output of {name}")
        return got

    def _use_triton_attention(self) -> bool:
        layers, tuned = _Layers(), attention.TritonAttention(self._capability)
        use_attention(self._model, IMPLEMENTATION)
        zero = torch.zeros((1, 1), dtype=torch.int64, device=self._model.device)
        self._model(input_ids=zero, position_ids=zero, use_cache=False, step_attention=layers)
        for (heads, shape, *_), options in layers.kinds.items():
            self._compare_attention(tuned, heads, shape, options)
        self._operators.attention = tuned
        return True

    def _compare_attention(
        self, tuned: attention.TritonAttention, heads: int, shape: LayerShape, own: AttentionOptions
    ) -> None:
        """On random states, with NaN in the slots that are not in use, against float32."""
        device, generator = self._model.device, torch.Generator().manual_seed(0)

        def random(*size: int) -> torch.Tensor:
            return torch.randn(size, generator=generator).to(device, self._dtype)

        # Scores of about 1, so that every key counts. A window, a cap and sinks must bite too.
        options = AttentionOptions(
            shape.key_size**-0.5,
            own.window and min(own.window, attention.SPLIT // 2 + 3),
            own.softcap and min(own.softcap, 2.0),
            None if own.sinks is None else random(heads) + 4,
        )
        tiles = tuned.tiling(self._dtype, max(shape[1:]), heads // shape.kv_heads, decoding=False)
        spans, cached, slots = _ragged_step(tiles.queries * shape.kv_heads // heads + 3)
        batch = FlatBatch(spans, device)
        query = random(batch.rows, heads, shape.key_size)
        key, value = (random(batch.rows, shape.kv_heads, size) for size in shape[1:])
        earlier = [random(len(cached), shape.kv_heads, size) for size in shape[1:]]
        # A kernel is built for its window and its cap, so the model's own must be tried as well.
        for tried in [options, *([own] if own.window or own.softcap else [])]:
            results = []
            for backend, dtype in ((tuned, self._dtype), (PortableAttention(), torch.float32)):
                cache = KVCache([shape], slots, dtype, device)
                for whole, rows in zip(cache.layers[0], earlier, strict=True):
                    whole.fill_(torch.nan).index_copy_(0, batch.tensor(cached), rows.to(dtype))
                cache.assign(batch)
                backend.prepare(batch, cache)
                results.append(backend(query, key, value, tried))
                backend.finish()
            self._require_close(results[0], results[1], f"its output for {heads} heads")

    def _compare_recurrence(self) -> bool:
        """Each kind of call that the model makes, on random inputs, over a few ragged steps."""
        layers, device = _RecurrentLayers(), self._model.device
        zero = torch.zeros((1, 1), dtype=torch.int64, device=device)
        self._model(input_ids=zero, use_cache=False, step_recurrence=layers)
        tuned, portable = TritonRecurrence(), Recurrence()
        for recurrence in (tuned, portable):
            recurrence.allocate(4)
        # By span: its tokens, and the states that it goes from and to.
        first = [(CONVOLUTION_ROWS + 1, EMPTY_STATE, 3), (1, EMPTY_STATE, 1)]
        for step in (first, [(1, 1, 1), (2, 3, 2), (1, 3, 4)], [(1, 1, 1), (1, 2, 2)]):
            spans = [
                replace(Span.of([0] * count, range(count)), states=(source, target))
                for count, source, target in step
            ]
            batch, generator = FlatBatch(spans, device), torch.Generator().manual_seed(len(step))
            for recurrence in (tuned, portable):
                recurrence.prepare(batch)
            for name, call in layers.random_calls(batch.rows, generator):
                self._require_close(call(tuned), call(portable), f"the output of {name}")
        return True

    def _use_graphs(
        self, paged_runner: Callable[[Operators], Runner], recurrence: Recurrence | None
    ) -> bool:
        operators = self._operators
        if not isinstance(operators.attention, attention.TritonAttention):
            raise _DiffersError("they need Triton attention")
        if recurrence is not None and not isinstance(recurrence, TritonRecurrence):
            raise _DiffersError("they need Triton recurrence")
        if any(hasattr(m, "_apply_gate") for m in self._model.modules()) and not (
            self._dtype == torch.bfloat16 and self._capability[0] in (9, 10)
        ):
            raise _DiffersError(
                "torch's grouped product for experts waits for the GPU, except in bfloat16 on "
                "compute capability 9 or 10"
            )
        sizes = self._sequences, self._context
        graphs = DecodeGraphs(self._model, operators.attention, recurrence, *sizes)
        try:
            self._compare_replays(paged_runner(operators), graphs)
        except Exception:
            operators.graphs = None
            raise
        return True

    def _use_bank(self, graphs: DecodeGraphs) -> bool:
        """On one layer, for two adapters of unequal rank and for rows that have none."""
        name, width = "layer", self._model.config.get_text_config(decoder=True).hidden_size
        device, generator = self._model.device, torch.Generator().manual_seed(0)

        def random(*size: int) -> torch.Tensor:
            return (
                torch.randn(size, generator=generator).div(size[-1] ** 0.5).to(device, self._dtype)
            )

        loras = [
            Lora({name: LoraFactors(random(rank, width), random(width, rank), 2.0)})
            for rank in (3, 16)
        ]
        # With weights of zero, the layer's own output cannot hide what the adapters add.
        x, layer = random(6, width), torch.nn.Linear(width, width, False, device, self._dtype)
        torch.nn.init.zeros_(layer.weight)
        bank, numbers = AdapterBank({name: layer}, device), to_device([0, 1, 2] * 2, device)
        bank.grow_for(loras)
        bank.load(loras)
        with bank.applied(numbers):
            got = layer(x)
        with adapted({name: layer}, {lora: slice(n, None, 3) for n, lora in enumerate(loras, 1)}):
            self._require_close(got, layer(x), "what adapters add to a layer")
        graphs.takes_adapters = True
        return True

    def _compare_replays(self, runner: Runner, graphs: DecodeGraphs) -> None:
        """The first two steps capture graphs. The others reuse them, and begin a new split."""
        count = min(4, graphs.largest)
        length = max(1, min(attention.SPLIT - 2, self._context - _DECODE_STEPS))
        runner.allocate(length + count * _DECODE_STEPS, states=1 + 2 * count)
        prompt = Span.of(self._random_tokens(length), range(length))
        prompt.logits = 1
        runner.forward([prompt], [Context(())])
        slots = [list(range(length)) for _ in range(count)]
        tokens, contexts = self._random_tokens(count * _DECODE_STEPS), [Context(())] * count
        for step in range(_DECODE_STEPS):
            spans = []
            for row in range(count):
                slots[row].append(length + step * count + row)
                spans.append(Span.of([tokens.pop()], slots[row], row=row, start=length + step))
                spans[-1].states = 2 + row if step else prompt.states[1], 2 + row
            spans = spans[::-1] if step % 2 else spans
            # The step runs twice, so the first time must leave its recurrent states as they are.
            aside = [replace(s, states=(s.states[0], s.states[1] + count)) for s in spans]
            self._operators.graphs = None
            with _no_waits():
                expected = runner.forward(aside, contexts)
            self._operators.graphs = graphs
            got = runner.forward(spans, contexts)
            if graphs.failure:
                raise _DiffersError(graphs.failure)
            if step >= 2:
                self._require_close(got, expected, "a replayed step's logits")

    def _random_tokens(self, count: int) -> list[int]:
        vocabulary = self._model.config.get_text_config(decoder=True).vocab_size
        generator = torch.Generator().manual_seed(count)
        tokens: list[int] = torch.randint(vocabulary, (count,), generator=generator).tolist()
        return tokens

    def _require_close(self, got: torch.Tensor, expected: torch.Tensor, what: str) -> None:
        """Each vector by itself, so that many right ones cannot hide one that is wrong."""
        if got.shape != expected.shape:
            raise _DiffersError(f"{what} has the shape {[*got.shape]}, not {[*expected.shape]}")
        if not got.numel():
            return
        precision = torch.finfo(self._dtype)
        allowed = max(2 * precision.eps, _FLOAT32_TOLERANCE)
        got, expected = got.float(), expected.float()
        errors = torch.where(got == expected, 0, got - expected).norm(dim=-1)
        sizes = expected.nan_to_num(neginf=0).norm(dim=-1).clamp(min=precision.smallest_normal)
        if not (worst := float((errors / sizes).max())) <= allowed:
            raise _DiffersError(
                f"{what} is off by {worst:.2g} of its size, and rounding explains {allowed:.2g}"
            )


class _Layers(Attention):
    """Learns which kinds of attention the model has."""

    def __init__(self) -> None:
        self.kinds: dict[tuple[int, LayerShape, int | None, float | None, bool], AttentionOptions]
        self.kinds = {}

    def __call__(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: AttentionOptions
    ) -> torch.Tensor:
        heads, shape = query.shape[1], LayerShape(key.shape[1], key.shape[2], value.shape[2])
        self.kinds[heads, shape, options.window, options.softcap, options.sinks is None] = options
        return value.new_zeros((*query.shape[:2], shape.value_size))


class _RecurrentLayers(Recurrence):
    """Learns which kinds of convolution and of scan the model has."""

    def __init__(self) -> None:
        super().__init__()
        self._convolutions: dict[object, tuple[torch.Tensor, torch.Tensor | None]] = {}
        self._scans: dict[object, ScanInputs] = {}

    def convolve(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        self._convolutions[weight.shape, weight.dtype, bias is None] = weight, bias
        return x

    def scan(self, inputs: ScanInputs) -> torch.Tensor:
        self._scans[inputs.key.shape, inputs.value.shape, inputs.beta is None] = inputs
        return inputs.value.clone()

    def random_calls(
        self, rows: int, generator: torch.Generator
    ) -> Iterator[tuple[str, Callable[[Recurrence], torch.Tensor]]]:
        """One of each kind. A scan's inputs are positive, so that its sums do not cancel."""

        def like(x: torch.Tensor, *shape: int) -> torch.Tensor:
            return torch.rand(shape or (rows, *x.shape[1:]), generator=generator).to(x)

        for weight, bias in self._convolutions.values():
            x, factors = like(weight, rows, len(weight)) - 0.5, like(weight, *weight.shape)
            offsets = None if bias is None else like(bias, len(bias))
            yield "a convolution", methodcaller("convolve", x, factors, offsets)
        for query, key, value, decay, beta in self._scans.values():
            key = like(key) * key.shape[-1] ** -0.5
            rate = None if beta is None else like(beta)
            inputs = ScanInputs(like(query), key, like(value), like(decay), rate)
            yield "a scan", methodcaller("scan", inputs)


def _ragged_step(chunk: int) -> tuple[list[Span], list[int], int]:
    """A step's spans, the slots that are filled before it, and how many slots the cache has.

    More sequences decode after one prompt than can share a tile, and two prompts are prefilled.
    """
    split = attention.SPLIT
    # Each sequence's tokens: of the shared prompt, its own earlier ones, and its new ones.
    lengths = [(split + 3, own, 1) for own in range(attention.SHARERS)]
    lengths += [(split + 3, split - 3, 1), (split - 1, 0, 1), (0, 0, 1)]
    lengths += [(split - 2, 0, chunk), (0, 0, 3)]
    # Slot 0 is where a masked index points, so it stays NaN.
    count = split + 3 + sum(own + new for _, own, new in lengths)
    free = (1 + torch.randperm(count, generator=torch.Generator().manual_seed(0))).tolist()
    prompt = [free.pop() for _ in range(split + 3)]
    spans, cached = [], [*prompt]
    for row, (shared, own, new) in enumerate(lengths):
        slots = [free.pop() for _ in range(own + new)]
        cached += slots[:own]
        spans.append(Span.of([0] * new, prompt[:shared] + slots, row=row, start=shared + own))
        spans[-1].prefix = Prefix(array("i", prompt[:shared][-1:]).tobytes(), shared)
    return spans, cached, count + 1


@contextmanager
def _no_waits() -> Iterator[None]:
    """An operator that waits for the GPU raises. In a capture it would spoil the stream."""
    with warnings.catch_warnings(action="ignore"):  # Torch warns that the mode may miss some.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
