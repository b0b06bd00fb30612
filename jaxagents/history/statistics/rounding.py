"""Running sums in float32 that neither drift nor stall.

Late in a long run, an update is smaller than the gap between two floats, and rounding to the
nearest one drops it every time. Rounding up or down in proportion keeps it on average. The random
bits are hashed from the numbers at hand, so there is no key to keep, and a rerun gives the same.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxagents._core.types import PyTree


def seed_from(tree: PyTree) -> jax.Array:
    """One uint32 that depends on every number in `tree`."""
    seed = jnp.uint32(0)
    for leaf in jax.tree.leaves(tree):
        # With its place, or all one-hot rows would give one seed.
        places = jnp.arange(leaf.size, dtype=jnp.uint32).reshape(leaf.shape)
        seed = _scramble(seed + _scramble(_bits(leaf) + places).sum(dtype=jnp.uint32))
    return seed


def add_unbiased(total: jax.Array, amount: jax.Array, seed: jax.Array) -> jax.Array:
    """`total + amount`, rounded so that it is right on average. An exact sum stays exact."""
    nearest = total + amount
    if nearest.dtype == jnp.float64:
        return nearest
    fixed, lost = lax.stop_gradient((nearest, amount - (nearest - total)))
    gap = jnp.nextafter(fixed, jnp.copysign(jnp.full_like(lost, jnp.inf), lost)) - fixed
    chance = _scramble(seed ^ _scramble(_bits(total))).astype(jnp.float32) / 2.0**32
    return nearest + jnp.where(chance * abs(gap) < abs(lost), gap, 0)


def _bits(x: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(lax.stop_gradient(x).astype(jnp.float32), jnp.uint32)


def _scramble(x: jax.Array) -> jax.Array:
    """An integer hash, with MurmurHash3's constants: each bit of `x` moves every other."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        x = (x ^ (x >> shift)) * jnp.uint32(factor)
    return x ^ (x >> 16)
