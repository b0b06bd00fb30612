"""Finding rows in either layout. A row is named by its lane and its age: how many are newer.

Ages are unsigned, so that one comparison rules out rows that are gone and rows still to come.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxagents._core.errors import mistake
from jaxagents.history.fields import FLAGS, Fields
from jaxagents.history.windows import same_run
from jaxagents.replay.ring import ReplayState, unpacked
from jaxagents.replay.storage import get


class Indices(NamedTuple):
    """Opaque. The stamp finds the drawn row again, so the slot is free to say two more things.

    If the write head cut the window short, the slot is the head's, so that rows added since are
    not taken for part of the window. It is inverted, `~slot`, if the row can never be used.
    """

    slot: jax.Array
    stamp: jax.Array  # The lane's `written` count when this row was added.


class ShiftedIndices(NamedTuple):
    """Opaque. Those of a window across episodes, which was moved if it did not fit."""

    slot: jax.Array
    stamp: jax.Array
    shift: jax.Array  # How much older than the drawn row the window's start is.


class Rows(NamedTuple):
    lane: jax.Array
    age: jax.Array


def draw(state: ReplayState, key: jax.Array, count: int) -> tuple[Rows, jax.Array]:
    """Valid rows and their probabilities. If none can be drawn, rows long gone and zeros."""
    if state.priorities is None:
        slots, chances = state.draw_uniformly(key, count), equal_chances(state.size(), count)
    else:
        slots, chances = state.priorities.draw(key, count)
    lane, row = jnp.divmod(slots.astype(jnp.uint32), jnp.uint32(state.rows + 1))
    age = (_of_lane(state.head, lane) + (state.rows - 1) - row) % state.rows
    return Rows(lane, gone_unless(state, chances > 0, age)), chances


def equal_chances(choices: jax.Array, count: int) -> jax.Array:
    return jnp.full(count, jnp.where(choices > 0, 1 / choices.astype(jnp.float32), 0), jnp.float32)


def gone_unless(state: ReplayState, wanted: jax.Array, age: jax.Array) -> jax.Array:
    """Elsewhere, an age so great that no window from it reaches a row that is held."""
    return jnp.where(wanted, age, jnp.uint32(2 * state.rows))


def slots_of(state: ReplayState, rows: Rows) -> jax.Array:
    """Where the rows are kept. Those that are not held give the spare slot, which is invalid."""
    at = _of_lane(state.head, rows.lane) - 1 - rows.age
    slots = rows.lane * (state.rows + 1) + jnp.minimum(at, at + state.rows)  # Around the ring.
    return jnp.where(rows.age < state.depth(rows.lane), slots, state.rows)


def around(state: ReplayState, starts: Rows, before: int, length: int) -> tuple[jax.Array, Any]:
    """The `[before + length, N]` slots around each start, and their bits."""
    ages = starts.age[None] + before - jnp.arange(before + length, dtype=jnp.uint32)[:, None]
    slots = slots_of(state, Rows(starts.lane[None], ages))
    return slots, get(state.flags.ravel(), slots)


def in_run(bits: jax.Array, row: int) -> jax.Array:
    """Which rows of a window are in the same run as `row`."""
    return same_run(marked(bits), row)


def marked(bits: jax.Array) -> Fields:
    """`Steps`' flags. A run that an invalid row ended is truncated, where that row was dropped."""
    flags = unpacked(bits, (*FLAGS, "cut"))
    flags["truncated"] |= flags.pop("cut") & ~flags["terminated"]
    return flags


def only(state: ReplayState, wanted: jax.Array, slots: jax.Array) -> jax.Array:
    """The `wanted` slots, and the spare one in place of the others."""
    # A remainder changes nothing, but XLA then computes the slots once, not once for each number.
    return jax.lax.rem(jnp.where(wanted, slots, state.rows), jnp.uint32(state.flags.size))


def indices_of(state: ReplayState, rows: Rows, length: int = 1) -> Indices:
    """The handles of drawn rows, which start windows of `length`."""
    named = jnp.where(rows.age + 1 < length, state.rows - 1, rows.age)  # The head is the oldest.
    slot = rows.lane * (state.rows + 1) + _row_of(state, Rows(rows.lane, named))
    return Indices(slot.astype(jnp.int32), _of_lane(state.written, rows.lane) - 1 - rows.age)


def check_indices(indices: Any) -> None:
    if not isinstance(indices, Indices | ShiftedIndices):
        fix = "Pass sample.indices."
        raise TypeError(mistake("indices", "those of a sample", type(indices).__name__, fix))


def drawn_rows(state: ReplayState, indices: Indices | ShiftedIndices) -> Rows:
    """Today's names of the rows that were drawn, as a vector."""
    slot = indices.slot.ravel()
    lane = jnp.maximum(slot, ~slot).astype(jnp.uint32) // (state.rows + 1)
    age = _of_lane(state.written, lane) - 1 - indices.stamp.ravel()
    return Rows(lane, gone_unless(state, age < 2 * state.rows, age))


def starts_of(state: ReplayState, indices: Indices | ShiftedIndices) -> Rows:
    """Today's names of the windows' starts. A row that could not be used is none."""
    lane, age = drawn_rows(state, indices)
    if isinstance(indices, ShiftedIndices):
        return Rows(lane, age + indices.shift.ravel().astype(jnp.uint32))
    return Rows(lane, gone_unless(state, indices.slot.ravel() >= 0, age))


def rows_to_head(state: ReplayState, indices: Indices) -> jax.Array:
    """How far the head was from each start when drawn; `rows` if it did not cut the window."""
    head = indices.slot.ravel().astype(jnp.uint32) % (state.rows + 1)
    return (head + (state.rows - 1) - _row_of(state, drawn_rows(state, indices))) % state.rows + 1


def _row_of(state: ReplayState, rows: Rows) -> jax.Array:
    return (_of_lane(state.head, rows.lane) + (3 * state.rows - 1) - rows.age) % state.rows


def _of_lane(counter: jax.Array, lane: jax.Array) -> jax.Array:
    """In the plain layout all lanes have one counter."""
    return (get(counter, lane) if counter.ndim else counter).astype(jnp.uint32)
