"""The state that a replica must be in before it may serve."""

import secrets
import time
from dataclasses import dataclass, field

from rollout_grpc.cluster.replicas.buckets import BucketRef
from rollout_grpc.core.control import SleepLevel
from rollout_grpc.core.weights import Manifest


@dataclass(frozen=True, slots=True)
class KeptAdapter:
    """Adapters are small, so the update that brought one is kept, and outlives every replica."""

    manifest: Manifest
    buckets: tuple[BucketRef, ...]


@dataclass
class DesiredState:
    policy_version: int = 0
    commits: int = 0
    """Of the model's own weights. Only at 0 may a replica serve what it read from the disk."""
    adapters: dict[str, KeptAdapter] = field(default_factory=dict)
    sleep_level: SleepLevel = SleepLevel.AWAKE
    lost: bool = False
    """The weights died with the last replica. Replicas are then kept at the deeper sleep."""
    paused_until: float = 0.0
    instance_id: str = field(default_factory=lambda: secrets.token_hex(8))

    @property
    def pause_left(self) -> float:
        return max(0.0, self.paused_until - time.monotonic())

    def next_version(self, manifest: Manifest) -> int:
        """Replicas are always told the label, since a new one has not counted along."""
        if manifest.policy_version is not None:
            return manifest.policy_version
        if manifest.adapter is None:
            return (self.policy_version + 1) % 2**64
        kept = self.adapters.get(manifest.adapter.name)
        return (((kept.manifest.policy_version or 0) if kept else 0) + 1) % 2**64

    def record(self, manifest: Manifest, buckets: tuple[BucketRef, ...]) -> None:
        assert manifest.policy_version is not None
        if manifest.adapter:
            self.adapters[manifest.adapter.name] = KeptAdapter(manifest, buckets)
            return
        self.policy_version, self.lost = manifest.policy_version, False
        self.commits += 1
        if self.sleep_level is SleepLevel.WEIGHTS:
            self.sleep_level = SleepLevel.AWAKE

    def lose_weights(self) -> bool:
        """No replica is left. Returns whether that cost anything that the disk cannot replace."""
        if not self.commits or self.sleep_level is SleepLevel.WEIGHTS:
            return False
        self.lost, self.sleep_level = True, SleepLevel.WEIGHTS
        # To a trainer this is a restart, and its answer to one is to send the weights again.
        self.instance_id = secrets.token_hex(8)
        return True
