"""The three calls that iterate over any data, eagerly or compiled."""

from collections.abc import Iterable, Mapping
from typing import Any, overload

import jax

from jaxagents._core.errors import mistake
from jaxagents._core.types import Array
from jaxagents.data.iterators.array_dataset import ArrayDataset
from jaxagents.data.iterators.base import Arrays, Batch, DatasetIterator
from jaxagents.data.iterators.host import open_iterable
from jaxagents.history.steps import Steps


@overload
def dataset_iterator(
    dataset: Iterable[Mapping[str, Array]],
) -> DatasetIterator[dict[str, jax.Array]]: ...
@overload
def dataset_iterator(dataset: Iterable[Array | float | Arrays]) -> DatasetIterator[Arrays]: ...
def dataset_iterator(dataset: Iterable[Any]) -> DatasetIterator[Any]:
    """Returns an iterator at the first batch: a pytree for `get_next` and `has_next`.

    Over an `ArrayDataset` it is a pure value, which can be built under `jit`, mapped with `vmap`,
    saved with its data, and read again from an old position.

    Any other iterable is a *Python source*, which stays on the host:

    - Each position can be read once, so neither `vmap` nor `jax.checkpoint` can take a read.
    - The source is read one batch ahead, so that `has_next` knows the answer. The first is read
      now, which is host only. An empty source gives no shapes, so compiled `get_next` refuses it.
    - Compiled code fetches each batch by a host callback, and a compiled call that returns the
      iterator waits for its own result. Sources whose batches are alike share one program.
    - A source's error is raised when its batch is asked for: as it is eagerly, and as JAX's runtime
      error from compiled code.
    - Ctrl-C drops no batch silently. Reading on gives all the rest, or raises an error where one is
      missing. Then open the source again.
    - The source is released with the last iterator over it, so keep the iterator and not just its
      leaves.

    Args:
        dataset: An `ArrayDataset`, or an iterable of pytrees of one structure, shape and dtype.

    Raises:
        TypeError: `dataset` is a mapping, `Steps` or text, or is not iterable.

    Examples:
        >>> import jax
        >>> import jaxagents as ja
        >>> iterator = ja.dataset_iterator(n * n for n in range(5))
        >>> iterator, batches = jax.lax.scan(lambda it, _: ja.get_next(it), iterator, length=3)
        >>> batches.tolist(), [int(batch) for batch in iterator]
        ([0, 1, 4], [9, 16])
    """
    if isinstance(dataset, DatasetIterator):
        return dataset
    if isinstance(dataset, ArrayDataset):
        return dataset._start
    iterable = isinstance(dataset, Iterable) or hasattr(dataset, "__getitem__")
    if not iterable or isinstance(dataset, Mapping | Steps | str | bytes):
        expected = "an ArrayDataset or an iterable of batches"
        fix = "To batch a pytree of arrays, wrap it: ArrayDataset(tree, batch_size)."
        raise TypeError(mistake("dataset", expected, type(dataset).__name__, fix))
    return open_iterable(dataset)


def get_next(
    iterator: DatasetIterator[Batch], *, check: bool = True
) -> tuple[DatasetIterator[Batch], Batch]:
    """Reads one batch, eagerly or in compiled code.

    Args:
        iterator: From `dataset_iterator`, or from the last call.
        check: Whether reading past the end is an error. If False, it gives zeros. In compiled code
            the check needs a host callback, which slows dispatch and rules out `jax.export` and the
            persistent compilation cache. An `ArrayDataset` that repeats has no end to check.

    Returns:
        `(iterator, batch)`: the advanced iterator, and a pytree of JAX arrays.

    Raises:
        StopIteration: No batch is left. Compiled code raises JAX's runtime error, here and below.
        ValueError: A Python source was read twice at one position, its batch is unlike the first,
            or a 64-bit value does not fit while x64 is off.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> import jaxagents as ja
        >>> iterator = ja.dataset_iterator(ja.ArrayDataset(np.arange(4), 2))
        >>> iterator, first = ja.get_next(iterator)
        >>> iterator, second = jax.jit(ja.get_next)(iterator)
        >>> first.tolist(), second.tolist(), bool(ja.has_next(iterator))
        ([0, 1], [2, 3], False)
    """
    if not isinstance(check, bool):
        fix = "It decides what is compiled, so keep it static."
        raise TypeError(mistake("check", "True or False", type(check).__name__, fix))
    return _checked(iterator)._get_next(check)


def has_next(iterator: DatasetIterator[Any]) -> jax.Array:
    """Whether a batch is left, as a boolean scalar. It reads nothing and needs no callback.

    Args:
        iterator: From `dataset_iterator` or `get_next`.
    """
    return _checked(iterator)._has_next()


def _checked(iterator: DatasetIterator[Batch]) -> DatasetIterator[Batch]:
    if not isinstance(iterator, DatasetIterator):
        fix = "Start with dataset_iterator(dataset), then `iterator, batch = get_next(iterator)`."
        raise TypeError(mistake("iterator", "a dataset iterator", type(iterator).__name__, fix))
    return iterator
