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

    Over an `ArrayDataset` it is a pure value, which can be built under `jit`, mapped, saved and
    replayed. Over any other iterable of equally shaped pytrees it is single-use: the first batch
    is read now, and compiled code fetches the rest from the host, one at a time.

    Examples:
        >>> def step(iterator, _):
        ...     return get_next(iterator)
        >>> iterator = dataset_iterator(n * n for n in range(5))
        >>> iterator, batches = jax.lax.scan(step, iterator, length=3)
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
    """Returns the advanced iterator, and the batch.

    Past the end it raises `StopIteration` eagerly, and JAX's runtime error when compiled. That
    error needs a host callback; `check=False` leaves it out, and gives a batch of zeros instead.

    Examples:
        >>> import numpy as np
        >>> iterator = dataset_iterator(ArrayDataset(np.arange(4), 2))
        >>> iterator, first = get_next(iterator)
        >>> iterator, second = jax.jit(get_next)(iterator)
        >>> first.tolist(), second.tolist(), bool(has_next(iterator))
        ([0, 1], [2, 3], False)
    """
    if not isinstance(check, bool):
        fix = "It decides what is compiled, so keep it static."
        raise TypeError(mistake("check", "True or False", type(check).__name__, fix))
    return _checked(iterator)._get_next(check)


def has_next(iterator: DatasetIterator[Any]) -> jax.Array:
    """Whether a batch is left, as a boolean scalar. It reads nothing and needs no callback."""
    return _checked(iterator)._has_next()


def _checked(iterator: DatasetIterator[Batch]) -> DatasetIterator[Batch]:
    if not isinstance(iterator, DatasetIterator):
        fix = "Start with dataset_iterator(dataset), then `iterator, batch = get_next(iterator)`."
        raise TypeError(mistake("iterator", "a dataset iterator", type(iterator).__name__, fix))
    return iterator
