"""How a replay buffer holds its rows: writing them, and reading windows of them."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from jaxagents._core import runs
from jaxagents._core.draws import uniform_below
from jaxagents._core.pytrees import pytree
from jaxagents.history.fields import FLAGS, Fields
from jaxagents.history.windows import same_run
from jaxagents.replay.priorities import Priorities


@pytree
@dataclasses.dataclass(frozen=True)
class ReplayState:
    """Opaque. Lane-major, so that a window is contiguous: a slot is `lane * (rows + 1) + row`.

    Each lane ends in a spare row of zeros, which is where padding is read from.
    """

    data: Fields  # [lanes, rows + 1, ...]
    flags: jax.Array  # [lanes, rows + 1]: one bit for each of FLAGS
    fresh: jax.Array  # [lanes]: no episode is under way
    head: jax.Array  # The row to write next.
    written: jax.Array  # Rows ever written, modulo 2**32.
    queue: jax.Array  # A ring of the valid slots, oldest first, for uniform draws.
    queue_starts: jax.Array  # [rows]: where each row's slots begin in the queue
    queue_end: jax.Array
    priorities: Priorities | None


def empty(row: Fields, lanes: int, rows: int, prioritised: bool) -> ReplayState:
    """`row` gives the data's dtypes, and its shapes after two leading axes."""
    shape, size = (lanes, rows + 1), lanes * (rows + 1)
    return ReplayState(
        data=jax.tree.map(lambda x: jnp.zeros(shape + x.shape[2:], x.dtype), row),
        flags=jnp.zeros(shape, jnp.uint8),
        fresh=jnp.ones(lanes, bool),
        head=jnp.int32(0),
        written=jnp.uint32(0),
        queue=jnp.zeros(size, jnp.int32),
        queue_starts=jnp.zeros(rows, jnp.int32),
        queue_end=jnp.int32(0),
        priorities=Priorities.init(size) if prioritised else None,
    )


def write(state: ReplayState, data: Fields, flags: Fields, exponent: float | None) -> ReplayState:
    """Appends `[T, lanes]` rows."""
    lanes, rows = len(state.fresh), len(state.queue_starts)
    # With one more valid row, to learn whether the next call starts an episode.
    valid, done = (
        jnp.pad(x, [(0, 1), (0, 0)], constant_values=True)
        for x in (flags["valid"], flags["terminated"] | flags["truncated"])
    )
    starts = runs.episode_starts(valid, done, state.fresh[None])
    if flags["is_first"] is None:
        flags = flags | {"is_first": starts[:-1]}
    bits = sum(flags[name].astype(jnp.uint8) << i for i, name in enumerate(FLAGS))
    data, bits, valid = jax.tree.map(lambda x: x[-rows:], (data, bits, flags["valid"]))
    count, valid = len(valid), valid.ravel()
    at = (state.head + jnp.arange(count, dtype=jnp.int32)) % rows

    def put(ring: jax.Array, x: jax.Array) -> jax.Array:
        return ring.at[:, at].set(x.swapaxes(0, 1), unique_indices=True, mode="promise_in_bounds")

    slots = (at[:, None] + (rows + 1) * jnp.arange(lanes, dtype=jnp.int32)[None]).ravel()
    size = len(state.queue)
    places = (state.queue_end + jnp.cumsum(valid, dtype=jnp.int32) - valid.astype(jnp.int32)) % size
    priorities = state.priorities
    if priorities is not None and exponent is not None:
        new = jnp.where(valid, priorities.largest, 0)
        priorities = priorities.set(slots, new, jnp.ones_like(valid), exponent)
    return ReplayState(
        data=jax.tree.map(put, state.data, data),
        flags=put(state.flags, bits),
        fresh=starts[-1],
        head=(state.head + count) % rows,
        written=state.written + count,
        queue=state.queue.at[jnp.where(valid, places, size)].set(slots, mode="drop"),
        queue_starts=state.queue_starts.at[at].set(places[::lanes]),
        queue_end=(state.queue_end + valid.sum(dtype=jnp.int32)) % size,
        priorities=priorities,
    )


def num_valid(state: ReplayState) -> jax.Array:
    """How many valid steps it holds."""
    return (state.queue_end - state.queue_starts[state.head]) % len(state.queue)


def draw_uniformly(state: ReplayState, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Valid slots and their probabilities, which are zero if there is none."""
    begin, held = state.queue_starts[state.head].astype(jnp.uint32), num_valid(state)
    places = begin + uniform_below(key, held, count)
    slots = _get(state.queue, jnp.minimum(places, places - len(state.queue)))
    return slots, jnp.full(count, jnp.where(held > 0, 1 / held.astype(jnp.float32), 0), jnp.float32)


def read_windows(
    state: ReplayState, slots: jax.Array, drawn: jax.Array, length: int, before: int
) -> tuple[Fields, jax.Array]:
    """The windows around `slots`, and each slot's stamp: the `written` count when it was added."""
    rows = len(state.queue_starts)
    # Unsigned, so that one comparison tests both ends and a minimum wraps around the ring.
    slots, head = slots.astype(jnp.uint32), state.head.astype(jnp.uint32)
    row = slots % (rows + 1)
    # How many newer rows there are. An empty draw gets the age of a row long gone.
    age = jnp.where(drawn, (head + (rows - 1) - row) % rows, rows)
    ages = age[None] + before - jnp.arange(before + length, dtype=jnp.uint32)[:, None]
    at = head - 1 - ages
    source = jnp.where(ages < rows, (slots - row)[None] + jnp.minimum(at, at + rows), rows)
    bits = _get(state.flags.ravel(), source)
    keep = same_run(_unpacked(bits), before)
    # A remainder changes nothing, but XLA then computes the slots once, not once for each number.
    source = jax.lax.rem(jnp.where(keep, source, rows), jnp.uint32(state.flags.size))
    data = jax.tree.map(lambda x: _get(jax.lax.collapse(x, 0, 2), source), state.data)
    return data | _unpacked(jnp.where(keep, bits, 0)), state.written - 1 - age


def _get(x: jax.Array, index: jax.Array) -> jax.Array:
    return x.at[index].get(mode="promise_in_bounds")


def _unpacked(bits: jax.Array) -> Fields:
    return {name: bits & (1 << i) > 0 for i, name in enumerate(FLAGS)}
