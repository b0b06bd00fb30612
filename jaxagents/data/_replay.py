"""A ring of recent steps, sampled as windows that stay within their runs."""

from __future__ import annotations

import dataclasses
import math
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from jaxagents._core import runs
from jaxagents._core.arrays import as_array, as_arrays, as_fraction, check_like, check_shape
from jaxagents._core.draws import below
from jaxagents._core.errors import mistake, static_int
from jaxagents.data._priorities import Priorities
from jaxagents.history import Steps
from jaxagents.history.fields import FLAGS, TREES, Fields
from jaxagents.history.steps import fields_of, in_lanes
from jaxagents.history.windows import same_run, window_sizes


@struct.dataclass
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


class Indices(NamedTuple):
    slot: jax.Array
    stamp: jax.Array  # `written` just before the slot's row was.


class ReplaySample(NamedTuple):
    """Windows, the handles that `set_priorities` takes, and each start's probability."""

    steps: Steps
    indices: Indices
    probabilities: jax.Array

    def importance_weights(self, exponent: Any = 1.0) -> jax.Array:
        """`probabilities ** -exponent`, scaled so that the batch's largest is 1; 0 if invalid."""
        drawn = self.probabilities > 0
        safe = jnp.where(drawn, self.probabilities, 1)
        ratios = safe.min(-1, keepdims=True, initial=1) / safe
        return jnp.where(drawn, ratios ** as_fraction(exponent, "exponent"), 0)


@dataclasses.dataclass(frozen=True)
class ReplayBuffer:
    """Keeps the newest `capacity // num_lanes` rows of each lane. All its state is passed in.

    To add in place, donate the state: `jax.jit(buffer.add, donate_argnums=0)`.

    Args:
        capacity: In steps, over all lanes.
        num_lanes: The `B` of the `[T, B]` steps that are added.
        priority_exponent: Draws starts in proportion to `priority ** priority_exponent`. By
            default they are drawn uniformly.

    >>> steps = Steps(jnp.arange(6), None, jnp.ones(6), jnp.zeros(6, bool))
    >>> buffer = ReplayBuffer(capacity=4, num_lanes=1)
    >>> state = buffer.add(buffer.init(steps), steps)
    >>> pairs = buffer.sample(state, jax.random.key(0), num_windows=50, length=2).steps
    >>> sorted(set(map(tuple, pairs.observation.T[pairs.valid[1]].tolist())))
    [(2, 3), (3, 4), (4, 5)]
    """

    capacity: int
    num_lanes: int
    _: dataclasses.KW_ONLY
    priority_exponent: float | None = None

    def __post_init__(self) -> None:
        lanes = static_int(self.num_lanes, "num_lanes", 1)
        if not lanes <= static_int(self.capacity, "capacity") < 2**30:
            expected, fix = f"from num_lanes={lanes} to 2**30", "It counts steps over all lanes."
            raise ValueError(mistake("capacity", expected, self.capacity, fix))
        if self.priority_exponent is not None and not 0 <= self.priority_exponent < math.inf:
            raise ValueError(mistake("priority_exponent", "0 or more", self.priority_exponent))

    def init(self, steps: Steps) -> ReplayState:
        """An empty buffer for steps like these `[T, B]` arrays or `ShapeDtypeStruct`s."""
        data, _ = jax.eval_shape(lambda steps: _split(in_lanes(steps, self.num_lanes)), steps)
        shape, size = self._shape, math.prod(self._shape)
        return ReplayState(
            data=jax.tree.map(lambda x: jnp.zeros(shape + x.shape[2:], x.dtype), data),
            flags=jnp.zeros(shape, jnp.uint8),
            fresh=jnp.ones(self.num_lanes, bool),
            head=jnp.int32(0),
            written=jnp.uint32(0),
            queue=jnp.zeros(size, jnp.int32),
            queue_starts=jnp.zeros(self._rows, jnp.int32),
            queue_end=jnp.int32(0),
            priorities=None if self.priority_exponent is None else Priorities.init(size),
        )

    def add(self, state: ReplayState, steps: Steps) -> ReplayState:
        """Appends `[T, B]` steps, over the oldest. Runs carry on from one call to the next."""
        return _add(self, state, as_arrays(steps, "steps"))

    def can_sample(self, state: ReplayState, minimum: Any = 1) -> jax.Array:
        """Whether it holds `minimum` valid steps, and has one that can be drawn."""
        self._check(state)
        enough = _queued(state)[1] >= minimum
        return enough if state.priorities is None else enough & (state.priorities.total > 0)

    def sample(
        self, state: ReplayState, key: jax.Array, *, num_windows: int, length: int, before: int = 0
    ) -> ReplaySample:
        """Draws windows as `sample_windows` does. They also stop at the write head."""
        return _sample(self, state, key, *window_sizes(num_windows, length, before))

    def set_priorities(self, state: ReplayState, indices: Indices, priorities: Any) -> ReplayState:
        """Sets the priorities of sampled starts; among duplicates the largest wins.

        It skips rows overwritten since, and priorities that are negative, infinite or NaN.
        """
        if self.priority_exponent is None:
            fix = "Pass one to ReplayBuffer to sample by priority."
            raise ValueError(mistake("set_priorities", "a priority_exponent", None, fix))
        return _set_priorities(self, state, indices, as_array(priorities, "priorities"))

    @property
    def _rows(self) -> int:
        return self.capacity // self.num_lanes

    @property
    def _shape(self) -> tuple[int, int]:
        return self.num_lanes, self._rows + 1

    def _check(self, state: ReplayState) -> None:
        if not isinstance(state, ReplayState):
            raise TypeError(
                mistake("state", "one from init", type(state).__name__, "It goes first.")
            )
        check_shape(state.flags, "state", self._shape, "this buffer's lanes and rows")
        if (state.priorities is None) != (self.priority_exponent is None):
            raise ValueError(mistake("state", f"one from {self}", "another buffer's"))


