"""What the two kinds of iterator have in common."""

import abc
from collections.abc import Iterator
from typing import Any, Self

import jax
import numpy as np

from jaxagents._core.errors import PyTree, is_traced, mistake

END_FIX = "Ask has_next first, or pass check=False to get zeros."

_probe = jax.jit(lambda: 0)


def is_compiling(*values: Any) -> bool:
    """Whether work on `values` is being traced, even if they are concrete and closed over."""
    return is_traced(values) or is_traced(_probe())


def past_the_end(count: Any) -> str:
    """Words the error for one `get_next` too many."""
    return mistake("get_next", "another batch", f"the end of the data after {count}", END_FIX)


def require_single(position: Any, fix: str) -> None:
    """Refuses a stack of iterators."""
    if np.shape(position):
        found = f"a stack of shape {np.shape(position)}"
        raise ValueError(mistake("iterator", "one iterator", found, fix))


class DatasetIterator(abc.ABC):
    """A position in a sequence of batches, as a pytree."""

    @abc.abstractmethod
    def _has_next(self) -> jax.Array: ...

    @abc.abstractmethod
    def _get_next(self, check: bool) -> tuple[Self, PyTree]: ...

    def __iter__(self) -> Iterator[PyTree]:
        iterator = self
        while not is_compiling(more := iterator._has_next()):
            if not np.any(more):
                return
            iterator, batch = iterator._get_next(True)
            yield batch
        fix = "Call get_next in a jax.lax.scan or while_loop."
        raise TypeError(
            mistake("A for loop over an iterator is host only", "eager code", "a trace", fix)
        )
