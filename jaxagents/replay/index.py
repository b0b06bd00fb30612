"""A replay's state, and finding rows in it.

Each lane is a ring of valid steps, back to back. A row is named by its lane and its age: how many
of that lane's steps are newer. Ages are unsigned, so that one comparison rules out both the rows
that are gone and those still to come.

All of this works on NumPy arrays too, where writes change the arrays in place.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.arrays import namespace
from jaxagents._core.errors import mistake
from jaxagents._core.pytrees import STATIC, pytree
from jaxagents._core.types import PyTree
from jaxagents.history.fields import Fields
from jaxagents.replay.priorities import Priorities

# A step's mark is a uint32. Its low bits are these flags, and the rest count its lane's runs.
# cut: an invalid row came next, or a step that did not go on from this one.
# follows: an actor's stack of frames went on from the step before into this one.
BITS = ("terminated", "truncated", "is_first", "cut", "follows", "valid")
# Run numbers wrap, so they only tell apart the runs of steps that are closer than this.
MOST_RUNS = 2 ** (32 - len(BITS))
# An age so great that no window from it reaches a row that is held.
GONE = np.uint32(2**31)


class Heads(NamedTuple):
    """Where each lane stands. Every leaf leads with `[lanes]`."""

    row: Any  # The row to write next.
    held: Any  # How many steps it holds.
    written: Any  # Steps ever written, modulo 2**32.
    mark: Any  # The mark of its newest step.
    successor: PyTree  # The `next_observation` of the last row added; zeros if that was invalid.
    place: Any  # The next free place in the ring of shared observations, or None without one.


@pytree
@dataclasses.dataclass(frozen=True)
class ReplayState:
    """The steps and priorities that a `ReplayBuffer` holds, as an opaque pytree.

    The name is for annotations. Make a state with the buffer's `init` or `load`, read it with
    `to_steps`, and save it with Orbax.
    """

    # Arrays are lane-major, so that a window is contiguous: a slot is `lane * (rows + 1) + row`.
    # Each lane ends in a spare row of zeros. Padding is read from the first lane's.
    #
    # Shared observations are a ring of their own, in which each step has a place. Its successor is
    # in the next place, where the next step of the run starts too if it has the same bits. A step
    # is held for as long as its observation is.
    data: Fields  # [lanes, rows + 1, ...]
    marks: Any  # [lanes, rows + 1]
    places: Any  # [lanes, rows + 1], or None unless observations are shared
    heads: Heads
    priorities: Priorities | None

    @property
    def rows(self) -> int:
        return self.marks.shape[1] - 1

    @property
    def spare(self) -> int:
        """The slot that padding is read from."""
        return self.rows

    @property
    def is_shared(self) -> bool:
        return self.places is not None

    def size(self) -> Any:
        return self.heads.held.sum(dtype=np.int32)


class Rows(NamedTuple):
    lane: Any
    age: Any


@pytree
@dataclasses.dataclass(frozen=True)
class Handles:
    """Opaque. What a draw's `indices` are: one entry a window, to find its rows again later."""

    lane: Any  # Of the drawn step, or -1 if none was drawn.
    stamp: Any  # How many steps its lane had written before it.
    usable: Any  # How many valid rows the window had, from its start on.
    shift: Any  # Across episodes, how much older than the drawn step the start is. Otherwise None.
    before: int = dataclasses.field(metadata=STATIC)
    length: int = dataclasses.field(metadata=STATIC)


def check_handles(indices: Any) -> None:
    if not isinstance(indices, Handles):
        fix = "Pass sample.indices."
        raise TypeError(mistake("indices", "those of a sample", type(indices).__name__, fix))


def handles_of(
    state: ReplayState, drawn: Rows, usable: Any, before: int, length: int, shift: Any = None
) -> Handles:
    lane = jnp.where(drawn.age == GONE, -1, drawn.lane.astype(jnp.int32))
    stamp = get(state.heads.written, drawn.lane) - 1 - drawn.age
    return Handles(lane, stamp, usable.astype(jnp.int32), shift, before, length)


def drawn_rows(state: ReplayState, handles: Handles) -> Rows:
    """The lane and present age of each step that was drawn, as vectors."""
    xp, lane = namespace(state.marks), handles.lane.ravel()
    exists = (lane >= 0) & (lane < len(state.marks))
    lane = xp.where(exists, lane, 0).astype(np.uint32)
    age = get(state.heads.written, lane) - 1 - handles.stamp.ravel()
    return Rows(lane, xp.where(exists, xp.minimum(age, GONE), GONE))


def start_rows(state: ReplayState, handles: Handles) -> Rows:
    """The same for the windows' starts. A window that could not be used is `GONE`."""
    lane, age = drawn_rows(state, handles)
    if handles.shift is not None:
        age = age + handles.shift.ravel().astype(np.uint32)
    return Rows(lane, namespace(age).where(handles.usable.ravel() > 0, age, GONE))


def slots_of(state: ReplayState, rows: Rows) -> Any:
    """Where the rows are kept. Those that are not held give the spare slot."""
    xp = namespace(state.marks)
    head, held = (get(x, rows.lane).astype(np.uint32) for x in (state.heads.row, state.heads.held))
    row = head - 1 - rows.age
    # A row below zero has wrapped to near 2**32, and adding `rows` takes it around the ring.
    row = xp.minimum(row, row + state.rows)
    return xp.where(rows.age < held, rows.lane * (state.rows + 1) + row, state.spare)


def around(state: ReplayState, starts: Rows, before: int, length: int) -> tuple[Any, Any]:
    """The `[before + length, N]` slots around each start, and their marks."""
    time = namespace(state.marks).arange(before + length, dtype=np.uint32)[:, None]
    slots = slots_of(state, Rows(starts.lane[None], starts.age[None] + before - time))
    return slots, take(state.marks, slots)


def same_run(marks: Any, other: Any) -> Any:
    """Whether the two marks agree from `valid` up: they are of one run, or both of padding."""
    return (marks ^ other) < (1 << BITS.index("valid"))


def flag(marks: Any, name: str) -> Any:
    return marks & (1 << BITS.index(name)) > 0


def as_bits(flags: Fields) -> Any:
    return sum(x.astype(np.uint32) << BITS.index(name) for name, x in flags.items())


def get(x: Any, index: Any) -> Any:
    return x[index] if isinstance(x, np.ndarray) else x.at[index].get(mode="promise_in_bounds")


def select(tree: PyTree, index: Any) -> PyTree:
    return jax.tree.map(lambda x: x[index], tree)


def take(tree: PyTree, slots: Any) -> PyTree:
    """From `[lanes, rows + 1, ...]` to `[*slots.shape, ...]`."""
    return jax.tree.map(lambda x: get(_flat(x), slots), tree)


def put(tree: PyTree, slots: Any, new: PyTree) -> PyTree:
    """The reverse of `take`. Slots past the end are skipped."""

    def put_rows(x: Any, new: Any) -> Any:
        rows, at = _flat(x), slots
        if isinstance(x, np.ndarray):
            wanted = at < len(rows)
            rows[at[wanted]] = new[wanted]
            return x
        if at.size == 1:  # XLA would make this a slice update, and copy the array around it.
            at = jnp.concatenate([at, jnp.full_like(at, len(rows))])
            new = jnp.concatenate([new, new])
        return rows.at[at.astype(jnp.uint32)].set(new, mode="drop").reshape(x.shape)

    return jax.tree.map(put_rows, tree, new)


def _flat(x: Any) -> Any:
    return x.reshape(math.prod(x.shape[:2]), *x.shape[2:])
