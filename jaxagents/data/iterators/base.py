"""What the two kinds of iterator have in common."""

import abc
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import jax
import numpy as np

from jaxagents._core.errors import mistake
from jaxagents._core.unstable import is_compiling

Batch = TypeVar("Batch", covariant=True)

# A pytree of arrays that comes back in the same containers. A lone array matches the first half of
# `Array | Arrays`, which leaves `Arrays` at its default: NumPy goes in, and a JAX array comes out.
if TYPE_CHECKING:
    import typing_extensions

    Arrays = typing_extensions.TypeVar("Arrays", default=jax.Array)
else:
    Arrays = TypeVar("Arrays")


def require_eager(subject: str, fix: str, *values: Any) -> None:
    """Refuses to do `subject` under a trace."""
    if is_compiling(*values):
        raise TypeError(mistake(f"{subject} is host only", "eager code", "a trace", fix))


def past_the_end(count: Any) -> str:
    """Words the error for one `get_next` too many."""
    fix = "Ask has_next first, or pass check=False to get zeros."
    return mistake("get_next", "another batch", f"the end of the data after {count}", fix)


def lost_batches(subject: str) -> RuntimeError:
    """The error for reading on where a batch may have been lost."""
    return RuntimeError(f"{subject} was interrupted, so batches may be missing. Start it again.")


def never_cut_short(items: Iterator[Batch]) -> Iterator[Batch]:
    """Guards a generator, which after an exception would act as if its data had ended."""
    finished = False

    def run() -> Iterator[Batch]:
        nonlocal finished
        yield from items
        finished = True

    def check() -> Any:
        if not finished:
            raise lost_batches("This loop over the data")

    # `chain` runs in C, so there is no point between the two at which an interrupt can land.
    return itertools.chain(run(), iter(check, None))


def require_single(position: Any, fix: str) -> None:
    """Refuses a stack of iterators."""
    if np.shape(position):
        found = f"a stack of shape {np.shape(position)}"
        raise ValueError(mistake("iterator", "one iterator", found, fix))


class DatasetIterator(abc.ABC, Generic[Batch]):
    """A position in a sequence of batches, as `dataset_iterator` gives it.

    It is a pytree, and eagerly also a Python iterable: `for batch in iterator` works. The name is
    for annotations, such as `DatasetIterator[ja.Steps]`, whose parameter is the type of a batch.

    NumPy leaves come back as JAX arrays. A type checker knows that of a bare array, and types a
    flat dict of arrays as `dict[str, jax.Array]`, or as `Any` if their shapes or dtypes are `Any`.
    Any other tree keeps its declared type.

    Attributes:
        position: How many batches have been used: of a Python source since it was opened, and of
            an `ArrayDataset` in this epoch.
    """

    position: jax.Array

    @abc.abstractmethod
    def _has_next(self) -> jax.Array: ...

    @abc.abstractmethod
    def _get_next(self, check: bool) -> tuple[Self, Batch]: ...

    def __iter__(self) -> Iterator[Batch]:
        return never_cut_short(self._batches())

    def _batches(self) -> Iterator[Batch]:
        iterator, fix = self, "Call get_next in a jax.lax.scan or while_loop."
        while True:
            require_eager("A for loop over an iterator", fix, more := iterator._has_next())
            if not np.any(more):
                return
            iterator, batch = iterator._get_next(True)
            yield batch
