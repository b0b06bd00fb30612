"""The layout of `share_observations`: each observation is stored once, and invalid rows not at all.

A lane has two rings. One holds its steps back to back. The other holds observations, and each step
knows its `place` there. A step's successor is always in the next place, and the next step starts
from that same place if it continues the run with the same bits. A step is held for as long as its
observation is.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core import runs
from jaxagents._core.arrays import namespace
from jaxagents._core.draws import uniform_below
from jaxagents._core.pytrees import pytree
from jaxagents.history.fields import Fields
from jaxagents.replay.priorities import Priorities
from jaxagents.replay.ring import ReplayState, packed, unpacked, with_is_first
from jaxagents.replay.storage import Slots, get, put_rows, take


@pytree
@dataclasses.dataclass(frozen=True)
class SharedState(ReplayState):
    """`head` and `written` are each lane's own, and count valid steps. There is no queue.

    A step is `cut` if an invalid row followed it. It `resumes` if it goes on from the very
    observation that the step before ended in, and starts no episode, as after a lost life.
    """

    place: jax.Array  # [lanes, rows + 1]: the row that holds each step's observation
    place_head: jax.Array  # [lanes]: the row after the newest successor
    held: jax.Array  # [lanes]: how many steps

    @classmethod
    def empty(cls, lanes: int, rows: int, exponent: float | None) -> SharedState:
        return cls(
            data={},
            flags=jnp.zeros((lanes, rows + 1), jnp.uint8),
            fresh=jnp.ones(lanes, bool),
            head=jnp.zeros(lanes, jnp.int32),
            written=jnp.zeros(lanes, jnp.uint32),
            queue=None,
            queue_starts=None,
            queue_end=None,
            priorities=None if exponent is None else Priorities.init(lanes * (rows + 1), exponent),
            place=jnp.zeros((lanes, rows + 1), jnp.int32),
            place_head=jnp.zeros(lanes, jnp.int32),
            held=jnp.zeros(lanes, jnp.int32),
        )

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.data, "next_observation")

    def size(self) -> jax.Array:
        return self.held.sum(dtype=jnp.int32)

    def depth(self, lane: jax.Array) -> jax.Array:
        return get(self.held, lane).astype(jnp.uint32)

    def spans(self) -> jax.Array:
        return self.held

    def draw_uniformly(self, key: jax.Array, count: int) -> jax.Array:
        lane, age = draw_from_lanes(key, self.held, count)
        return lane * (self.rows + 1) + (get(self.head, lane) - 1 - age) % self.rows

    def source(self, name: str, slots: jax.Array) -> jax.Array:
        if name not in ("observation", "next_observation"):
            return slots
        place = get(self.place.ravel(), slots).astype(slots.dtype)
        if name == "next_observation":
            place = (place + 1) % self.rows
        return jnp.where(slots == self.rows, slots, slots - slots % (self.rows + 1) + place)

    def append(
        self, flags: Fields, repeats: Any, priorities: Any, exponent: float | None
    ) -> tuple[SharedState, Slots]:
        rows, valid = self.rows, flags["valid"]
        if not len(valid):
            return self, {}
        flags, fresh = with_is_first(flags, self.fresh)

        # The lane's newest step goes in front, so that runs carry on from the last call.
        newest = self._slots(self.head[None] - 1, self.held[None] > 0)
        # Read twice, since XLA would put off reading one number, and copy the flags to keep it.
        twice = self.flags.ravel().at[jnp.stack([newest] * 2)].get(mode="fill", fill_value=0)
        last = unpacked(twice.max(0))
        both = {name: jnp.concatenate([last[name], x]) for name, x in flags.items()}
        present = jnp.concatenate([last["valid"] & ~last["cut"], valid])
        resumes = present[:-1] & valid & ~flags["is_first"] & repeats
        reuses = resumes & ~(both["terminated"] | both["truncated"])[:-1]
        both["cut"] = ~present | runs.following(~present)
        both["resumes"] = jnp.concatenate([last["resumes"], resumes])

        # Places are counted from `place_head`, and only the last `rows` of them are written.
        ends = jnp.cumsum(jnp.where(valid, 2 - reuses.astype(jnp.int32), 0), 0, jnp.int32)
        used = ends[-1:]
        kept = valid & (ends - 2 >= used - rows)
        place = self.place_head[None] + ends - 2
        counts = jnp.cumsum(valid, 0, jnp.int32)
        slots = self._slots(self.head[None] + counts - 1, kept)
        targets = dict.fromkeys(self.data, slots)
        targets["observation"] = self._slots(place, kept & ~reuses)
        targets["next_observation"] = self._slots(place + 1, valid & (ends - 1 >= used - rows))

        place = put_rows(self.place, slots, place % rows)
        lost, is_lost = self._overwritten(place, counts[-1:], used, min(2 * len(valid), rows))
        tree = self.priorities
        if tree is not None and exponent is not None:
            new = jnp.broadcast_to(tree.for_new_rows(priorities), kept.size).reshape(kept.shape)
            # A slot that is both lost and written gets the larger priority, which is the new one.
            changes = ((lost, slots), (jnp.zeros(lost.shape, jnp.float32), new), (is_lost, kept))
            changed, values, keep = (jnp.concatenate(pair).ravel() for pair in changes)
            tree = tree.set(jnp.where(keep, changed, 0), values, keep, exponent)
        held = self.held - is_lost.sum(0, jnp.int32)
        # An add longer than the ring may write over the slot of the step in front.
        flagged = jnp.concatenate([self._slots(self.head[None] - 1, held[None] > 0), slots])
        state = dataclasses.replace(
            self,
            flags=put_rows(self.flags, flagged, packed(both)),
            fresh=fresh,
            head=(self.head + counts[-1]) % rows,
            written=self.written + counts[-1].astype(jnp.uint32),
            priorities=tree,
            place=place,
            place_head=(self.place_head + used[0]) % rows,
            held=held + kept.sum(0, jnp.int32),
        )
        return state, targets

    def _overwritten(
        self, place: jax.Array, added: jax.Array, used: jax.Array, most: int
    ) -> tuple[jax.Array, jax.Array]:
        """The slots of the `most` oldest steps, and which `added` steps in `used` places evict.

        It reads `place` as it is after the add, since XLA would copy the old array to read that.
        """
        order = jnp.arange(most, dtype=jnp.int32)[:, None]
        exists = order < self.held[None]
        slots = self._slots((self.head - self.held)[None] + order, exists)
        lost_slot = order < self.held[None] + added - self.rows
        ahead = (place.ravel().at[slots].get(mode="clip") - self.place_head[None]) % self.rows
        return slots, exists & (lost_slot | (ahead < used))

    def _slots(self, row: jax.Array, wanted: jax.Array) -> jax.Array:
        """The slots of `[T, lanes]` rows, and one past the end where they are not `wanted`."""
        first = (self.rows + 1) * jnp.arange(len(self.fresh), dtype=jnp.int32)[None]
        return jnp.where(wanted, first + row % self.rows, self.flags.size)


def draw_from_lanes(key: jax.Array, sizes: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Uniform pairs of a lane and a number below that lane's size."""
    ends = jnp.cumsum(sizes, dtype=jnp.int32)
    draws = uniform_below(key, ends[-1], count).astype(jnp.int32)
    lane = jnp.searchsorted(ends[:-1], draws, "right", method="scan_unrolled").astype(jnp.int32)
    return lane, draws - get(ends - sizes, lane)


def repeats(data: Fields, place_head: Any, rows: Fields) -> Any:
    """`[T, lanes]`: whether each observation is, bit for bit, the successor just before it."""
    xp, shape = namespace(place_head), rows["reward"].shape[:2]
    same = xp.ones(shape, bool)
    for stored, now, later in zip(
        *map(jax.tree.leaves, (data["observation"], rows["observation"], rows["next_observation"])),
        strict=True,
    ):
        width = stored.shape[1]
        slots = width * xp.arange(shape[1], dtype=np.int32) + (place_head - 1) % (width - 1)
        newest = take({"observation": stored}, {"observation": slots[None]})["observation"]
        same &= xp.concatenate([_equal(now[:1], newest), _equal(now[1:], later[:-1])])
    return same


def _equal(a: Any, b: Any) -> Any:
    """By bits, since as numbers a NaN differs from itself and -0.0 equals 0.0."""
    if jnp.issubdtype(a.dtype, jnp.complexfloating):
        return _equal(a.real, b.real) & _equal(a.imag, b.imag)
    if jnp.issubdtype(a.dtype, jnp.floating):
        a, b = (x.view(f"uint{8 * x.dtype.itemsize}") for x in (a, b))
    return (a == b).all(tuple(range(2, a.ndim)))
