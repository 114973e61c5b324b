"""The compiler settings and the plane representation that the Numba kernels share."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache

ZERO, HALF, ONE = np.float32(0), np.float32(0.5), np.float32(1)

# The kernels allocate nothing, so `_nrt=False` can remove the atomic reference counting of each row view.
COMPILER_OPTIONS: dict[str, Any] = {"fastmath": True, "error_model": "numpy", "_nrt": False}

FlatPlane = tuple[np.ndarray, int]
"""A plane's memory as a 1-D array, and its row pitch in samples."""


class OptionalCache(FunctionCache):
    """Numba's disk cache, except that a corrupt entry is a miss and a failed write is ignored."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        # The base class first imports all of Numba's implementations and SciPy, which only compiling needs.
        try:
            return self._load_overload(sig, target_context)
        except Exception:  # Unpickling a corrupt file can raise any exception.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):  # Saving also unpickles the index.
            super().save_overload(sig, data)


def compile_kernel(function: Callable[..., Any]) -> Any:
    """Compile `function` on its first call, with a disk cache if Numba finds a writable directory."""
    dispatcher = numba.njit(nogil=True, **COMPILER_OPTIONS)(function)
    with suppress(RuntimeError):
        dispatcher._cache = OptionalCache(function)
    return dispatcher


def compile_subroutine(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call. It is cached as part of them, and needs no Python wrapper."""
    options: dict[str, Any] = COMPILER_OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return numba.njit(**options)(function)


def flatten_plane(plane: np.ndarray, *, is_output: bool) -> FlatPlane:
    """Return a view whose Numba type does not depend on the row padding, so that each kernel compiles only once.

    An input whose rows are not contiguous and in ascending order is copied.
    """
    height, width = plane.shape
    if (width > 1 and plane.strides[1] != plane.itemsize) or (height > 1 and plane.strides[0] < 0):
        if is_output:
            raise ValueError(f"an output plane needs contiguous rows in ascending order, got strides {plane.strides}")
        plane = np.ascontiguousarray(plane)
    if is_output and not plane.flags.writeable:
        raise ValueError("an output plane is read-only")
    pitch = plane.strides[0] // plane.itemsize
    sample_count = max(height - 1, 0) * pitch + width
    return np.lib.stride_tricks.as_strided(plane, (sample_count,), (plane.itemsize,), writeable=is_output), pitch
