"""What the two kinds of iterator have in common."""

import abc
import itertools
from collections.abc import Iterator
from typing import Any, Self, TypeVar

import jax
import numpy as np

from jaxagents._core.errors import is_traced, mistake
from jaxagents._core.types import PyTree

END_FIX = "Ask has_next first, or pass check=False to get zeros."

_Item = TypeVar("_Item")
_probe = jax.jit(lambda: 0)


def is_compiling(*values: Any) -> bool:
    """Whether work on `values` is being traced, even if they are concrete and closed over."""
    return is_traced(values) or is_traced(_probe())


def past_the_end(count: Any) -> str:
    """Words the error for one `get_next` too many."""
    return mistake("get_next", "another batch", f"the end of the data after {count}", END_FIX)


def interrupted(subject: str) -> RuntimeError:
    """The error for reading on where a batch may have been lost."""
    return RuntimeError(f"{subject} was interrupted, so batches may be missing. Start it again.")


def never_cut_short(items: Iterator[_Item]) -> Iterator[_Item]:
    """Guards a generator, which after an exception would act as if its data had ended."""
    finished = False

    def run() -> Iterator[_Item]:
        nonlocal finished
        yield from items
        finished = True

    def check() -> Any:
        if not finished:
            raise interrupted("This loop over the data")

    # `chain` runs in C, so there is no point between the two at which an interrupt can land.
    return itertools.chain(run(), iter(check, None))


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
        return never_cut_short(self._batches())

    def _batches(self) -> Iterator[PyTree]:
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
