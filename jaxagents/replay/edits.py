"""Changing what a buffer holds, through the indices of a sample: priorities and extras."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.arrays import as_real, namespace
from jaxagents._core.checks import check_leading, check_like, check_shape
from jaxagents._core.errors import mistake, static_int
from jaxagents._core.types import ArrayLike, PyTree
from jaxagents.replay import index
from jaxagents.replay.index import Handles, ReplayState
from jaxagents.replay.priorities import Priorities, as_float32, is_priority


def as_priorities(state: ReplayState, given: ArrayLike, shape: tuple[int, ...], like: str) -> Any:
    _require_priorities(state)
    priorities = as_real(given, "priorities")
    check_shape(priorities, "priorities", shape, like)
    return priorities


def priorities_for(state: ReplayState, handles: Handles, given: ArrayLike) -> Any:
    """Checks a call of `set_priorities`."""
    _require_priorities(state)
    index.check_handles(handles)
    return as_priorities(state, given, handles.lane.shape, "the sampled windows")


def _require_priorities(state: ReplayState) -> None:
    if state.priorities is None:
        fix = "Pass one to ReplayBuffer to sample by priority."
        raise ValueError(mistake("priorities", "a priority_exponent", None, fix))


def new_priorities(
    state: ReplayState, handles: Handles, priorities: Any, exponent: float
) -> Priorities:
    """The tree after `set_priorities`."""
    assert state.priorities is not None  # For mypy.
    # A transition is unusable once its earlier frames are overwritten. A priority of zero stops it
    # from being drawn again.
    priorities = namespace(state.marks).where(handles.usable > 0, as_float32(priorities), 0).ravel()
    slots = index.slots_of(state, index.drawn_rows(state, handles))
    keep = (slots != state.spare) & is_priority(priorities)
    return state.priorities.set(slots, priorities, keep, exponent)


def check_extras(
    state: ReplayState, handles: Handles, extras: PyTree, before: int | None, cross: bool | None
) -> int:
    """Checks a call of `set_extras`, and gives how many rows of `extras` come before the starts."""
    index.check_handles(handles)
    if cross is not None and bool(cross) != (handles.shift is not None):
        expected = f"{not cross}, as when drawn"
        raise ValueError(mistake("cross_episodes", expected, cross, "Leave it out."))
    if "extras" not in state.data:
        fix = "Give the example for init some, if only zeros."
        raise ValueError(mistake("set_extras", "a buffer that holds extras", "none in it", fix))
    shape = next(map(np.shape, jax.tree.leaves(extras)), ())
    rows = shape[0] if shape[1:2] == handles.lane.shape else 0
    # `extras` may cover only the windows' first rows. But if rows were drawn before the starts, a
    # short one could as well begin at the starts, so the caller must then pass `before`.
    fewest = handles.length if before is None and handles.before else 1
    before = handles.before if before is None else static_int(before, "before")
    if before > handles.before or not fewest <= rows - before <= handles.length:
        drawn = f"[{handles.before} + {handles.length}, {handles.lane.size}, ...]"
        fix = "For transitions, pass x[None]. To skip the rows before the starts, pass before=0."
        found = f"shape {shape}, with before={before}"
        raise ValueError(mistake("extras", f"{drawn} values, like the windows", found, fix))
    check_leading(extras, "extras", shape[:2], "its first leaf")
    stored = _part_like(state.data["extras"], extras)
    check_like(extras, "extras", stored, "the example given to init", 2)
    return before


def new_extras(state: ReplayState, handles: Handles, extras: PyTree, before: int) -> PyTree:
    """The stored arrays that `extras` has values for, after `set_extras`."""
    xp, total = namespace(state.marks), len(jax.tree.leaves(extras)[0])
    slots, marks = index.around(state, index.start_rows(state, handles), before, total - before)
    offsets = xp.arange(-before, total - before, dtype=np.int32)[:, None]
    wanted = (slots != state.spare) & (offsets < handles.usable[None])
    if before and handles.shift is None:  # If a start is gone, so are the rows before it.
        wanted &= (offsets >= 0) | index.same_run(marks, marks[before][None])
    # Window after window, since NumPy keeps the last of several values for one slot.
    targets = xp.where(wanted, slots, state.marks.size).T
    if xp is jnp:
        targets = _last_of_each(targets.ravel(), state.marks.size).reshape(targets.shape)
    extras = jax.tree.map(lambda x: x.swapaxes(0, 1), extras)
    return index.put(_part_like(state.data["extras"], extras), targets, extras)


def _last_of_each(slots: jax.Array, skipped: int) -> jax.Array:
    """A scatter leaves the order of duplicates open, so all but the last become `skipped`."""
    ranked, order = jax.lax.sort_key_val(slots, jnp.arange(len(slots), dtype=jnp.int32))
    repeated = jnp.zeros_like(slots, bool).at[order[:-1]].set(ranked[:-1] == ranked[1:])
    return jnp.where(repeated, skipped, slots)


def _part_like(stored: PyTree, given: PyTree) -> PyTree:
    """`stored`, with only those keys of its dicts that `given` has."""
    if isinstance(stored, dict) and isinstance(given, dict):
        part = given.copy()  # Of the same kind of dict.
        part.clear()
        part.update((key, _part_like(stored[key], x)) for key, x in given.items() if key in stored)
        return part
    return stored


def with_part(stored: PyTree, part: PyTree) -> PyTree:
    """`stored`, with the arrays that `new_extras` gave."""
    if isinstance(stored, dict) and isinstance(part, dict):
        whole = stored.copy()
        whole.update((key, with_part(stored[key], x)) for key, x in part.items())
        return whole
    return part
