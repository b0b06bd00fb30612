"""Laying whole runs end to end in few, full lanes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Self, Unpack

import jax
import jax.numpy as jnp
from jax import lax

from jaxagents._core.checks import check_shape
from jaxagents._core.devices import on_any_mesh
from jaxagents._core.errors import fail_if, mistake, require_concrete, static_int
from jaxagents._core.pytrees import pytree
from jaxagents._core.rows import put_rows, take_rows
from jaxagents._core.runs import Flags
from jaxagents._core.types import Tree
from jaxagents.history.fields import FIELDS
from jaxagents.history.packed_order import Order, packed_order
from jaxagents.history.steps import Changes, Steps, checked_steps, flags_of, movable, with_flags

_UNROLL = 4  # Unrolling the loop in `_first_fit` halves the kernels that an accelerator launches.


@pytree
class Lanes(Steps):
    """The `[length, num_lanes]` steps that `to_lanes` gives, which know where each row came from.

    It has all the members of `Steps` too. A slice of it is plain `Steps`.
    """

    _source: jax.Array
    _shape: tuple[int, ...]
    _child_names = (*FIELDS, "_source")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(mistake("Lanes", "ones from to_lanes", "a direct call", "Build ja.Steps."))

    @property
    def segment_ids(self) -> jax.Array:
        """`[length, num_lanes]`: each lane's runs numbered from 1, and 0 for padding.

        It is for attention kernels that take ids in place of a mask.
        """
        return jnp.where(self.valid, jnp.cumsum(self.starts, 0), 0)

    def pack(self, tree: Tree) -> Tree:
        """Moves per-step values into these lanes.

        Args:
            tree: A pytree that leads with the original steps' `[T]` or `[T, B]`.

        Returns:
            `[length, num_lanes, ...]` leaves, with zeros in the padding.
        """
        tree = movable(tree, self._shape, "the original steps")
        return take_rows(tree, self._shape, self._source, self.valid)

    def unpack(self, tree: Tree) -> Tree:
        """The reverse of `pack`.

        Args:
            tree: A pytree that leads with `[length, num_lanes]`, such as a network's outputs.

        Returns:
            Leaves in the original layout, with zeros in the rows that were invalid or left out.
        """
        tree = movable(tree, self._source.shape, "the lanes")
        return put_rows(tree, self._shape, self._source, self.valid)

    def replace(self, **fields: Unpack[Changes]) -> Self:
        lanes = super().replace(**fields)
        check_shape(lanes.terminated, "terminated", self._source.shape, "the lanes")
        return lanes

    def _flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        return (*super()._flatten()[0], self._source), (self._shape,)

    @classmethod
    def _unflatten(cls, static: Any, children: Iterable[Any]) -> Self:
        return cls._unchecked(zip((*cls._child_names, "_shape"), (*children, *static), strict=True))


def to_lanes(
    steps: Steps, *, length: int, num_lanes: int | None = None, check: bool = True
) -> Lanes:
    """Lays whole runs end to end in a few full lanes, so that a network meets little padding.

    The longest run goes first, each into the first lane with room. That takes a sequential step for
    each run length up to `length / 2`, however many runs there are.

    The last row of each interrupted run is marked truncated. `is_first` stays the true start of an
    episode, so where runs may start in mid-episode, reset a cell on `lanes.starts`.

    Args:
        steps: `[T]` or `[T, B]`.
        length: The rows in each lane.
        num_lanes: By default as many as it takes, which is host only.
        check: Whether a run that does not fit is an error, which costs compiled code a host
            callback. With False, such runs are left out whole.

    Returns:
        `[length, num_lanes]` steps, padded with invalid rows.

    Raises:
        ValueError: A run does not fit. Compiled code raises JAX's runtime error instead.

    Examples:
        >>> import jaxagents as ja
        >>> steps = ja.Steps.from_flat(None, None, [1, 2, 3, 4, 5, 6], lengths=[1, 3, 2])
        >>> ja.to_lanes(steps, length=3).reward.T.tolist()
        [[2, 3, 4], [5, 6, 1]]
    """
    return fit_into_lanes(checked_steps(steps), length, num_lanes, check)


def fit_into_lanes(steps: Steps, length: int, num_lanes: int | None, check: bool) -> Lanes:
    """`to_lanes`, for steps that need no checking."""
    length, order = static_int(length, "length", 1), _order(flags_of(steps))
    if num_lanes is None:
        require_concrete(order, "to_lanes without num_lanes", "Pass num_lanes.")
        # First fit leaves at most one lane half empty, so this many lanes are always enough.
        source, valid = _first_fit(order, length, 2 * steps.valid.size // length + 1)
        source, valid = (x[:, : int(valid[0].sum())] for x in (source, valid))
    else:
        source, valid = _first_fit(order, length, static_int(num_lanes, "num_lanes", 1))
    if check and steps.valid.size:
        facts = ((order.batch_sizes > 0).sum(), order.source[0], order.num_steps, valid.sum())
        fail_if(facts[-1] < order.num_steps, partial(_describe, steps.shape, length), *facts)
    return _move(steps, source, valid)


def _describe(shape: Sequence[int], length: int, *facts: Any) -> str:
    longest, start, total, placed = map(int, facts)
    fix = "or pass check=False to leave out the runs that don't fit."
    if longest > length:
        row, lane = divmod(start, math.prod(shape[1:]))
        subject = f"the episode from row {row} of lane {lane}"
        return mistake(subject, f"at most length={length} steps", longest, f"Raise length, {fix}")
    return mistake("num_lanes", f"room for {total} steps", f"room for {placed}", f"Raise it, {fix}")


@jax.jit
@on_any_mesh
def _order(flags: Flags) -> Order:
    return packed_order(flags.valid, flags.goes_on, "auto")


@jax.jit
@on_any_mesh
def _move(steps: Steps, source: jax.Array, valid: jax.Array) -> Lanes:
    shape = steps.shape
    moved = take_rows(with_flags(steps, flags_of(steps).with_ends_marked()), shape, source, valid)
    return Lanes._unchecked(vars(moved) | {"_source": source, "_shape": shape})


@partial(jax.jit, static_argnums=(1, 2))
@on_any_mesh
def _first_fit(order: Order, length: int, num_lanes: int) -> tuple[jax.Array, jax.Array]:
    """`[length, num_lanes]`: the source row of each row of the lanes, and which are used.

    The longest run goes first, each into the first lane with room. Each choice depends on those
    before it, so this is a loop, and it is kept short. Runs of one length fill the lanes in turn,
    so they take one step together. Runs of more than half a lane cannot share one, so they take no
    step at all: the `i`th of them opens lane `i`.
    """
    if order.source.size == 0:
        return jnp.zeros((length, num_lanes), jnp.int32), jnp.zeros((length, num_lanes), bool)
    time, lane = jnp.indices((length, num_lanes), jnp.int32)
    # `longer[n]` counts the runs of over `n` steps, so it is the first rank of length `n`.
    longer = jnp.pad(order.batch_sizes, (0, length))[: length + 1]
    half = min(length // 2, len(order.batch_sizes))
    opener = longer[length] + lane[0]  # The rank of the run that would open each lane.
    used = (longer[:length, None] > opener[None]).sum(0, dtype=jnp.int32)
    used = jnp.where(used > half, used, 0)

    def place(used: jax.Array, group: Any) -> tuple[jax.Array, Any]:
        """Places all runs of one `size`. Gives the row and the rank of the first in each lane."""
        size, count, rank = group
        room = lax.div(length - used, size)
        earlier = lax.cumsum(room) - room
        taken = jnp.clip(count - earlier, 0, room)
        return used + taken * size, (jnp.where(taken > 0, used, length), rank + earlier)

    sizes = jnp.arange(half, 0, -1, dtype=jnp.int32)
    groups = (sizes, -jnp.diff(longer[: half + 1])[::-1], longer[half:0:-1])
    used, (offsets, ranks) = lax.scan(place, used, groups, unroll=_UNROLL)

    # A group is a lane's runs of one length. Group 0 is the run that opened it, if any did.
    blank = jnp.zeros_like(used, shape=time.shape)
    group = lax.cummax(blank.at[offsets, lane[:half]].set(time[:half] + 1, mode="drop"))
    offsets, ranks = jnp.pad(offsets, [(1, 0), (0, 0)]), jnp.concatenate([opener[None], ranks])
    size = jnp.where(group == 0, length, half + 1 - group)
    run, position = jnp.divmod(time - offsets[group, lane], size)
    stride = order.source.size // len(order.batch_sizes)
    return order.source[ranks[group, lane] + run] + position * stride, time < used[None]
