"""The few functions of libcudnn that dropout needs, through ctypes."""

import ctypes
import functools
import sys
from ctypes import POINTER, c_float, c_int, c_size_t, c_ulonglong, c_void_p

import torch

DATA_TYPES = {torch.float32: 0, torch.float64: 1, torch.float16: 2}
NCHW = 0

_DESCRIBE_DROPOUT = (c_void_p, c_void_p, c_float, c_void_p, c_size_t, c_ulonglong)
_RUN_DROPOUT = (*[c_void_p] * 7, c_size_t)
_SIGNATURES = {
    "cudnnCreate": (POINTER(c_void_p),),
    "cudnnSetStream": (c_void_p, c_void_p),
    "cudnnCreateTensorDescriptor": (POINTER(c_void_p),),
    "cudnnSetTensor4dDescriptor": (c_void_p, *[c_int] * 6),
    "cudnnCreateDropoutDescriptor": (POINTER(c_void_p),),
    "cudnnDropoutGetStatesSize": (c_void_p, POINTER(c_size_t)),
    "cudnnDropoutGetReserveSpaceSize": (c_void_p, POINTER(c_size_t)),
    "cudnnSetDropoutDescriptor": _DESCRIBE_DROPOUT,
    "cudnnRestoreDropoutDescriptor": _DESCRIBE_DROPOUT,
    "cudnnDropoutForward": _RUN_DROPOUT,
    "cudnnDropoutBackward": _RUN_DROPOUT,
}


class CudnnError(RuntimeError):
    """cuDNN is missing, or refused a call."""


@functools.cache
def load() -> ctypes.CDLL:
    """The copy of cuDNN 9 that torch has loaded. A call that fails raises CudnnError."""
    if torch.version.cuda is None or not torch.backends.cudnn.is_available():
        raise CudnnError("this build of torch has no cuDNN")
    try:
        library = ctypes.CDLL("cudnn64_9.dll" if sys.platform == "win32" else "libcudnn.so.9")
    except OSError as error:
        raise CudnnError(f"cuDNN 9 cannot be loaded ({error})") from error
    library.cudnnGetErrorString.restype = ctypes.c_char_p

    def check(status: int, function: object, _arguments: object) -> int:
        if status:
            name = getattr(function, "__name__", "cuDNN")
            cause = ctypes.create_string_buffer(512)
            library.cudnnGetLastErrorString(cause, c_size_t(len(cause)))
            detail = f" ({cause.value.decode(errors='replace')})" if cause.value else ""
            raise CudnnError(f"{name} failed with {library.cudnnGetErrorString(status).decode()}{detail}")
        return status

    for name, signature in _SIGNATURES.items():
        function = getattr(library, name)
        function.argtypes, function.errcheck = signature, check
    return library


def create(kind: str = "") -> c_void_p:
    """A new handle, or a new descriptor of this kind."""
    made = c_void_p()
    getattr(load(), f"cudnnCreate{kind}")(ctypes.byref(made))
    return made


def query_size(function: str, subject: c_void_p) -> int:
    size = c_size_t()
    getattr(load(), function)(subject, ctypes.byref(size))
    return size.value
