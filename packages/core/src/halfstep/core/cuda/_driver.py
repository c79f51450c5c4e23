"""The few calls of the CUDA driver API that launching needs."""

import ctypes
import sys
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p

from halfstep.core._errors import KernelsUnavailableError

# Values from cuda.h.
MULTIPROCESSOR_COUNT = 16
COMPUTE_CAPABILITY_MAJOR = 75
COMPUTE_CAPABILITY_MINOR = 76
CAPTURE_MODE_RELAXED = 2
_OUT_OF_MEMORY = 2

# Without these, ctypes would cut every handle and stream to 32 bits.
_SIGNATURES: dict[str, tuple[type, ...]] = {
    "cuInit": (c_uint,),
    "cuDriverGetVersion": (POINTER(c_int),),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuCtxGetCurrent": (POINTER(c_void_p),),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuThreadExchangeStreamCaptureMode": (POINTER(c_int),),
    "cuModuleLoadData": (POINTER(c_void_p), c_char_p),
    "cuModuleUnload": (c_void_p,),
    "cuModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    "cuOccupancyMaxActiveBlocksPerMultiprocessor": (POINTER(c_int), c_void_p, c_int, c_size_t),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_char_p), c_void_p),
}


class DriverError(RuntimeError):
    """A driver call failed."""


class DriverMemoryError(DriverError):
    """A driver call found too little memory."""


class Driver:
    """A loaded driver library."""

    def __init__(self, path: str | None = None) -> None:
        path = path or ("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        try:
            self.library = ctypes.CDLL(path)
            for name, argtypes in _SIGNATURES.items():
                getattr(self.library, name).argtypes = argtypes
        except (OSError, AttributeError) as error:
            raise KernelsUnavailableError(
                f"the NVIDIA driver cannot be loaded ({error}); install or update it"
            ) from error

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.library, name)(*arguments):
            raise self.error(name, status)

    def integer(self, name: str, *arguments: object) -> int:
        """Make a call whose first parameter receives an int."""
        result = c_int()
        self.call(name, byref(result), *arguments)
        return result.value

    def handle(self, name: str, *arguments: object) -> int:
        """Make a call whose first parameter receives a handle."""
        result = c_void_p()
        self.call(name, byref(result), *arguments)
        return result.value or 0

    def error(self, name: str, status: int) -> DriverError:
        text = c_char_p()
        self.library.cuGetErrorName(status, byref(text))
        kind = DriverMemoryError if status == _OUT_OF_MEMORY else DriverError
        return kind(f"{name} failed with {text.value.decode() if text.value else status}")
