"""Finds the NVIDIA driver and TensorRT without importing torch, which a CPU run never needs."""

import ctypes
import functools
import sys
from importlib import metadata

TENSORRT_DISTRIBUTIONS = {
    # Torch-TensorRT itself prefers this one if both are installed.
    "TensorRT for RTX": ("torch-tensorrt-rtx", ("tensorrt-rtx",)),
    "TensorRT": ("torch-tensorrt", ("tensorrt-cu13", "tensorrt-cu12", "tensorrt")),
}
"""For each product, Torch-TensorRT's distribution, and the distributions that may provide its libraries."""


def get_driver_error() -> str | None:
    """Return the reason why no GPU can be used, or None if one can."""
    return _query_driver()[1]


def count_gpus() -> int:
    return _query_driver()[0]


def describe_tensorrt() -> str | None:
    """Return the installed TensorRT product and its versions, or None if Torch-TensorRT is not installed."""
    for product, (front_end, library_names) in TENSORRT_DISTRIBUTIONS.items():
        if front_end_version := get_installed_version(front_end):
            library_version = next(filter(None, map(get_installed_version, library_names)), "(unknown version)")
            return f"{product} {library_version} with {front_end} {front_end_version}"
    return None


def get_installed_version(distribution_name: str) -> str | None:
    try:
        return metadata.version(distribution_name)
    except metadata.PackageNotFoundError:
        return None


@functools.cache
def _query_driver() -> tuple[int, str | None]:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return 0, "no NVIDIA driver is installed"
    gpu_count = ctypes.c_int()
    if (status := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(gpu_count))) or not gpu_count.value:
        return 0, f"the NVIDIA driver finds no usable GPU (CUDA status {status})"
    return gpu_count.value, None
