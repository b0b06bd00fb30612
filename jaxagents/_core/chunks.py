"""Working through a NumPy array some rows at a time, since a memory map may outgrow memory."""

import mmap
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_CHUNK_BYTES = 2**23


def is_mapped(x: Any) -> bool:
    """Whether `x` is a memory map, or a view of one."""
    while isinstance(x, np.ndarray):
        x = x.base
    return isinstance(x, mmap.mmap)


def chunks(like: np.ndarray, size: int) -> Iterator[slice]:
    """Cuts `size` rows, each as large as one of `like`, into stretches of a few megabytes."""
    step = max(_CHUNK_BYTES // max(like[:1].nbytes, 1), 1)
    return (slice(start, min(start + step, size)) for start in range(0, size, step))


def build(like: np.ndarray, size: int, make: Callable[[slice], Any]) -> np.ndarray:
    """`size` rows from `make(stretch)`. They go to a scratch file if `like` is mapped."""
    if not (is_mapped(like) and size and like.size):
        return make(slice(0, size))
    with tempfile.TemporaryFile() as file:
        for stretch in chunks(like, size):
            # A full disk raises an error here. Writing through a map, it would kill the process.
            file.write((rows := make(stretch)).tobytes())
        file.flush()
        return np.asarray(np.memmap(file, rows.dtype, "r", shape=(size, *rows.shape[1:])))


def take(x: np.ndarray, rows: np.ndarray | None) -> np.ndarray:
    """`x[rows]`, where None stands for all. A memory map gives a memory map."""
    return x if rows is None else build(x, len(rows), lambda stretch: x[rows[stretch]])
