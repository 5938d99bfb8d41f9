"""`DType` on the wire."""

from rollout_grpc.core.errors import InvalidRequestError
from rollout_grpc.core.weights import DType
from rollout_grpc.v1 import rollout_pb2 as pb

_NUMBERS = {dtype: pb.DType.Value(f"D_TYPE_{dtype.name}") for dtype in DType}
_DTYPES = {number: dtype for dtype, number in _NUMBERS.items()}


def dtype_to_message(dtype: DType) -> pb.DType.ValueType:
    return _NUMBERS[dtype]


def dtype_from_message(number: pb.DType.ValueType) -> DType:
    if number not in _DTYPES:
        known = ", ".join(pb.DType.Name(known) for known in _DTYPES)
        raise InvalidRequestError(f"dtype is {number}, but must be one of {known}.")
    return _DTYPES[number]
