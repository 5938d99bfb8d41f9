"""A real engine that a test steps by hand, so that it decides what shares a batch."""

import time

import torch

from rollout_grpc.core.errors import RolloutError
from rollout_grpc.core.generation import GenerateRequest, SamplingParams
from rollout_grpc.core.scoring import ScoreRequest
from rollout_grpc.core.weights import DType, InFlight
from rollout_grpc.engine.build import Hooks, build_engine
from rollout_grpc.engine.options import EngineOptions
from rollout_grpc.engine.output_queue import OutputQueue, Pacer

_REQUEST_FIELDS = set(GenerateRequest.__dataclass_fields__)


class Call:
    """What one request has been sent so far. Read sample fields only where `n` is 1."""

    def __init__(self, prompt):
        self.prompt, self.results, self.jobs = list(prompt), [], []

    full_since, wants_more = None, False

    def deliver(self, output):
        self.results.append(output if isinstance(output, RolloutError) else output.to_piece())

    def __getattr__(self, field):
        values = [getattr(piece, field) for piece in self.results]
        if field in ("finish_reason", "prompt_tokens", "cached_prompt_tokens"):
            return values[-1]
        return "".join(values) if field == "text" else [v for part in values for v in part]


class Reader:
    """A call with its real output queue, which is read only when the test says so."""

    def __init__(self, engine, request, pacer=None):
        admission = engine.parts.admission
        if isinstance(request, ScoreRequest):
            self.queue = OutputQueue()
            jobs = [admission.score_job(request, self.queue)]
        else:
            self.queue = OutputQueue(pacer or Pacer() if request.stream else None)
            jobs = admission.sample_jobs(request, self.queue)
        self.queue.on_change = lambda: engine.engine.review(jobs)
        engine.engine.submit(jobs)


class SteppedEngine:
    def __init__(self, folder, overlap=False, **options):
        defaults = {"dtype": DType.FLOAT32, "kv_cache_tokens": 4096, "threads": 1}
        defaults["speculation"] = "off"  # It would make the number of steps depend on the clock.
        self.lines = []
        with torch.no_grad():
            options = EngineOptions(model=str(folder), **defaults | options)
            self.parts = build_engine(options, self.lines.append, Hooks(overlap=lambda _: overlap))
        self.engine, self.scheduler = self.parts.engine, self.parts.engine.scheduler

    def start(self, prompt, **fields):
        """`fields` are those of the request and of its sampling parameters, mixed."""
        outer = {name: fields.pop(name) for name in _REQUEST_FIELDS & set(fields)}
        given = (
            {"prompt": prompt} if isinstance(prompt, str) else {"prompt_token_ids": tuple(prompt)}
        )
        sampling = SamplingParams(**{"ignore_eos": True} | fields)
        request = GenerateRequest(**given, **outer, sampling=sampling)
        call = Call(prompt)
        call.wants_more = request.stream
        call.jobs = self.parts.admission.sample_jobs(request, call)
        self.engine.submit(call.jobs)
        return call

    def start_scoring(self, token_ids, **fields):
        call = Call(token_ids)
        request = ScoreRequest(token_ids=tuple(token_ids), **fields)
        call.jobs = [self.parts.admission.score_job(request, call)]
        self.engine.submit(call.jobs)
        return call

    def generate(self, prompt, **fields):
        call = self.start(prompt, **fields)
        self.finish()
        return call

    def stop_reading(self, call, seconds_ago=0):
        call.full_since = time.monotonic() - seconds_ago
        self.engine.review(call.jobs)

    def catch_up(self, call):
        call.full_since = None
        self.engine.review(call.jobs)

    def commit(self, model, in_flight=InFlight.KEEP, policy_version=None):
        def swap():
            for name, tensor in model.named_parameters():
                self.parts.store.served(name).copy_(tensor)

        return self.engine.commit(swap, policy_version, in_flight)

    @torch.no_grad()
    def step(self, times=1):
        return [self.engine.step() for _ in range(times)][-1]

    def finish(self):
        """Steps until nothing is left to compute, and returns how many steps that took."""
        for steps in range(20_000):
            if not self.step():
                return steps
        raise AssertionError("The engine never became idle.")
