"""Changing what a buffer holds, through the indices of a sample: priorities and extras."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.checks import check_leading, check_like, check_shape
from jaxagents._core.errors import mistake
from jaxagents._core.types import PyTree
from jaxagents.replay import index
from jaxagents.replay.index import Indices, ShiftedIndices
from jaxagents.replay.priorities import Priorities, is_priority
from jaxagents.replay.ring import ReplayState, unpacked
from jaxagents.replay.storage import put_rows


def new_priorities(
    state: ReplayState, indices: Indices | ShiftedIndices, priorities: jax.Array, exponent: float
) -> Priorities:
    """The tree after `set_priorities`."""
    check_shape(priorities, "priorities", indices.slot.shape, "the sampled windows")
    priorities = jax.lax.stop_gradient(priorities).astype(jnp.float32).ravel()
    # A row without its earlier frames will never have them again, so it is not drawn again.
    priorities = jnp.where(indices.slot.ravel() < 0, 0, priorities)
    slots = index.slots_of(state, index.drawn_rows(state, indices)).astype(jnp.int32)
    assert state.priorities is not None  # For mypy.
    keep = (slots != state.rows) & is_priority(priorities)
    return state.priorities.set(slots, priorities, keep, exponent)


def extras_length(stored: PyTree, indices: Any, extras: PyTree, before: int, cross: bool) -> int:
    """Checks a call of `set_extras`, and gives the `length` of its windows."""
    index.check_indices(indices)
    if cross != isinstance(indices, ShiftedIndices):
        fix = "Pass the same to set_extras."
        raise ValueError(mistake("cross_episodes", f"{not cross}, as when drawn", cross, fix))
    if stored is None:
        fix = "Give the example for init some, if only zeros."
        raise ValueError(mistake("set_extras", "a buffer that holds extras", "none in it", fix))
    shape = next(map(np.shape, jax.tree.leaves(extras)), ())
    if len(shape) < 2 or shape[0] <= before or shape[1:2] != indices.slot.shape:
        expected = f"[{before} + length, {indices.slot.size}, ...] values, like the windows"
        fix = "Pass the `before` that they were drawn with. For transitions, pass x[None]."
        raise ValueError(mistake("extras", expected, f"shape {shape}", fix))
    check_leading(extras, "extras", shape[:2], "its first leaf")
    check_like(extras, "extras", part_like(stored, extras), "the example given to init", 2)
    return shape[0] - before


def extras_targets(state: ReplayState, indices: Any, before: int, length: int) -> jax.Array:
    """Where each row of the windows goes: past the end, if it is to be skipped."""
    slots, bits = index.around(state, index.starts_of(state, indices), before, length)
    if isinstance(indices, ShiftedIndices):
        wanted = unpacked(bits)["valid"]
    else:
        offsets = jnp.arange(-before, length, dtype=jnp.int32)[:, None]
        was_there = offsets < index.rows_to_head(state, indices).astype(jnp.int32)[None]
        wanted = index.in_run(bits, before) & was_there
    # A scatter leaves the order of duplicates open, so all but the last window's are dropped.
    targets = jnp.where(wanted, slots, state.flags.size).T.ravel()
    ranked, order = jax.lax.sort_key_val(targets, jnp.arange(len(targets), dtype=jnp.int32))
    repeated = jnp.zeros_like(targets, bool).at[order[:-1]].set(ranked[:-1] == ranked[1:])
    return jnp.where(repeated, state.flags.size, targets).reshape(slots.shape[::-1]).T


def put_extras(part: PyTree, extras: PyTree, targets: Any) -> PyTree:
    return jax.tree.map(lambda x, new: put_rows(x, targets, new), part, extras)


def part_like(stored: PyTree, given: PyTree) -> PyTree:
    """`stored`, with only those keys of its dicts that `given` has."""
    if isinstance(stored, dict) and isinstance(given, dict):
        part = given.copy()  # Of the same kind of dict.
        part.clear()
        part.update((key, part_like(stored[key], x)) for key, x in given.items() if key in stored)
        return part
    return stored


def with_part(stored: PyTree, part: PyTree) -> PyTree:
    """The reverse of `part_like`."""
    if isinstance(stored, dict) and isinstance(part, dict):
        whole = stored.copy()
        whole.update((key, with_part(stored[key], x)) for key, x in part.items())
        return whole
    return part
