"""What the machine at hand can do."""

import os
import shutil
from pathlib import Path

import keras

# Pillow and NumPy release the GIL, so threads keep ahead of the network.
LOADING_THREADS = min(16, os.cpu_count() or 1)


def device() -> str:
    """Returns the kind of device that Keras computes on, such as "cpu", "gpu" or "mps"."""
    if keras.backend.backend() == "torch":  # Before 3.16, Keras can't list PyTorch's devices.
        return keras.ops.zeros(()).device.type
    return keras.distribution.list_devices()[0].partition(":")[0].lower()


def has_gpu() -> bool:
    return device() in ("gpu", "cuda", "mps", "xpu")


def fastest_precision() -> str:
    """Returns the dtype policy to train in."""
    if has_gpu():
        return "mixed_float16"
    # Without both the instructions and oneDNN's kernels for them, bfloat16 is far slower.
    cpu = Path("/proc/cpuinfo")
    has_instructions = cpu.exists() and "avx512_bf16" in cpu.read_text()
    has_kernels = os.environ.get("TF_ENABLE_ONEDNN_OPTS", "1").lower() not in ("0", "false")
    is_fast = has_instructions and has_kernels and keras.backend.backend() == "tensorflow"
    return "mixed_bfloat16" if is_fast else "float32"


def room_in(folder: Path) -> float:
    """Returns the bytes that a cache may take: half of what is free."""
    return shutil.disk_usage(folder).free / 2
