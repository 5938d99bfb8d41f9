"""Chooses how to run a model, and refuses one that would not be served exactly."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
from transformers import PreTrainedModel

from rollout_grpc.core.errors import StartupError
from rollout_grpc.model.conventions import dtype_of, use_attention
from rollout_grpc.model.experts import ExpertRecorder
from rollout_grpc.multimodal.encoder import Vision
from rollout_grpc.multimodal.processing import ImageReader
from rollout_grpc.ops.cpu.build import has_kernels
from rollout_grpc.ops.cpu.operators import CpuOperators
from rollout_grpc.ops.operators import Operators
from rollout_grpc.ops.portable.operators import PortableOperators
from rollout_grpc.ops.recurrence import Recurrence
from rollout_grpc.runners.hf_cache.batches import Batching
from rollout_grpc.runners.hf_cache.runner import CacheSupport, HFCacheRunner
from rollout_grpc.runners.interface import Runner
from rollout_grpc.runners.paged.runner import PagedRunner
from rollout_grpc.runners.selection.hybrids import is_supported_hybrid
from rollout_grpc.runners.selection.image_parity import ImageParityCheck
from rollout_grpc.runners.selection.parity import NotCausalError, ParityCheck
from rollout_grpc.runners.selection.probes import flat_obstacle, reads_cache_length
from rollout_grpc.runners.selection.upcast import upcast

if TYPE_CHECKING:
    from rollout_grpc.runners.selection.cuda import CudaSelection

_log = logging.getLogger(__name__)

FLAT, NATIVE = "flat", "native"
_LONG = 512
# A 16-bit model may have rounded tables of its own, which its cache and its forward pass use in
# different ways. That error stays in float32, and is allowed for if every use of the cache has it.
_ROUNDED_CONSTANTS = 50
_FLAT_IS_FORCED = "--runner or --tensor-parallel asks for it"
_FLAT_FITS = "only attention mixes its tokens, and a flat batch reproduces its logits"
_HYBRID_FITS = "the server holds all its recurrent state, and a flat batch reproduces its logits"
_FLAT_DIFFERS = "its logits in a flat batch differ from those of its own forward pass"


@dataclass(frozen=True, kw_only=True)
class RunnerConfig:
    runner: str | None
    context: int
    max_sequences: int
    max_step_tokens: int
    portable: bool
    deterministic: bool


@dataclass(frozen=True)
class SelectedRunner:
    runner: Runner
    name: str
    """For people to read. The engine goes by the runner's capabilities."""
    reason: str
    images: ImageReader | None
    image_refusal: str
    """Why the reader that was given is not used. Empty if it is, or if none was given."""
    routing_refusal: str


def select_runner(
    model: PreTrainedModel,
    images: ImageReader | None,
    config: RunnerConfig,
    progress: Callable[[str], None],
) -> SelectedRunner:
    """The fastest runner that reproduces the model's own forward pass."""
    if config.runner not in (None, FLAT, NATIVE):
        raise StartupError(f"The runner is {config.runner!r}, but must be {FLAT} or {NATIVE}.")
    layer_types = getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ()
    if "reference_sliding_attention" in layer_types:
        raise StartupError(
            "This model cannot be served exactly: what a token attends to depends on where the "
            "prompt ends, which a forward pass over the whole sequence does not know."
        )
    if model.device.type == "cuda":
        # It would build a plan for every new length of keys.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return _Selection(model, images, config, progress).choose()


