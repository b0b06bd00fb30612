"""`ReplayBuffer`: recent steps, sampled as windows that stay within their runs."""

from __future__ import annotations

import dataclasses
import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxagents._core.arrays import as_arrays, as_fraction, as_real
from jaxagents._core.checks import check_like, check_shape
from jaxagents._core.errors import mistake, require_concrete, static_int
from jaxagents._core.keys import as_key
from jaxagents._core.types import ArrayLike
from jaxagents.history import Steps
from jaxagents.history.fields import FLAGS, Fields
from jaxagents.history.steps import fields_of, from_fields, in_lanes
from jaxagents.history.windows import window_sizes
from jaxagents.replay import ring
from jaxagents.replay.ring import ReplayState


class Indices(NamedTuple):
    slot: jax.Array
    stamp: jax.Array  # The state's `written` count when this row was added.


class ReplaySample(NamedTuple):
    """Windows, the handles that `set_priorities` takes, and each start's probability."""

    steps: Steps
    indices: Indices
    probabilities: jax.Array

    def importance_weights(self, exponent: ArrayLike = 1.0) -> jax.Array:
        """`probabilities ** -exponent`, scaled so that the batch's largest is 1; 0 if invalid."""
        check_shape(exponent, "exponent", (), "any one number")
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
        exponent = self.priority_exponent
        require_concrete(exponent, "priority_exponent", "Pass a Python number.")
        if exponent is not None and (jnp.ndim(exponent) or not 0 <= exponent < math.inf):
            raise ValueError(mistake("priority_exponent", "a number from 0 up", exponent))
        # Plain numbers, which hash and take the dtype of whatever they meet.
        exponent = None if exponent is None else float(exponent)
        vars(self).update(capacity=int(self.capacity), num_lanes=lanes, priority_exponent=exponent)

    def init(self, steps: Steps) -> ReplayState:
        """An empty buffer for steps like these `[T, B]` arrays or `ShapeDtypeStruct`s."""
        data, _ = jax.eval_shape(lambda steps: _split(in_lanes(steps, self.num_lanes)), steps)
        return ring.empty(data, self.num_lanes, self._rows, self.priority_exponent is not None)

    def add(self, state: ReplayState, steps: Steps) -> ReplayState:
        """Appends `[T, B]` steps, over the oldest. Runs carry on from one call to the next."""
        return _add(self, state, as_arrays(steps, "steps"))

    def can_sample(self, state: ReplayState, minimum: int | jax.Array = 1) -> jax.Array:
        """Whether it holds `minimum` valid steps, and has one that can be drawn."""
        self._check(state)
        enough = ring.num_valid(state) >= minimum
        return enough if state.priorities is None else enough & (state.priorities.total > 0)

    def sample(
        self, state: ReplayState, key: jax.Array, *, num_windows: int, length: int, before: int = 0
    ) -> ReplaySample:
        """Draws windows as `sample_windows` does. They also stop at the write head."""
        return _sample(self, state, as_key(key, "key"), *window_sizes(num_windows, length, before))

    def set_priorities(
        self, state: ReplayState, indices: Indices, priorities: ArrayLike
    ) -> ReplayState:
        """Sets the priorities of sampled starts; among duplicates the largest wins.

        It skips rows overwritten since, and priorities that are negative, infinite or NaN.
        """
        if self.priority_exponent is None:
            fix = "Pass one to ReplayBuffer to sample by priority."
            raise ValueError(mistake("set_priorities", "a priority_exponent", None, fix))
        if not isinstance(indices, Indices):
            fix = "Pass sample.indices."
            raise TypeError(mistake("indices", "those of a sample", type(indices).__name__, fix))
        return _set_priorities(self, state, indices, as_real(priorities, "priorities"))

    @property
    def _rows(self) -> int:
        return self.capacity // self.num_lanes

    def _check(self, state: ReplayState) -> None:
        if not isinstance(state, ReplayState):
            raise TypeError(
                mistake("state", "one from init", type(state).__name__, "It goes first.")
            )
        shape = (self.num_lanes, self._rows + 1)
        check_shape(state.flags, "state", shape, "this buffer's lanes and rows")
        if (state.priorities is None) != (self.priority_exponent is None):
            raise ValueError(mistake("state", f"one from {self}", "another buffer's"))


def _split(steps: Steps) -> tuple[Fields, Fields]:
    data = fields_of(steps)
    flags = {name: data.pop(name) for name in FLAGS}
    # Orbax would restore a missing field as None without complaint.
    return {name: x for name, x in data.items() if x is not None}, flags


@partial(jax.jit, static_argnums=0)
def _add(buffer: ReplayBuffer, state: ReplayState, steps: Steps) -> ReplayState:
    buffer._check(state)
    data, flags = _split(in_lanes(steps, buffer.num_lanes))
    check_like(data, "steps", state.data, "the example given to init", outer_rank=2)
    return ring.write(state, data, flags, buffer.priority_exponent)


@partial(jax.jit, static_argnums=(0, 3, 4, 5))
def _sample(
    buffer: ReplayBuffer, state: ReplayState, key: jax.Array, count: int, length: int, before: int
) -> ReplaySample:
    buffer._check(state)
    if state.priorities is None:
        slots, probabilities = ring.draw_uniformly(state, key, count)
    else:
        slots, probabilities = state.priorities.draw(key, count)
    fields, stamps = ring.read_windows(state, slots, probabilities > 0, length, before)
    steps = from_fields(fields)
    return ReplaySample(steps, Indices(slots, stamps), probabilities)


@partial(jax.jit, static_argnums=0)
def _set_priorities(
    buffer: ReplayBuffer, state: ReplayState, indices: Indices, priorities: jax.Array
) -> ReplayState:
    buffer._check(state)
    check_shape(priorities, "priorities", indices.slot.shape, "the sampled windows")
    priorities = jax.lax.stop_gradient(priorities).astype(jnp.float32).ravel()
    held = state.written - 1 - indices.stamp.ravel() < buffer._rows
    keep = held & (priorities >= 0) & jnp.isfinite(priorities)
    assert state.priorities is not None and buffer.priority_exponent is not None  # For mypy.
    tree = state.priorities.set(indices.slot.ravel(), priorities, keep, buffer.priority_exponent)
    return dataclasses.replace(state, priorities=tree)
