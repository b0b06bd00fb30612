"""Working through a NumPy array some rows at a time, since a memory map may outgrow memory."""

import mmap
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxagents._core.types import PyTree

_CHUNK_BYTES = 2**23


def _map_of(x: Any) -> Any:
    while isinstance(x, np.ndarray) and not isinstance(x.base, mmap.mmap):
        x = x.base
    return x if isinstance(x, np.memmap) else None


def is_mapped(x: Any) -> bool:
    """Whether `x` is a memory map, or a view of one."""
    return _map_of(x) is not None


def release(tree: PyTree) -> None:
    """Hands the pages of mapped files back to the system's cache, which may then reuse them."""
    for whole in map(_map_of, jax.tree.leaves(tree)):
        # A copy-on-write map would lose its changes.
        if whole is not None and whole.mode != "c" and hasattr(whole.base, "madvise"):
            whole.base.madvise(mmap.MADV_DONTNEED)


def chunks(like: np.ndarray, size: int, *others: np.ndarray) -> Iterator[slice]:
    """Cuts `size` rows like those of `like` into a few megabytes each, releasing as it goes."""
    step = max(_CHUNK_BYTES // max(like[:1].nbytes, 1), 1)
    for start in range(0, size, step):
        yield slice(start, min(start + step, size))
        release((like, others))


def build(like: np.ndarray, size: int, make: Callable[[slice], Any]) -> np.ndarray:
    """An array of `size` rows, where `make(rows)` gives any slice of it.

    If `like` is a memory map, so is the result: it is written to a scratch file, chunk by chunk.
    """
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
