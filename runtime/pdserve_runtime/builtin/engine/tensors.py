"""Copies numpy arrays to the device, and casts tensors."""

from typing import Any

import paddle
from numpy.typing import NDArray
from paddle import Tensor, _C_ops
from paddle.base.framework import _current_expected_place


def to_device(array: NDArray[Any]) -> Tensor:
    """Copies the array. Paddle's `to_tensor` and `from_dlpack` leak some 100 bytes in each call."""
    place = _current_expected_place()
    tensor = _C_ops.empty([0], paddle.float32, place)
    tensor.get_tensor().set(array, place)
    return tensor


def cast(tensor: Tensor, dtype: paddle.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.cast(dtype)
