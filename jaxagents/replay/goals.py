"""Goals: an observation from later in the same run."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxagents._core.draws import uniform_below
from jaxagents._core.errors import static_int
from jaxagents._core.keys import as_key
from jaxagents._core.pytrees import STATIC, pytree
from jaxagents._core.types import ArrayLike, PyTree
from jaxagents.history.fields import Fields
from jaxagents.history.windows import as_discount
from jaxagents.replay import index
from jaxagents.replay.index import Indices, Rows, ShiftedIndices
from jaxagents.replay.ring import ReplayState
from jaxagents.replay.storage import Slots
from jaxagents.replay.transitions import require_successors


@pytree
@dataclasses.dataclass(frozen=True)
class ReadGoals:
    """A call of `sample_future`. The goal at distance `d` is the successor of step `d - 1`."""

    key: jax.Array
    indices: Indices | ShiftedIndices
    discount: Any
    horizon: int = dataclasses.field(metadata=STATIC)

    @classmethod
    def checked(cls, key: Any, indices: Any, horizon: int, discount: ArrayLike | None) -> ReadGoals:
        index.check_indices(indices)
        discount = None if discount is None else as_discount(discount)
        return cls(as_key(key, "key"), indices, discount, static_int(horizon, "horizon", 1))

    def plan(self, state: ReplayState) -> tuple[Slots, Any]:
        require_successors(state, "sample_future")
        starts = index.starts_of(state, self.indices)
        _, bits = index.around(state, starts, 0, min(self.horizon, state.rows))
        reach = index.in_run(bits, 0).sum(0, jnp.uint32)
        # The key that drew the starts would otherwise tie each distance to its start.
        key = jax.random.fold_in(self.key, 0x60A1)
        skipped = uniform_below(key, reach, len(reach))
        if self.discount is not None:
            discount = jax.lax.stop_gradient(jnp.asarray(self.discount, jnp.float32))
            skipped = jnp.where(discount < 1, _geometric(key, discount, reach), skipped)
        slots = index.slots_of(state, Rows(starts.lane, starts.age - skipped))
        source = state.source("next_observation", index.only(state, reach > 0, slots))
        distance = jnp.where(reach > 0, skipped + 1, 0).astype(jnp.int32)
        shape = self.indices.slot.shape
        return {"next_observation": source.reshape(shape)}, distance.reshape(shape)

    def finish(self, rows: Fields, distance: jax.Array) -> tuple[PyTree, jax.Array]:
        return rows["next_observation"], distance


def _geometric(key: jax.Array, discount: jax.Array, limit: jax.Array) -> jax.Array:
    """`k < limit` with a chance in proportion to `discount ** k`, by inverting their sum."""
    rate = jnp.log(jnp.clip(discount, 1e-30, 1 - 2**-24))
    most = jnp.maximum(limit, 1).astype(jnp.float32)
    share = jax.random.uniform(key, limit.shape, jnp.float32) * jnp.expm1(rate * most)
    return jnp.minimum((jnp.log1p(share) / rate).astype(jnp.uint32), jnp.maximum(limit, 1) - 1)
