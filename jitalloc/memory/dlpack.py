"""DLPack capsules for what NumPy will not export: ml-dtypes' types, and memory on a GPU.

NumPy makes the capsule from a stand-in array, and its device and type fields are then rewritten.
"""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

_CPU, _CUDA = 1, 2

_TYPE_CODES = {
    "bfloat16": 4,
    "float8_e3m4": 7,
    "float8_e4m3": 8,
    "float8_e4m3b11fnuz": 9,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 16 + 2 * ctypes.sizeof(ctypes.c_void_p)}

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _TensorFields(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


def device_of(data: Any) -> tuple[int, int]:
    return (_CPU, 0) if isinstance(data, np.ndarray) else (_CUDA, data.device)


def export(data: Any, **options: Any) -> Any:
    """The capsule of a NumPy array or a `DeviceArray`. It keeps `data` alive."""
    options = {name: value for name, value in options.items() if value is not None}
    code = _TYPE_CODES.get(data.dtype.name)
    dtype = np.dtype(f"u{data.dtype.itemsize}") if code else data.dtype
    on_host = isinstance(data, np.ndarray)
    if not on_host:
        options.pop("stream", None)  # an arena queues no work that a consumer must wait for
        target = tuple(options.pop("dl_device", device_of(data)))
        if options.get("copy") or target != device_of(data):
            raise BufferError("a tensor on a GPU can be exported only in place")
    stand_in = data.view(dtype) if on_host else _stand_in(data, dtype)
    capsule = stand_in.__dlpack__(**options)
    name = _name_of(capsule)
    fields = _TensorFields.from_address(_pointer_of(capsule, name) + _TENSOR_OFFSETS[name])
    fields.device_type, fields.device_id = device_of(data)
    fields.type_code = code or fields.type_code
    if not (on_host or data.nbytes):
        fields.data = None
    return capsule


def _stand_in(data: Any, dtype: np.dtype) -> np.ndarray:
    """A NumPy array with a `DeviceArray`'s address, which must never be read."""
    if not data.nbytes:  # NumPy 2.0 takes an interface with a null address for a scalar
        return np.empty(data.shape, dtype)
    interface = data.__cuda_array_interface__ | {"typestr": dtype.str, "descr": dtype.descr}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=data))
