"""Arrays that are written in place on the host, and keeping each write whole."""

import contextlib
import errno
import math
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxagents._core.types import PyTree

_SIGNALS = [getattr(signal, name, signal.SIGINT) for name in ("SIGINT", "SIGTERM", "SIGALRM")]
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


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Puts off Ctrl-C and its like until the block ends. They only ever reach the main thread."""
    handlers: dict[int, Any] = {}
    caught: list[tuple[int, Any]] = []
    if threading.current_thread() is threading.main_thread():
        handlers = {s: handler for s in _SIGNALS if callable(handler := signal.getsignal(s))}
    try:
        for number in handlers:
            signal.signal(number, lambda number, frame: caught.append((number, frame)))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        try:
            for number, frame in caught:
                handlers[number](number, frame)
        except BaseException as interrupt:
            interrupt.add_note("HostReplay finished its write first, so what it holds is whole.")
            raise
