"""Reads a tensor's address, shape and strides in compiled code, through DLPack's C exchange API.

Asking for each of them from Python takes longer than rotating one token does.
"""

import ctypes
from typing import Any

# The words of a DLTensor. The low half of NDIM holds the number of axes; SHAPE and STRIDES are pointers.
DATA, DEVICE, NDIM, SHAPE, STRIDES, BYTE_OFFSET, TENSOR_WORDS = range(7)


class _ExchangeApi(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("previous", ctypes.c_void_p),
        ("owning_functions", ctypes.c_void_p * 3),
        ("dltensor_from_py_object_no_sync", ctypes.c_void_p),
    )


def describer_of(array_type: Any) -> int:
    """The address of `int describe(PyObject *array, DLTensor *out)`, or 0 if the type offers none."""
    capsule = getattr(array_type, "__dlpack_c_exchange_api__", None)
    if capsule is None:
        return 0
    signature = ctypes.PYFUNCTYPE(ctypes.POINTER(_ExchangeApi), ctypes.py_object, ctypes.c_char_p)
    api = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api").contents
    return (api.dltensor_from_py_object_no_sync or 0) if api.major == 1 else 0
