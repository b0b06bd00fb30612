"""n-step transitions, with stacks of frames."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxagents._core import runs
from jaxagents._core.arrays import sum_dtype
from jaxagents._core.checks import check_like
from jaxagents._core.errors import mistake, static_int
from jaxagents._core.keys import as_key
from jaxagents._core.masking import spread
from jaxagents._core.pytrees import STATIC, pytree
from jaxagents._core.types import ArrayLike, PyTree
from jaxagents.history.fields import Fields
from jaxagents.history.windows import Pad, as_discount, check_pad, same_run
from jaxagents.replay import index
from jaxagents.replay.index import Indices
from jaxagents.replay.ring import ReplayState, unpacked
from jaxagents.replay.storage import Slots
from jaxagents.replay.windows import importance_weights


class Transitions(NamedTuple):
    """A batch whose targets are `reward + discount * value(next_observation)`.

    `action`, `extras` and `info` are the first step's. A row that is not `valid` holds zeros.
    """

    observation: PyTree
    action: PyTree
    reward: jax.Array
    discount: jax.Array
    next_observation: PyTree
    extras: PyTree
    info: PyTree
    valid: jax.Array
    indices: Indices
    probabilities: jax.Array

    def importance_weights(self, exponent: ArrayLike = 1.0) -> jax.Array:
        """`probabilities ** -exponent`, scaled so that the batch's largest is 1; 0 if invalid."""
        return importance_weights(self.probabilities, exponent)


@pytree
@dataclasses.dataclass(frozen=True)
class ReadTransitions:
    """A call of `sample_transitions`."""

    key: jax.Array
    discount: Any
    count: int = dataclasses.field(metadata=STATIC)
    n: int = dataclasses.field(metadata=STATIC)
    stack: int | None = dataclasses.field(metadata=STATIC)
    pad: Pad = dataclasses.field(metadata=STATIC)

    @classmethod
    def checked(
        cls, key: Any, count: int, discount: ArrayLike, n: int, stack: int | None, pad: Pad
    ) -> ReadTransitions:
        check_pad(pad)
        sizes = static_int(count, "batch_size"), static_int(n, "n", 1)
        stack = None if stack is None else static_int(stack, "stack", 1)
        return cls(as_key(key, "key"), as_discount(discount), *sizes, stack, pad)

    def plan(self, state: ReplayState) -> tuple[Slots, Any]:
        require_successors(state, "sample_transitions")
        before, n = (self.stack or 1) - 1, min(self.n, state.rows)
        starts, chances = index.draw(state, self.key, self.count)
        slots, bits = index.around(state, starts, before, n)
        frames, valid = self._frames(state, slots, bits)
        ahead = index.in_run(bits[before:], 0) & valid[None]
        steps = index.only(state, ahead, slots[before:])
        last = jnp.maximum(ahead.sum(0, jnp.int32) - 1, 0)[None]

        sources = dict.fromkeys(state.names, steps[0])
        sources["reward"] = steps
        successor = state.source("next_observation", jnp.take_along_axis(steps, last, 0)[0])
        sources["next_observation"] = successor
        sources["observation"] = state.source("observation", steps[0])
        if self.stack:
            frames = state.source("observation", index.only(state, valid[None], frames))
            recent = last + jnp.arange(1, self.stack, dtype=jnp.int32)[:, None]
            earlier = jnp.take_along_axis(frames, recent, 0).T
            sources["observation"] = frames[: self.stack].T
            if "next_observation" in state.data:  # Then the next stack comes from two arrays.
                sources |= {"earlier": earlier, "next_observation": successor[:, None]}
            else:
                sources["next_observation"] = jnp.hstack([earlier, successor[:, None]])

        discount = jnp.asarray(self.discount, float)
        powers = jnp.stack([discount**k for k in range(n + 1)])
        alive = valid & ~(ahead & unpacked(bits[before:])["terminated"]).any(0)
        weights = powers[:-1], jnp.where(alive, powers[last[0] + 1], 0)
        slot, stamp = index.indices_of(state, starts, n)
        indices = Indices(jnp.where(valid, slot, ~slot), stamp)
        return sources, (*weights, valid, indices, jnp.where(valid, chances, 0))

    def finish(self, rows: Fields, planned: Any) -> Transitions:
        powers, discount, valid, indices, chances = planned
        successor, dtype = rows["next_observation"], sum_dtype(rows["reward"])
        if "earlier" in rows:
            check_like(successor, "next_observation", rows["earlier"], "observation", 2)
            successor = jax.tree.map(lambda *x: jnp.concatenate(x, 1), rows["earlier"], successor)
        rewards = rows["reward"].astype(dtype)
        reward = (spread(powers.astype(dtype), rewards.shape) * rewards).sum(0)
        discount = spread(discount.astype(dtype), reward.shape)
        step = (rows["observation"], rows.get("action"), reward, discount, successor)
        return Transitions(*step, rows.get("extras"), rows.get("info"), valid, indices, chances)

    def _frames(self, state: ReplayState, slots: jax.Array, bits: jax.Array) -> tuple[Any, Any]:
        """The slots as an actor's stack holds them, and whether all that it held is still there."""
        before, flags = (self.stack or 1) - 1, index.marked(bits)
        if not before:
            return slots, flags["valid"][0]
        # An actor's frames go on over a lost life, though the run ends there.
        ends = ~runs.following(unpacked(bits)["resumes"])
        flags |= {name: flags[name] & ends for name in ("terminated", "truncated")}
        seen = same_run(flags, before)
        first = seen.argmax(0)[None]
        whole = seen[0] | (seen & flags["is_first"]).any(0)
        padding = jnp.take_along_axis(slots, first, 0) if self.pad == "edge" else state.rows
        return jnp.where(seen, slots, padding), whole


def require_successors(state: ReplayState, verb: str) -> None:
    if "next_observation" not in state.names:
        fix = "Add steps that have one. With share_observations=True it costs almost no memory."
        raise ValueError(mistake(verb, "a buffer that holds next_observation", "none in it", fix))
