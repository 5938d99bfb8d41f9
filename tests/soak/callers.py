"""The callers of a soak, and the check of what they get."""

import asyncio
import collections
import contextlib
import random
import time

from rollout_client import DeadlineExceededError, InvalidRequestError
from tests.soak import plan

TOLERANCE = 1e-3
_PREFIXES = [random.Random(seed).choices(range(256), k=24) for seed in range(8)]


class Callers:
    """`versions` lists those of the model's own weights that a sender has been told to push."""

    def __init__(self, client, pause_seconds, burst_seconds):
        self.versions = [0]
        self.counts = collections.Counter()
        self.faults = []
        self.worst_gap = 0.0
        self._client, self._pause, self._burst = client, pause_seconds, burst_seconds
        self._seen = {"": 0, plan.ADAPTER: 0}

    async def run(self, index, stop):
        """Calls after random pauses, and at each burst together with all the others."""
        generator = random.Random(index)
        kinds = [self._sample] * 4 + [self._score, self._cancel, self._leave, self._time_out]
        while not stop.is_set():
            kind = generator.choice([*kinds * 4, self._ask_badly])
            prompt = generator.choice(_PREFIXES)[: generator.randint(1, 24)]
            prompt += generator.choices(range(256), k=generator.randint(1, 8))
            try:
                self.counts[await kind(generator, prompt)] += 1
            except Exception as error:
                self.faults.append(f"{kind.__name__}: {error!r}")
            self.counts["calls"] += 1
            until_burst = self._burst - time.monotonic() % self._burst
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(
                    min(generator.expovariate(1 / self._pause), until_burst)
                ):
                    await stop.wait()

    async def _sample(self, generator, prompt, **options):
        adapter = plan.ADAPTER if generator.random() < 0.25 else ""
        options |= {"n": generator.choice([1, 1, 2]), "max_tokens": generator.randint(1, 12)}
        seen = dict(self._seen)
        samples = await self._client.generate(prompt, adapter=adapter, **options)
        assert len(samples) == options["n"]
        latest = (await self._client.info()).policy_version if adapter else 0
        # An adapter's sample names only the adapter's version, so any base since then may be right.
        bases = [version for version in self.versions if seen[""] <= version <= latest]
        self._seen[""] = max(self._seen[""], latest)
        for sample in samples:
            assert sample.finish_reason is not None
            self._check(prompt, sample, adapter, seen, bases)
        return "answered"

    async def _score(self, generator, prompt):
        floor = self._seen[""]
        scores = await self._client.score_top_k(prompt, k=2)
        assert scores.policy_version >= floor, "A call was served by outdated weights."
        expected = plan.oracle(prompt, scores.policy_version)
        for position, right in zip(scores.positions, expected, strict=True):
            self._count(abs(position.logprob - right), excused=False)
        return "answered"

    async def _cancel(self, generator, prompt):
        call = asyncio.create_task(self._sample(generator, prompt))
        await asyncio.wait([call], timeout=generator.uniform(0, 0.02))
        if not call.cancel():
            return call.result()
        await asyncio.wait([call])
        return "cancelled" if call.cancelled() else call.result()

    async def _leave(self, generator, prompt):
        async with contextlib.aclosing(self._client.stream(prompt, max_tokens=400)) as pieces:
            await anext(pieces)
        return "cancelled"

    async def _time_out(self, generator, prompt):
        try:
            return await self._sample(generator, prompt, timeout=generator.uniform(0.001, 0.02))
        except DeadlineExceededError:
            return "timed out"

    async def _ask_badly(self, generator, prompt):
        with contextlib.suppress(InvalidRequestError):
            await self._client.generate([*prompt, 10**6])
            raise AssertionError("A token beyond the vocabulary was accepted.")
        return "refused"

    def _check(self, prompt, sample, adapter, seen, bases):
        """`seen` holds versions that were being served before the call began."""
        tokens = [*prompt, *sample.token_ids]
        for version in dict.fromkeys(sample.policy_versions):
            assert version >= seen[adapter], "A call was served by outdated weights."
            self._seen[adapter] = max(self._seen[adapter], version)
            gaps = {i: float("inf") for i, v in enumerate(sample.policy_versions) if v == version}
            for versions in [(base, version) for base in bases] if adapter else [(version,)]:
                expected = plan.oracle(tokens, *versions)[len(prompt) - 1 :]
                gaps = {i: min(g, abs(sample.logprobs[i] - expected[i])) for i, g in gaps.items()}
                if max(gaps.values()) < TOLERANCE:
                    break
            # Across a commit that keeps the cache, no plain forward pass says what is right.
            since = [version] * (version > seen[adapter]) + bases[1:]
            for gap in gaps.values():
                self._count(gap, excused=any(plan.mode_of(v) == "keep" for v in since))

    def _count(self, gap, excused):
        if gap < TOLERANCE:
            self.counts["logprobs right"] += 1
            self.worst_gap = max(self.worst_gap, gap)
        else:
            assert excused, f"A logprob is off by {gap:.3g}."
            self.counts["logprobs on a kept cache"] += 1