class _Selection:
    def __init__(
        self,
        model: PreTrainedModel,
        images: ImageReader | None,
        config: RunnerConfig,
        progress: Callable[[str], None],
    ) -> None:
        self._model, self._images, self._config, self._progress = model, images, config, progress
        self._step_tokens = 1 if config.deterministic else config.max_step_tokens
        self._dtype = dtype_of(model)
        self._parity = ParityCheck(model, self._dtype)
        self._recorder = ExpertRecorder(model)
        self._vision: Vision | None = None
        self._image_parity: ImageParityCheck | None = None
        self._image_refusal = ""
        self._recurrence: Recurrence | None = None
        """For a hybrid model on a GPU."""
        if images:
            try:
                self._vision = Vision(model, images)
                self._image_parity = ImageParityCheck(model, self._vision)
            except Exception as error:  # Processors and vision towers share no base class.
                self._refuse_images(" ".join(str(error).split())[:300])

    def choose(self) -> SelectedRunner:
        if self._config.runner == NATIVE:
            return self._native("--runner asks for it")
        forced = self._config.runner == FLAT
        if type(self._model).__module__.startswith("transformers_modules") and not forced:
            return self._native("its code comes with the checkpoint")
        hybrid = is_supported_hybrid(self._model)
        obstacle = flat_obstacle(self._model, self._config.context, hybrid=hybrid)
        if hybrid and not obstacle:
            obstacle = self._hybrid_obstacle(forced)
        if not obstacle and self._image_parity and self._image_parity.flat_obstacle:
            if not forced:
                return self._native(self._image_parity.flat_obstacle)
            self._refuse_images(f"{self._image_parity.flat_obstacle}, so they need --runner native")
        if not obstacle:
            own = self._model.config.get_text_config(decoder=True)._attn_implementation
            operators, runner = self._flat(hybrid, needs_kernel=hybrid and not forced)
            if not runner:
                obstacle = f"{_FLAT_DIFFERS} ({self._parity.failure})"
            elif forced or self._places_images(runner):
                fits = _HYBRID_FITS if hybrid else _FLAT_FITS
                return self._selected(runner, FLAT, _FLAT_IS_FORCED if forced else fits)
            else:
                obstacle = "a flat batch does not reproduce its logits for an image"
            operators.uninstall()
            use_attention(self._model, own)
        if forced:
            raise StartupError(
                f"The flat runner cannot serve this model exactly: {obstacle}. Leave --runner out."
            )
        return self._native(obstacle)

    def _hybrid_obstacle(self, forced: bool) -> str | None:
        """The portable scan is for checking. It reads a prompt more slowly than the model's own."""
        if not self._has_recurrent_kernel() and not forced:
            return "it has recurrent state, and the kernel for that is not in use"
        # A lost recurrent state can cost less than rounding to 16 bits does.
        model, (parity, precision) = self._model, self._precise_parity()
        if parity is self._parity:
            return None
        own = model.config.get_text_config(decoder=True)._attn_implementation
        parts = model, PortableOperators(model), self._recorder, None
        with precision():
            exact = parity.attempt(
                partial(PagedRunner, *parts, hybrid=True, cache_dtype=torch.float32)
            )
        use_attention(model, own)
        return None if exact else f"{_FLAT_DIFFERS} ({parity.failure})"

    def _has_recurrent_kernel(self) -> bool:
        if self._config.portable:
            return False
        if self._model.device.type == "cpu":
            return has_kernels(self._dtype)
        tuned = selection.recurrence() if (selection := self._cuda_selection()) else None
        self._recurrence = tuned or Recurrence()
        return tuned is not None

    def _flat(self, hybrid: bool, *, needs_kernel: bool) -> tuple[Operators, Runner | None]:
        """The operators that are now in the model, and their runner if it is exact."""
        for operators in self._operators(paged=True):
            if needs_kernel and not operators.recurrence.summary:
                break
            if runner := self._parity.attempt(partial(self._paged_runner, operators, hybrid)):
                return operators, runner
        return operators, None

    def _places_images(self, runner: Runner) -> bool:
        """Where the flat runner gets an image's positions wrong, the model's own cache may not."""
        moved = self._vision and self._vision.moves_positions
        return not (moved and self._image_parity) or self._image_parity.passes(runner)

    def _paged_runner(self, operators: Operators, hybrid: bool) -> Runner:
        return PagedRunner(self._model, operators, self._recorder, self._vision, hybrid=hybrid)

    def _native(self, reason: str) -> SelectedRunner:
        for support in self._exact_cache_support():
            for operators in self._operators(paged=False):
                build = partial(self._native_runner, support, operators)
                # The last resort. Its use of the cache has been judged in float32.
                rough = isinstance(operators, PortableOperators)
                if runner := self._parity.attempt(build, rough=rough):
                    return self._selected(runner, NATIVE, reason)
        raise StartupError(
            f"This model cannot be served exactly in {self._dtype}: "
            "its logits for a sequence's start differ from those for the whole sequence "
            f"({self._parity.failure})."
        )

    def _native_runner(self, support: CacheSupport, operators: Operators) -> Runner:
        return HFCacheRunner(self._model, support, operators, self._recorder, self._vision)

    def _exact_cache_support(self) -> Iterator[CacheSupport]:
        """Judged in float32: a lost recurrent state can cost less than rounding to 16 bits does."""
        parity, precision = self._precise_parity()
        portable = PortableOperators(self._model)
        for slack in (1,) if parity is self._parity else (1, _ROUNDED_CONSTANTS):
            for support in self._cache_candidates():
                with precision():
                    build = partial(self._native_runner, support, portable)
                    exact = parity.attempt(build, slack, rough=True)
                if exact:
                    yield support
        # Such a model mixes tokens in a way of its own, which may show only in a long text.
        with precision():
            parity.require_causal(min(self._config.context // 2, _LONG))
        yield CacheSupport(Batching.UNCACHED, False, self._step_tokens)

    def _precise_parity(self) -> tuple[ParityCheck, Callable[[], AbstractContextManager[None]]]:
        if self._dtype != torch.float32:
            try:
                with upcast(self._model):
                    return ParityCheck(self._model, torch.float32), partial(upcast, self._model)
            except NotCausalError:
                raise
            except (StartupError, RuntimeError):  # Some kernels take 16 bits alone.
                self._progress("The model does not run in float32, so its check is a rough one")
        return self._parity, nullcontext

    def _cache_candidates(self) -> list[CacheSupport]:
        """From the fastest on."""
        batchings = [Batching.PADDED, Batching.EQUAL, Batching.ALONE]
        if self._config.deterministic:
            batchings = batchings[2:]
        elif reads_cache_length(self._model, self._config.context):
            batchings = batchings[1:]
        return [
            CacheSupport(b, chunks, self._step_tokens)
            for b in batchings
            for chunks in (True, False)
        ]

    def _operators(self, *, paged: bool) -> Iterator[Operators]:
        """From the fastest on. Asking for the next ones takes the last ones out of the model."""
        if not self._config.portable and (tuned := self._tuned_operators(paged=paged)):
            yield tuned
            self._progress(
                "The tuned operators do not reproduce this model's logits; leaving them out "
                f"({self._parity.failure})"
            )
            tuned.uninstall()
        yield PortableOperators(self._model)

    def _tuned_operators(self, *, paged: bool) -> Operators | None:
        model, config = self._model, self._config
        if model.device.type == "cpu":
            return CpuOperators(model, deterministic=config.deterministic, paged=paged)
        if not (selection := self._cuda_selection()):
            return None
        runner = partial(self._paged_runner, hybrid=self._recurrence is not None)
        return selection.operators(runner if paged else None, self._recurrence)

    def _cuda_selection(self) -> "CudaSelection | None":
        if self._model.device.type != "cuda":
            return None
        try:
            from rollout_grpc.runners.selection.cuda import CudaSelection
        except ImportError as error:  # Torch comes with Triton on Linux alone.
            _log.warning("Leaving out the tuned operators for CUDA: %s", error)
            return None
        return CudaSelection(self._model, self._config.max_sequences, self._config.context)

    def _selected(self, runner: Runner, name: str, reason: str) -> SelectedRunner:
        if self._image_parity and not self._image_parity.passes(runner):
            self._refuse_images(f"the {name} runner does not reproduce its logits for an image")
        runner.forget()
        return SelectedRunner(
            runner, name, reason, self._images, self._image_refusal, self._recorder.refusal
        )

    def _refuse_images(self, reason: str) -> None:
        self._image_refusal = (
            f"This model cannot be served exactly with images: {reason.rstrip('.')}."
        )
        self._images = self._vision = self._image_parity = None
        self._progress(self._image_refusal)
