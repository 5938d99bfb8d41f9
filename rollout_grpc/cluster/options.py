"""What the operator chooses about replicas and sharding."""

from dataclasses import dataclass

from rollout_grpc.core.errors import StartupError
from rollout_grpc.engine.options import EngineOptions


@dataclass(frozen=True, slots=True, kw_only=True)
class ScaleOptions:
    """The defaults are one engine in the server's own process."""

    replicas: int | None = None
    ray_address: str | None = None
    ray_wait_seconds: float | None = None
    cpus_per_replica: int | None = None
    gpus_per_replica: float | None = None
    tensor_parallel: int = 1

    @property
    def spreads(self) -> bool:
        """Whether it takes more than the server's own process."""
        return self.replicas is not None or self.tensor_parallel > 1

    def check(self, engine: EngineOptions) -> None:
        """Refuses what cannot work together."""
        for name in ("ray_address", "cpus_per_replica", "gpus_per_replica"):
            if self.replicas is None and getattr(self, name) is not None:
                raise StartupError(f"--{name.replace('_', '-')} needs --replicas.")
        if self.ray_wait_seconds is not None and self.ray_address is None:
            raise StartupError("--ray-wait-seconds needs --ray-address.")
        if not self.spreads:
            return
        if engine.in_place_updates:
            raise StartupError(
                "--in-place-updates cannot go with --replicas or --tensor-parallel, where an "
                "update is staged in every process before it is committed in any."
            )
        if ":" in (engine.device or ""):
            raise StartupError(
                f"--device is {engine.device}, but each replica or rank gets a device of its own. "
                "Leave out the number, and choose among GPUs with CUDA_VISIBLE_DEVICES."
            )
        if "://" in (self.ray_address or ""):
            raise StartupError(
                f"--ray-address is {self.ray_address!r}, but it takes the head's HOST:PORT, or "
                "auto. Run the server on one of the cluster's nodes."
            )
        threads, cpus = (engine.threads or 1) * self.tensor_parallel, self.cpus_per_replica
        if cpus is not None and cpus < threads:
            raise StartupError(
                f"--cpus-per-replica is {cpus}, but a replica computes on {threads} threads "
                "(--threads times --tensor-parallel)."
            )
        self._check_gpus(engine.device)

    def _check_gpus(self, device: str | None) -> None:
        gpus, ranks = self.gpus_per_replica, self.tensor_parallel
        if gpus is None:
            return
        if not (gpus in (0, ranks) or (ranks == 1 and 0 < gpus < 1)):
            raise StartupError(
                f"--gpus-per-replica is {gpus:g}, but a replica uses 0 or {ranks} "
                "(--tensor-parallel), or a fraction of one if it is not sharded."
            )
        if device == ("cpu" if gpus else "cuda"):
            raise StartupError(f"--gpus-per-replica is {gpus:g}, but --device is {device}.")