def _split(steps: Steps) -> tuple[Fields, Fields]:
    data = fields_of(steps)
    flags = {name: data.pop(name) for name in FLAGS}
    # Orbax would restore a missing field as None without complaint.
    return {name: x for name, x in data.items() if x is not None}, flags


def _queued(state: ReplayState) -> tuple[jax.Array, jax.Array]:
    """Where the queue begins, and how many slots it holds."""
    begin = state.queue_starts[state.head]
    return begin, (state.queue_end - begin) % len(state.queue)


@partial(jax.jit, static_argnums=0)
def _add(buffer: ReplayBuffer, state: ReplayState, steps: Steps) -> ReplayState:
    buffer._check(state)
    lanes, rows = buffer.num_lanes, buffer._rows
    data, flags = _split(in_lanes(steps, lanes))
    check_like(data, "steps", state.data, "the example given to init", outer_rank=2)
    # With one more valid row, to learn whether the next call starts an episode.
    valid, done = (
        jnp.pad(x, [(0, 1), (0, 0)], constant_values=True)
        for x in (flags["valid"], flags["terminated"] | flags["truncated"])
    )
    starts = runs.episode_starts(valid, done, state.fresh[None])
    if flags["is_first"] is None:
        flags["is_first"] = starts[:-1]
    bits = sum(flags[name].astype(jnp.uint8) << i for i, name in enumerate(FLAGS))
    data, bits, valid = jax.tree.map(lambda x: x[-rows:], (data, bits, flags["valid"]))
    count = len(valid)
    at = (state.head + jnp.arange(count, dtype=jnp.int32)) % rows

    def write(ring: jax.Array, x: jax.Array) -> jax.Array:
        return ring.at[:, at].set(x.swapaxes(0, 1), unique_indices=True, mode="promise_in_bounds")

    slots, valid = (
        (at[:, None] + (rows + 1) * jnp.arange(lanes, dtype=jnp.int32)[None]).ravel(),
        valid.ravel(),
    )
    size = len(state.queue)
    places = (state.queue_end + jnp.cumsum(valid, dtype=jnp.int32) - valid) % size
    priorities = state.priorities
    if priorities is not None:
        assert buffer.priority_exponent is not None
        new = jnp.where(valid, priorities.largest, 0)
        priorities = priorities.set(slots, new, jnp.ones_like(valid), buffer.priority_exponent)
    return ReplayState(
        data=jax.tree.map(write, state.data, data),
        flags=write(state.flags, bits),
        fresh=starts[-1],
        head=(state.head + count) % rows,
        written=state.written + count,
        queue=state.queue.at[jnp.where(valid, places, size)].set(slots, mode="drop"),
        queue_starts=state.queue_starts.at[at].set(places[::lanes]),
        queue_end=(state.queue_end + valid.sum(dtype=jnp.int32)) % size,
        priorities=priorities,
    )


