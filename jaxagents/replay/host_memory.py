"""Arrays on the host that NumPy writes in place, and JAX reads without a copy."""

import errno
import math
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxagents._core.types import PyTree

PIECE = 2**23  # In bytes: how much of a large array is handled at a time.
_ALIGNMENT = 64  # On a CPU, XLA reads an array that is aligned like this without copying it.


def allocate(shapes: PyTree, directory: str | os.PathLike[str] | None) -> PyTree:
    """NumPy zeros like `shapes`: in memory, or mapped to nameless files under `directory`."""
    if directory is None:
        return jax.tree.map(_aligned, shapes)
    total = sum(map(_bytes, jax.tree.leaves(shapes)))
    try:
        Path(directory).mkdir(parents=True, exist_ok=True)
        if total > (free := shutil.disk_usage(directory).free):
            raise OSError(errno.ENOSPC, f"only {free:,} are free")
        return jax.tree.map(lambda x: _mapped(x, directory), shapes)
    except OSError as error:
        message = f"HostReplay could not reserve {total:,} bytes under {directory}: "
        message += f"{error.strerror}. Lower the capacity, or choose another directory."
        raise OSError(error.errno, message) from error


def _bytes(x: Any) -> int:
    return math.prod(x.shape) * x.dtype.itemsize


def _aligned(x: Any) -> np.ndarray:
    memory = np.zeros(_bytes(x) + _ALIGNMENT, np.uint8)
    return np.ndarray(x.shape, x.dtype, memory, -memory.ctypes.data % _ALIGNMENT)


def _mapped(x: Any, directory: str | os.PathLike[str]) -> np.ndarray:
    if not (size := _bytes(x)):
        return np.zeros(x.shape, x.dtype)
    # The file has no name, so its space comes back however the process ends.
    with tempfile.TemporaryFile(dir=directory) as file:
        # Reserved now, since a write to a sparse map on a full disk would kill the process.
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(file.fileno(), 0, size)
        else:
            file.writelines(bytes(min(2**20, size - at)) for at in range(0, size, 2**20))
        return np.asarray(np.memmap(file, x.dtype, "r+", shape=x.shape))


def seen_by_jax(tree: PyTree, device: Any) -> PyTree:
    """JAX arrays over the very memory of arrays from `allocate`, so that they show each write."""
    views = jax.device_put(tree, device, may_alias=True)
    for x, view in zip(jax.tree.leaves(tree), jax.tree.leaves(views), strict=True):
        if x.size and view.unsafe_buffer_pointer() != x.ctypes.data:
            fix = "Store a dtype of whole bytes, or use the ReplayBuffer itself."
            raise TypeError(f"HostReplay: JAX cannot read NumPy's {x.dtype} in place. {fix}")
    return views
