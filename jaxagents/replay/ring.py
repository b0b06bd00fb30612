"""The plain layout: every lane writes the same row at once, valid or not."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxagents._core import runs
from jaxagents._core.draws import uniform_below
from jaxagents._core.pytrees import pytree
from jaxagents.history.fields import FLAGS, Fields
from jaxagents.replay.priorities import Priorities
from jaxagents.replay.storage import Slots, get, put_rows

# `Steps`' flags, and two that only the shared layout sets.
BITS = (*FLAGS, "cut", "resumes")


@pytree
@dataclasses.dataclass(frozen=True)
class ReplayState:
    """Opaque. Lane-major, so that a window is contiguous: a slot is `lane * (rows + 1) + row`.

    Each lane ends in a spare row of zeros. Padding is read from the first lane's, slot `rows`.
    All but `data` is the index. Its methods read only the names of `data`, never its arrays.
    """

    data: Fields  # [lanes, rows + 1, ...]
    flags: jax.Array  # [lanes, rows + 1]: one bit for each of BITS
    fresh: jax.Array  # [lanes]: no episode is under way
    head: jax.Array  # The row to write next.
    written: jax.Array  # Rows ever written, modulo 2**32.
    queue: Any  # A ring of the valid slots, oldest first, for uniform draws.
    queue_starts: Any  # [rows]: where each row's slots begin in the queue
    queue_end: Any
    priorities: Priorities | None

    _steps_from = "For the steps that it holds, pass buffer.to_steps(state)."

    @classmethod
    def empty(cls, lanes: int, rows: int, exponent: float | None) -> ReplayState:
        """An index of no rows, without data."""
        size = lanes * (rows + 1)
        return cls(
            data={},
            flags=jnp.zeros((lanes, rows + 1), jnp.uint8),
            fresh=jnp.ones(lanes, bool),
            head=jnp.int32(0),
            written=jnp.uint32(0),
            queue=jnp.zeros(size, jnp.int32),
            queue_starts=jnp.zeros(rows, jnp.int32),
            queue_end=jnp.int32(0),
            priorities=None if exponent is None else Priorities.init(size, exponent),
        )

    @property
    def rows(self) -> int:
        return self.flags.shape[1] - 1

    @property
    def names(self) -> tuple[str, ...]:
        """The fields that it gives back, beside the flags."""
        return tuple(self.data)

    def size(self) -> jax.Array:
        """How many valid steps it holds."""
        return (self.queue_end - self.queue_starts[self.head]) % len(self.queue)

    def depth(self, lane: jax.Array) -> jax.Array | int:
        """How many of each lane's newest rows may be read. Those never written are invalid."""
        return self.rows

    def spans(self) -> jax.Array:
        """`[lanes]`: how many rows there are from the oldest valid one to the newest."""
        oldest = self.queue[self.queue_starts[self.head]] % (self.rows + 1)
        span = jnp.where(self.size() > 0, (self.head - 1 - oldest) % self.rows + 1, 0)
        return jnp.full(len(self.fresh), span)

    def draw_uniformly(self, key: jax.Array, count: int) -> jax.Array:
        """Valid slots, if there are any."""
        begin = self.queue_starts[self.head].astype(jnp.uint32)
        places = begin + uniform_below(key, self.size(), count)
        return get(self.queue, jnp.minimum(places, places - len(self.queue)))

    def source(self, name: str, slots: jax.Array) -> jax.Array:
        """Where the field `name` of the steps in `slots` is kept."""
        return slots

    def append(
        self, flags: Fields, repeats: Any, priorities: Any, exponent: float | None
    ) -> tuple[ReplayState, Slots]:
        """The index after `[T, lanes]` more rows, and where the last of those rows go."""
        lanes, rows = len(self.fresh), self.rows
        flags, fresh = with_is_first(flags, self.fresh)
        bits, valid, priorities = jax.tree.map(
            lambda x: x[-rows:], (packed(flags), flags["valid"], priorities)
        )
        count, valid = len(valid), valid.ravel()
        at = (self.head + jnp.arange(count, dtype=jnp.int32)) % rows
        targets = at[:, None] + (rows + 1) * jnp.arange(lanes, dtype=jnp.int32)[None]
        slots, size = targets.ravel(), len(self.queue)
        earlier = jnp.cumsum(valid, dtype=jnp.int32) - valid.astype(jnp.int32)
        places = (self.queue_end + earlier) % size
        tree = self.priorities
        if tree is not None and exponent is not None:
            new = jnp.where(valid, tree.for_new_rows(priorities), 0)
            tree = tree.set(slots, new, jnp.ones_like(valid), exponent)
        state = dataclasses.replace(
            self,
            flags=put_rows(self.flags, targets, bits),
            fresh=fresh,
            head=(self.head + count) % rows,
            written=self.written + count,
            queue=self.queue.at[jnp.where(valid, places, size)].set(slots, mode="drop"),
            queue_starts=self.queue_starts.at[at].set(places[::lanes]),
            queue_end=(self.queue_end + valid.sum(dtype=jnp.int32)) % size,
            priorities=tree,
        )
        return state, dict.fromkeys(self.names, targets)


def with_is_first(flags: Fields, fresh: jax.Array) -> tuple[Fields, jax.Array]:
    """The flags with an `is_first`, and which lanes are `fresh` after them."""
    # With one more valid row, to learn whether the next call starts an episode.
    valid, done = (
        jnp.pad(x, [(0, 1), (0, 0)], constant_values=True)
        for x in (flags["valid"], flags["terminated"] | flags["truncated"])
    )
    starts = runs.episode_starts(valid, done, fresh[None])
    if flags["is_first"] is None:
        flags = flags | {"is_first": starts[:-1]}
    return flags, jnp.asarray(starts[-1])


def packed(flags: Fields) -> Any:
    return sum(x.astype(jnp.uint8) << BITS.index(name) for name, x in flags.items())


def unpacked(bits: jax.Array, names: tuple[str, ...] = BITS) -> Fields:
    return {name: bits & (1 << BITS.index(name)) > 0 for name in names}
