"""Drawing slots in proportion to their priorities, from a wide sum tree."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.arrays import namespace
from jaxagents._core.draws import uniform_below
from jaxagents._core.pytrees import pytree

_FANOUT = 16


@pytree
@dataclasses.dataclass(frozen=True)
class Priorities:
    """`levels[0]` holds each slot's weight, and each later level the sums of the one before.

    Sums are always recomputed from their children, so rounding never builds up.
    """

    levels: tuple[Any, ...]
    largest: Any
    exponent: float  # Static. A weight is its priority to this power.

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

    def for_new_rows(self, given: Any, shape: tuple[int, ...]) -> Any:
        """The priorities that came with them, or else the largest so far."""
        xp = namespace(self.largest)
        if given is None:
            return xp.broadcast_to(self.largest, shape)
        given = as_float32(given).reshape(shape)
        return xp.where(is_priority(given), given, self.largest)

    def set(self, slots: Any, priorities: Any, keep: Any, exponent: float) -> Priorities:
        """Sets the `slots` marked `keep`. Among duplicates the largest priority wins.

        NumPy's levels change in place.
        """
        xp, first, size = namespace(self.largest), self.levels[0], len(self.levels[0])
        priorities = xp.where(keep, priorities, 0)
        # Bounded, so that no sum overflows and no positive priority is lost.
        limits = np.finfo(np.float32)
        weights = xp.clip(priorities**exponent, float(limits.tiny), float(limits.max) / (2 * size))
        weights = xp.where(priorities > 0, weights, 0)
        if isinstance(first, np.ndarray):
            first[slots[keep]] = 0
            np.maximum.at(first, slots[keep], weights[keep])
        else:
            targets = jnp.where(keep, slots, size)
            first = first.at[targets].set(0, mode="drop").at[targets].max(weights, mode="drop")
        levels, slots = [first], xp.where(keep, slots, 0)
        for level in self.levels[1:]:
            slots = slots // _FANOUT
            levels.append(assign(level, slots, _children(levels[-1], slots).sum(1)))
        largest = xp.maximum(self.largest, priorities.max(initial=0))
        return Priorities(tuple(levels), largest, exponent)

    def draw(self, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
        """Slots and their probabilities, which are zero if every weight is."""
        slots = jnp.zeros(count, jnp.int32)
        # A fresh number for each level, as one float32 cannot tell a million slots apart evenly.
        draws = fractions(key, len(self.levels) * count).reshape(len(self.levels), count, 1)
        for level, draw in zip(self.levels[::-1], draws, strict=True):
            weights = _children(level, slots)
            sums = jnp.cumsum(weights, 1)
            hits = (sums > draw * sums[:, -1:]) & (weights > 0)
            # Where rounding leaves no hit, the heaviest child stands in: never an empty one.
            child = jnp.where(hits, jnp.inf, weights).argmax(1)
            slots = slots * _FANOUT + child.astype(jnp.int32)
        return slots, self.chances(slots)

    def chances(self, slots: jax.Array) -> jax.Array:
        return self.levels[0][slots] / jnp.where(self.total > 0, self.total, 1)

    @property
    def _child_names(self) -> tuple[str, str]:
        # Checkpoints hold names but no static fields, so the exponent goes into a name.
        return f"levels_for_exponent_{self.exponent}".replace(".", "_"), "largest"

    def _flatten(self) -> tuple[Any, float]:
        return (self.levels, self.largest), self.exponent

    @classmethod
    def _unflatten(cls, exponent: float, children: Any) -> Priorities:
        levels, largest = children
        return cls(levels, largest, exponent)


def fractions(key: jax.Array, count: int) -> jax.Array:
    """Uniform floats in [0, 1). On a CPU, `jax.random.uniform` would be a loop of many kernels."""
    return uniform_below(key, jnp.uint32(2**24), count).astype(jnp.float32) / 2**24


def as_float32(x: Any) -> Any:
    """No gradient flows into a priority."""
    return (x if isinstance(x, np.ndarray) else jax.lax.stop_gradient(x)).astype(np.float32)


def is_priority(x: Any) -> Any:
    return (x >= 0) & (x < np.inf)


def assign(x: Any, index: Any, new: Any) -> Any:
    """`x.at[index].set(new)`, which changes a NumPy array in place."""
    if not isinstance(x, np.ndarray):
        return x.at[index].set(new)
    x[index] = new
    return x


def _children(level: jax.Array, parents: jax.Array) -> jax.Array:
    return level.reshape(-1, _FANOUT)[parents]