@partial(jax.jit, static_argnums=(0, 3, 4, 5))
def _sample(
    buffer: ReplayBuffer, state: ReplayState, key: jax.Array, count: int, length: int, before: int
) -> ReplaySample:
    buffer._check(state)
    rows = buffer._rows
    if state.priorities is None:
        begin, held = _queued(state)
        slots = state.queue[(begin + below(key, held, count)) % len(state.queue)]
        probabilities = jnp.full(count, jnp.where(held > 0, 1 / held, 0), jnp.float32)
    else:
        slots, probabilities = state.priorities.draw(key, count)
    drawn, row = probabilities > 0, slots % (rows + 1)
    age = (state.head - 1 - row) % rows  # How many newer rows there are.
    offsets = jnp.arange(-before, length, dtype=jnp.int32)[:, None]
    exists = drawn[None] & (offsets <= age[None]) & (offsets > age[None] - rows)
    laps = (row[None] + offsets >= rows).astype(jnp.int32) - (row[None] + offsets < 0)
    source = slots[None] + offsets - laps * rows
    source = jnp.where(exists, source, rows)
    source = jnp.where(same_run(_read(buffer, state, source), before), source, rows)
    steps = Steps(**dict.fromkeys(TREES) | _read(buffer, state, source))
    # The stamp of an empty draw is that of a row long gone.
    stamps = state.written - 1 - jnp.where(drawn, age, rows).astype(jnp.uint32)
    return ReplaySample(steps, Indices(slots, stamps), probabilities)


def _read(buffer: ReplayBuffer, state: ReplayState, slots: jax.Array) -> Fields:
    size = math.prod(buffer._shape)
    # A remainder changes nothing, but XLA then computes the slots once, not once for each number.
    slots = jax.lax.rem(slots.astype(jnp.uint32), jnp.uint32(size))
    data, bits = jax.tree.map(
        lambda x: x.reshape(size, *x.shape[2:]).at[slots].get(mode="promise_in_bounds"),
        (state.data, state.flags),
    )
    return data | {name: bits & (1 << i) > 0 for i, name in enumerate(FLAGS)}


@partial(jax.jit, static_argnums=0)
def _set_priorities(
    buffer: ReplayBuffer, state: ReplayState, indices: Indices, priorities: jax.Array
) -> ReplayState:
    buffer._check(state)
    check_shape(priorities, "priorities", indices.slot.shape, "the sampled windows")
    priorities = jax.lax.stop_gradient(priorities).astype(jnp.float32).ravel()
    held = state.written - 1 - indices.stamp.ravel() < buffer._rows
    keep = held & (priorities >= 0) & jnp.isfinite(priorities)
    assert state.priorities is not None and buffer.priority_exponent is not None
    tree = state.priorities.set(indices.slot.ravel(), priorities, keep, buffer.priority_exponent)
    return dataclasses.replace(state, priorities=tree)
