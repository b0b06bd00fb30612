"""Where each run goes in `to_lanes`: the longest first, each into the first lane with room.

Each choice depends on those before it, so this is a loop, and it is kept short. Runs of one length
fill the lanes in turn, so they take one step together. Runs of more than half a lane cannot share
one, so they take no step at all: the `i`th of them opens lane `i`.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxagents._core.meshes import on_any_mesh
from jaxagents.history.packing.order import Order

_UNROLL = 4  # Halves an accelerator's launches, many of which would only count or store.


@partial(jax.jit, static_argnums=(1, 2))
@on_any_mesh
def first_fit(order: Order, length: int, num_lanes: int) -> tuple[jax.Array, jax.Array]:
    """`[length, num_lanes]`: the source row of each row of the lanes, and which are used."""
    if order.source.size == 0:
        return jnp.zeros((length, num_lanes), jnp.int32), jnp.zeros((length, num_lanes), bool)
    time, lane = jnp.indices((length, num_lanes), jnp.int32)
    # `longer[n]` runs have more than `n` steps. That is also the rank of the first with `n`.
    longer = jnp.pad(order.batch_sizes, (0, length))[: length + 1]
    half = min(length // 2, len(order.batch_sizes))
    opener = longer[length] + lane[0]
    used = (longer[:length, None] > opener[None]).sum(0, dtype=jnp.int32)
    used = jnp.where(used > half, used, 0)

    def place(used: jax.Array, group: Any) -> tuple[jax.Array, Any]:
        size, count, rank = group
        room = lax.div(length - used, size)
        earlier = lax.cumsum(room) - room
        taken = jnp.clip(count - earlier, 0, room)
        return used + taken * size, (jnp.where(taken > 0, used, length), rank + earlier)

    sizes = jnp.arange(half, 0, -1, dtype=jnp.int32)
    groups = (sizes, -jnp.diff(longer[: half + 1])[::-1], longer[half:0:-1])
    used, (offsets, ranks) = lax.scan(place, used, groups, unroll=_UNROLL)

    # A group is a lane's runs of one length. Group 0 is the run that opened it, if any did.
    blank = jnp.zeros_like(used, shape=time.shape)
    group = lax.cummax(blank.at[offsets, lane[:half]].set(time[:half] + 1, mode="drop"))
    offsets, ranks = jnp.pad(offsets, [(1, 0), (0, 0)]), jnp.concatenate([opener[None], ranks])
    size = jnp.where(group == 0, length, half + 1 - group)
    run, position = jnp.divmod(time - offsets[group, lane], size)
    stride = order.source.size // len(order.batch_sizes)
    return order.source[ranks[group, lane] + run] + position * stride, time < used[None]
