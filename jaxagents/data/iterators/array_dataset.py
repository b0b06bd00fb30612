"""Batches of arrays that are already in memory, with an iterator that is a pure value."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Generic, Literal, Self, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp

from jaxagents._core.draws import as_key
from jaxagents._core.errors import fail_if, is_traced, mistake, static_int
from jaxagents._core.pytrees import STATIC, pytree
from jaxagents._core.rows import mask
from jaxagents._core.types import Array, PyTree
from jaxagents.data.iterators.base import (
    Arrays,
    Batch,
    DatasetIterator,
    past_the_end,
    require_single,
)
from jaxagents.data.iterators.shuffling import movable_rows, permutation
from jaxagents.history.fields import own


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Empty:
    """Stands for a leaf of size zero, which Orbax cannot save."""

    row_shape: tuple[int, ...]
    dtype: Any


@dataclasses.dataclass(frozen=True)
class _Plan:
    """How the rows are cut into batches."""

    size: int
    batch_size: int
    repeat: bool
    drop_remainder: bool
    key_impl: Any

    @property
    def num_batches(self) -> int:
        whole, remainder = divmod(self.size, self.batch_size)
        return whole + (remainder > 0 and not self.drop_remainder)


@pytree
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ArrayIterator(DatasetIterator[Any]):
    """The data, and a position in it."""

    data: PyTree
    position: jax.Array  # batches read in this epoch
    order: jax.Array | None  # this epoch's permutation
    key_data: jax.Array | None  # for the next epoch; raw, so that any checkpointer can save it
    plan: _Plan = dataclasses.field(metadata=STATIC)

    def __repr__(self) -> str:
        return f"ArrayIterator(position={self.position}, num_batches={self.plan.num_batches})"

    def _has_next(self) -> jax.Array:
        return (jnp.asarray(self.position) < self.plan.num_batches) | self.plan.repeat

    def _get_next(self, check: bool) -> tuple[Self, PyTree]:
        require_single(self.position, "Advance them with jax.vmap(get_next).")
        plan, cursor = self.plan, (self.position, self.order, self.key_data)
        at_end = jnp.asarray(self.position) >= plan.num_batches
        if not is_traced(at_end):
            if at_end and plan.repeat:
                cursor = _new_epoch(plan, *cursor)
            elif at_end and check:
                raise StopIteration(past_the_end(plan.num_batches))
        elif plan.repeat:
            # Runs once or not at all. Under `vmap` a `cond` would shuffle at every step.
            cursor = jax.lax.while_loop(
                lambda cursor: cursor[0] >= plan.num_batches,
                lambda cursor: _new_epoch(plan, *cursor),
                cursor,
            )
        elif check:
            fail_if(at_end, lambda: past_the_end(plan.num_batches))
        position, order, key_data = cursor
        # The data stays out of the jitted call's results, where it would be copied.
        position, batch = _read(plan, self.data, position, order)
        return dataclasses.replace(self, position=position, order=order, key_data=key_data), batch


@functools.partial(jax.jit, static_argnums=0)
def _new_epoch(plan: _Plan, position: Any, order: Any, key_data: Any) -> tuple[Any, Any, Any]:
    if key_data is not None:
        key, order_key = jax.random.split(jax.random.wrap_key_data(key_data, impl=plan.key_impl))
        order, key_data = permutation(order_key, plan.size), jax.random.key_data(key)
    return jnp.zeros_like(position), order, key_data


@functools.partial(jax.jit, static_argnums=0)
def _read(plan: _Plan, data: PyTree, position: Any, order: Any) -> tuple[jax.Array, PyTree]:
    rows = position * plan.batch_size + jnp.arange(plan.batch_size, dtype=jnp.int32)
    valid = rows < min(plan.size, plan.num_batches * plan.batch_size)
    if order is not None:
        rows = jnp.take(order, rows, mode="clip")

    def take(leaf: Any) -> jax.Array:
        if isinstance(leaf, _Empty):
            return jnp.zeros((plan.batch_size, *leaf.row_shape), leaf.dtype)
        return jnp.take(leaf, rows, axis=0, mode="clip")

    batch = jax.tree.map(take, data, is_leaf=lambda leaf: isinstance(leaf, _Empty))
    if not (plan.repeat and plan.drop_remainder):
        batch = mask(valid, batch)
    position = jnp.minimum(position + 1, plan.num_batches)
    return position, batch if plan.drop_remainder else (batch, valid)


# `ArrayDataset`'s options, for type checkers: `drop_remainder` decides the type of a batch.
class _Options(TypedDict, total=False):
    shuffle_key: Array | None
    repeat: bool


class _Whole(_Options, total=False):
    drop_remainder: Literal[True]


class _Padded(_Options):
    drop_remainder: Literal[False]


@pytree
class ArrayDataset(Generic[Batch]):
    """Cuts a pytree of arrays into batches along their first axis, on the device.

    Loop over it, or read it in compiled code with `dataset_iterator`. It is a pytree itself. Rows
    move and are shuffled as in `minibatches`.

    Args:
        tree: Leaves of shape `[N, ...]`. A batch has leaves of shape `[batch_size, ...]`.
        batch_size: The rows in a batch.
        shuffle_key: Gives each epoch a fresh random order. Without it rows keep their order.
        repeat: Whether epochs follow each other for ever. No batch spans two.
        drop_remainder: Whether to leave out the rows that fill no whole batch. If False, each
            batch is a pair `(tree, valid)`, and an epoch's last one is padded with zeros.

    Raises:
        ValueError: The leaves differ in length, or `repeat` has no batch to repeat.

    Examples:
        >>> import numpy as np
        >>> import jaxagents as ja
        >>> for batch, valid in ja.ArrayDataset(np.arange(1, 6), 3, drop_remainder=False):
        ...     print(batch, valid)
        [1 2 3] [ True  True  True]
        [4 5 0] [ True  True False]
    """

    _child_names = ("_start",)

    @overload
    def __init__(
        self: "ArrayDataset[dict[str, jax.Array]]",
        tree: Mapping[str, Array],
        batch_size: int,
        **options: Unpack[_Whole],
    ) -> None: ...
    @overload
    def __init__(
        self: "ArrayDataset[Arrays]",
        tree: Array | Arrays,
        batch_size: int,
        **options: Unpack[_Whole],
    ) -> None: ...
    @overload
    def __init__(
        self: "ArrayDataset[tuple[dict[str, jax.Array], jax.Array]]",
        tree: Mapping[str, Array],
        batch_size: int,
        **options: Unpack[_Padded],
    ) -> None: ...
    @overload
    def __init__(
        self: "ArrayDataset[tuple[Arrays, jax.Array]]",
        tree: Array | Arrays,
        batch_size: int,
        **options: Unpack[_Padded],
    ) -> None: ...
    @overload
    def __init__(
        self: "ArrayDataset[Any]",
        tree: PyTree,
        batch_size: int,
        *,
        drop_remainder: bool,
        **options: Unpack[_Options],
    ) -> None: ...
    def __init__(
        self,
        tree: PyTree,
        batch_size: int,
        *,
        shuffle_key: Array | None = None,
        repeat: bool = False,
        drop_remainder: bool = True,
    ) -> None:
        tree, size = movable_rows(tree, 0)
        key = None if shuffle_key is None else as_key(shuffle_key, "shuffle_key")
        plan = _Plan(
            size=size,
            batch_size=static_int(batch_size, "batch_size", minimum=1),
            repeat=bool(repeat),
            drop_remainder=bool(drop_remainder),
            key_impl=None if key is None else jax.random.key_impl(key),
        )
        if plan.repeat and not plan.num_batches:
            expected = f"enough rows to repeat a batch of {plan.batch_size}"
            fix = "Add rows, lower batch_size or pass drop_remainder=False."
            raise ValueError(mistake("tree", expected, plan.size, fix))
        # On a CPU, JAX may share the memory of a NumPy array that its owner goes on to refill.
        data = jax.tree.map(
            lambda x: jnp.asarray(own(x)) if x.size else _Empty(x.shape[1:], x.dtype), tree
        )
        key_data = jax.random.key_data(key) if key is not None and plan.size else None
        position, order, key_data = _new_epoch(plan, jnp.int32(0), None, key_data)
        self._start = ArrayIterator(data, position, order, key_data, plan)

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._start)

    def __repr__(self) -> str:
        plan = self._start.plan
        return f"ArrayDataset({plan.size} rows, batch_size={plan.batch_size}, repeat={plan.repeat})"

    def _flatten(self) -> tuple[tuple[ArrayIterator], None]:
        return (self._start,), None

    @classmethod
    def _unflatten(cls, _: None, children: Iterable[ArrayIterator]) -> Self:
        dataset = object.__new__(cls)
        (dataset._start,) = children
        return dataset
