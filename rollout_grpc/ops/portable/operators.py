"""Operators for any device, from torch's public ones."""

from transformers import PreTrainedModel

from rollout_grpc.ops.operators import Operators
from rollout_grpc.ops.portable.attention import PortableAttention


class PortableOperators(Operators):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model, PortableAttention(), "portable torch operators")
