"""What a server says about itself, as Prometheus metrics. They are read at each scrape."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import accumulate
from operator import attrgetter

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from rollout_grpc.core.info import FIRST_TOKEN_BOUNDS, ServerInfo

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# By name, where a `ServerInfo` or a `ReplicaInfo` holds it, and its help. Counters end in _total.
_Table = Mapping[str, tuple[str, str]]
_LOAD: _Table = {
    "policy_version": ("policy_version", "The label of the served weights."),
    "running_sequences": ("running_sequences", "Sequences in the batch."),
    "waiting_sequences": ("waiting_sequences", "Sequences in the queue."),
    "kv_cache_tokens": ("kv_cache_tokens", "The size of the cache."),
    "kv_cache_tokens_used": ("kv_cache_tokens_used", "Cache slots that sequences hold."),
    "generated_tokens_total": ("counters.generated_tokens", "Tokens sampled."),
    "scored_positions_total": ("counters.scored_positions", "Positions scored."),
    "finished_samples_total": ("counters.finished_samples", "Samples that reached their end."),
    "prompt_tokens_total": ("counters.prompt_tokens", "Prompt tokens, once for each sample."),
    "cached_prompt_tokens_total": ("counters.cached_prompt_tokens", "Prompt tokens found cached."),
    "preemptions_total": ("counters.preemptions", "Times a sequence lost its place in the cache."),
    "drafted_tokens_total": ("counters.drafted_tokens", "Guessed tokens run through the model."),
    "accepted_tokens_total": ("counters.accepted_tokens", "Drafted tokens that were then sampled."),
}
_SERVER: _Table = {
    **_LOAD,
    "paused": ("paused", "1 while paused."),
    "sleep_level": ("sleep_level", "0 awake, 1 without the cache, 2 without the weights too."),
    "needs_weights": ("needs_weights", "1 while only a whole update can make it serve."),
    "updates_total": ("updates.count", "Committed updates, of adapters too."),
    "update_bytes_total": ("updates.bytes_received", "Bytes that committed updates brought."),
    "update_seconds_total": ("updates.seconds", "Time from the start of updates to their commit."),
    "update_stall_seconds_total": ("updates.stall_seconds", "Time that updates held up sampling."),
}
_REPLICA: _Table = {
    **_LOAD,
    "ready": ("ready", "1 unless the replica is starting or catching up."),
    "restarts_total": ("restarts", "Times the replica was restarted."),
}
_VLLM: _Table = {
    "num_requests_running": _LOAD["running_sequences"],
    "num_requests_waiting": _LOAD["waiting_sequences"],
    "num_preemptions_total": _LOAD["preemptions_total"],
    "prompt_tokens_total": _LOAD["prompt_tokens_total"],
    "generation_tokens_total": _LOAD["generated_tokens_total"],
}


class Metrics:
    """`errors` holds each API server's failed calls, by the name of their code."""

    def __init__(
        self, errors: Mapping[str, Counter[str]], tokens_per_second: Callable[[], float]
    ) -> None:
        self._errors, self._tokens_per_second = errors, tokens_per_second

    def render(self, info: ServerInfo) -> bytes:
        return generate_latest(_Families([*self._ours(info), *_vllms(info)]))

    def _ours(self, info: ServerInfo) -> Iterator[Metric]:
        identity = {"model": info.model, "dtype": info.dtype.value, "instance_id": info.instance_id}
        yield _family("rollout_info", "What is served.", [(identity, 1)])
        yield _family(
            "rollout_tokens_per_second",
            "Tokens sampled per second, over the interval of the status line.",
            [({}, self._tokens_per_second())],
        )
        yield from _tabled("rollout_", _SERVER, [({}, info)])
        bounds = [*map(str, FIRST_TOKEN_BOUNDS), "+Inf"]
        yield HistogramMetricFamily(
            "rollout_time_to_first_token_seconds",
            "From a sample's arrival to its first token.",
            buckets=list(zip(bounds, accumulate(info.counters.first_token_counts), strict=True)),
            sum_value=info.counters.first_token_seconds,
        )
        yield _family(
            "rollout_errors_total",
            "Calls that ended with an error.",
            (
                ({"door": api, "code": code}, count)
                for api, counts in self._errors.items()
                for code, count in sorted(counts.items())
            ),
        )
        yield _family(
            "rollout_adapter_policy_version",
            "The label of each loaded adapter.",
            (({"adapter": adapter.name}, adapter.policy_version) for adapter in info.adapters),
        )
        if replicas := [({"replica": str(replica.index)}, replica) for replica in info.replicas]:
            yield from _tabled("rollout_replica_", _REPLICA, replicas)


def _vllms(info: ServerInfo) -> Iterator[Metric]:
    """TRL sizes its concurrency from these, and finds only series that have a label."""
    labels = {"model_name": info.model}
    yield from _tabled("vllm:", _VLLM, [(labels, info)])
    usage = info.kv_cache_tokens_used / max(1, info.kv_cache_tokens)
    yield _family("vllm:kv_cache_usage_perc", "The used share of the cache.", [(labels, usage)])
    size = {"kv_cache_size_tokens": str(info.kv_cache_tokens)}
    yield _family("vllm:cache_config_info", "The size of the cache.", [(size, 1)])


def _tabled(
    prefix: str, table: _Table, sources: Iterable[tuple[dict[str, str], object]]
) -> Iterator[Metric]:
    for name, (where, meaning) in table.items():
        rows = ((labels, attrgetter(where)(source)) for labels, source in sources)
        yield _family(prefix + name, meaning, rows)


def _family(name: str, meaning: str, rows: Iterable[tuple[dict[str, str], float]]) -> Metric:
    family = (CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily)(name, meaning)
    for labels, value in rows:
        # A folder's name may hold bytes that are not UTF-8.
        clean = {k: v.encode(errors="backslashreplace").decode() for k, v in labels.items()}
        family.add_sample(name, clean, float(value))
    return family


class _Families(Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families
