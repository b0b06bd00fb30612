"""Windows of a buffer's rows: within a run, across episodes, or of all that it holds."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxagents._core.arrays import as_fraction
from jaxagents._core.checks import check_shape
from jaxagents._core.errors import mistake
from jaxagents._core.keys import as_key
from jaxagents._core.pytrees import STATIC, pytree
from jaxagents._core.types import ArrayLike
from jaxagents.history.fields import FIELDS, FLAGS, Fields
from jaxagents.history.steps import Steps
from jaxagents.history.windows import window_sizes
from jaxagents.replay import index
from jaxagents.replay.index import Indices, Rows, ShiftedIndices
from jaxagents.replay.ring import ReplayState, unpacked
from jaxagents.replay.shared import SharedState, draw_from_lanes
from jaxagents.replay.storage import Slots


class ReplaySample(NamedTuple):
    """Windows, the handles that `set_priorities` takes, and each start's probability."""

    steps: Steps
    indices: Indices | ShiftedIndices
    probabilities: jax.Array

    def importance_weights(self, exponent: ArrayLike = 1.0) -> jax.Array:
        """`probabilities ** -exponent`, scaled so that the batch's largest is 1; 0 if invalid."""
        return importance_weights(self.probabilities, exponent)


def importance_weights(probabilities: jax.Array, exponent: ArrayLike) -> jax.Array:
    check_shape(exponent, "exponent", (), "any one number")
    drawn = probabilities > 0
    safe = jnp.where(drawn, probabilities, 1)
    ratios = safe.min(-1, keepdims=True, initial=1) / safe
    return jnp.where(drawn, ratios ** as_fraction(exponent, "exponent"), 0)


@pytree
@dataclasses.dataclass(frozen=True)
class ReadWindows:
    """A call of `sample`."""

    key: jax.Array
    count: int = dataclasses.field(metadata=STATIC)
    length: int = dataclasses.field(metadata=STATIC)
    before: int = dataclasses.field(metadata=STATIC)
    cross_episodes: bool = dataclasses.field(metadata=STATIC)

    @classmethod
    def checked(cls, key: Any, count: int, length: int, before: int, cross: bool) -> ReadWindows:
        return cls(as_key(key, "key"), *window_sizes(count, length, before), bool(cross))

    def plan(self, state: ReplayState) -> tuple[Slots, Any]:
        indices: Indices | ShiftedIndices
        if self.cross_episodes:
            indices, chances = self._draw_whole(state)
            starts = index.starts_of(state, indices)
            sources, flags = _across_runs(state, starts, self.before, self.length)
        else:
            starts, chances = index.draw(state, self.key, self.count)
            indices = index.indices_of(state, starts, self.length)
            slots, bits = index.around(state, starts, self.before, self.length)
            wanted = index.in_run(bits, self.before)
            sources = _sources(state, wanted, slots)
            flags = unpacked(jnp.where(wanted, bits, 0), FLAGS)
        return sources, (flags, indices, chances)

    def finish(self, rows: Fields, planned: Any) -> ReplaySample:
        flags, indices, chances = planned
        return ReplaySample(_steps(rows | flags), indices, chances)

    def _draw_whole(self, state: ReplayState) -> tuple[ShiftedIndices, jax.Array]:
        """Windows that lie between a lane's oldest row and its newest."""
        total, most = self.before + self.length, state.rows - isinstance(state, SharedState)
        if total > most:
            expected, fix = f"at most the {most} steps of a lane", "Raise the capacity."
            raise ValueError(mistake("before + length", expected, total, fix))
        # A start may have `choices` ages, from `youngest` up.
        youngest, choices = self.length - 1, jnp.maximum(state.spans() - (total - 1), 0)
        if state.priorities is None:
            lane, rank = draw_from_lanes(self.key, choices, self.count)
            age = start = youngest + rank
            chances = index.equal_chances(choices.sum(), self.count)
        else:
            # The newest rows have the top priority. Their windows move back rather than go unused.
            drawn, chances = index.draw(state, self.key, self.count)
            lane, age = (x.astype(jnp.int32) for x in drawn)
            start = jnp.clip(age, youngest, youngest + choices[lane] - 1)
            chances = jnp.where(choices[lane] > 0, chances, 0)
        shift = jnp.where(chances > 0, start - age, 0)
        age = index.gone_unless(state, chances > 0, age.astype(jnp.uint32))
        indices = index.indices_of(state, Rows(lane.astype(jnp.uint32), age))
        return ShiftedIndices(*indices, shift), chances


@pytree
@dataclasses.dataclass(frozen=True)
class ReadAll:
    """A call of `to_steps`: one window a lane, which ends at its newest row."""

    def plan(self, state: ReplayState) -> tuple[Slots, Any]:
        lane = jnp.arange(len(state.fresh), dtype=jnp.uint32)
        return _across_runs(state, Rows(lane, jnp.zeros_like(lane)), state.rows - 1, 1)

    def finish(self, rows: Fields, flags: Fields) -> Steps:
        return _steps(rows | flags)


def _across_runs(state: ReplayState, starts: Rows, before: int, length: int) -> tuple[Slots, Any]:
    slots, bits = index.around(state, starts, before, length)
    valid = unpacked(bits)["valid"]
    return _sources(state, valid, slots), index.marked(jnp.where(valid, bits, 0))


def _sources(state: ReplayState, wanted: jax.Array, slots: jax.Array) -> Slots:
    slots = index.only(state, wanted, slots)
    return {name: state.source(name, slots) for name in state.names}


def _steps(fields: Fields) -> Steps:
    return Steps._unchecked(dict.fromkeys(FIELDS) | fields)
