"""Drawing slots in proportion to their priorities, from a wide sum tree."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.pytrees import STATIC, pytree

_FANOUT = 16


@pytree
@dataclasses.dataclass(frozen=True)
class Priorities:
    """`levels[0]` holds each slot's weight, and each later level the sums of the one before.

    Sums are always recomputed from their children, so rounding never builds up.
    """

    levels: tuple[jax.Array, ...]
    largest: jax.Array
    exponent: float = dataclasses.field(metadata=STATIC)

    @classmethod
    def init(cls, size: int, exponent: float) -> Priorities:
        levels: list[jax.Array] = []
        while not levels or size > 1:
            size = -(-size // _FANOUT)
            levels.append(jnp.zeros(size * _FANOUT, jnp.float32))
        return cls(tuple(levels), jnp.float32(1), exponent)

    @property
    def total(self) -> jax.Array:
        return self.levels[-1].sum()

    def for_new_rows(self, given: jax.Array | None) -> jax.Array:
        """The priorities that came with them, as a vector, or else the largest so far."""
        if given is None:
            return self.largest
        given = jax.lax.stop_gradient(given).astype(jnp.float32).ravel()
        return jnp.where(is_priority(given), given, self.largest)

    def set(
        self, slots: jax.Array, priorities: jax.Array, keep: jax.Array, exponent: float
    ) -> Priorities:
        """Sets the `slots` marked `keep`. Among duplicates the largest priority wins."""
        size = len(self.levels[0])
        priorities = jnp.where(keep, priorities, 0)
        # Bounded, so that no sum overflows and no positive priority is lost.
        limits = np.finfo(np.float32)
        weights = jnp.clip(priorities**exponent, float(limits.tiny), float(limits.max) / (2 * size))
        weights = jnp.where(priorities > 0, weights, 0)
        targets = jnp.where(keep, slots, size)
        levels = [
            self.levels[0].at[targets].set(0, mode="drop").at[targets].max(weights, mode="drop")
        ]
        for level in self.levels[1:]:
            slots = slots // _FANOUT
            levels.append(level.at[slots].set(_children(levels[-1], slots).sum(1)))
        largest = jnp.maximum(self.largest, priorities.max(initial=0))
        return Priorities(tuple(levels), largest, exponent)

    def draw(self, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        """Slots and their probabilities, which are zero if every weight is."""
        slots = jnp.zeros(count, jnp.int32)
        # A fresh number for each level, as one float32 cannot tell a million slots apart evenly.
        draws = jax.random.uniform(key, (len(self.levels), count, 1), jnp.float32)
        for level, draw in zip(self.levels[::-1], draws, strict=True):
            weights = _children(level, slots)
            sums = jnp.cumsum(weights, 1)
            hits = (sums > draw * sums[:, -1:]) & (weights > 0)
            # Where rounding leaves no hit, the heaviest child stands in: never an empty one.
            child = jnp.where(hits, jnp.inf, weights).argmax(1)
            slots = slots * _FANOUT + child.astype(jnp.int32)
        return slots, self.levels[0][slots] / jnp.where(self.total > 0, self.total, 1)


def is_priority(x: jax.Array) -> jax.Array:
    return (x >= 0) & jnp.isfinite(x)


def _children(level: jax.Array, parents: jax.Array) -> jax.Array:
    return level.reshape(-1, _FANOUT)[parents]
