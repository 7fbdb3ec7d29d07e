"""Offers GPU memory through DLPack, without a tensor library in this process."""

import ctypes
from types import SimpleNamespace

import numpy as np

_DL_CUDA = 2

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _TensorHead(ctypes.Structure):
    """The first fields of DLPack's DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
    )


class DeviceView:
    def __init__(self, address: int, shape: tuple[int, ...], device: int, owner: object) -> None:
        interface = {"version": 3, "data": (address, False), "shape": shape, "typestr": "|u1"}
        self._memory = SimpleNamespace(__array_interface__=interface, owner=owner)
        self._device = device

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DL_CUDA, self._device

    def __dlpack__(self, **_: object) -> object:
        # numpy builds the capsule without reading the address, so only its device needs mending.
        # There is no stream to wait on, since the owner synchronises before it exports.
        capsule = np.asarray(self._memory).__dlpack__()
        head = _TensorHead.from_address(_capsule_pointer(capsule, b"dltensor"))
        head.device_type, head.device_id = self.__dlpack_device__()
        return capsule
