"""Restarting the lanes whose episode ended: by resetting every lane, or only those.

Both ways give a lane the reset of its own key, so they differ in cost alone.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from jaxagents._core.devices import dispatch
from jaxagents._core.rows import where
from jaxagents._core.types import PyTree
from jaxagents._core.unstable import (
    in_shard_map,
    vary_alike,
    with_vmap_rule,
    without_closure,
    work_of,
)

Resets = Literal["eager", "lazy", "auto"]
# For each input of a reset, whether it has each axis of the lanes. `vmap` adds an axis to those.
Axes = tuple[tuple[bool, ...], ...]


def eagerly(
    reset: Callable[..., PyTree], axes: Axes, ended: jax.Array, inputs: list[Any], now: PyTree
) -> PyTree:
    """`now`, with `reset(*inputs)` in the lanes that `ended`. `reset` sees one lane."""
    for level in reversed(range(ended.ndim)):
        reset = jax.vmap(reset, [0 if has[level] else None for has in axes])
    return where(ended, reset(*inputs), now)


def lazily(
    reset: Callable[..., PyTree], axes: Axes, ended: jax.Array, inputs: list[Any], now: PyTree
) -> PyTree:
    """The same as `eagerly`, but it resets no lane in vain. Gradients use the eager way."""
    # The transformations below cannot see what `reset` closes over, so that becomes an input too.
    lane = [x[0] if has[0] else x for x, has in zip(inputs, axes, strict=True)]
    pure, constants = without_closure(reset, *lane)
    axes += ((False,),) * len(constants)
    restart = jax.custom_jvp(_mappable(pure, axes))
    restart.defjvp(partial(jax.jvp, partial(eagerly, pure, axes)))
    return restart(ended, [*inputs, *constants], now)


def _mappable(reset: Callable[..., PyTree], axes: Axes) -> Callable[..., PyTree]:
    """Takes a mapped axis as more lanes. A mapped loop would copy all lanes for each reset."""

    def restart(ended: jax.Array, inputs: list[Any], now: PyTree) -> PyTree:
        # A CPU is quickest a lane at a time. An accelerator needs many at once to be busy.
        width = -(-ended.size // 16)
        few = partial(_in_groups, reset, axes, 1, ended.size // 2)
        many = partial(_in_groups, reset, axes, width, 2 * width)
        return dispatch("auto", few, many, ended, inputs, now)

    def with_another_axis(size: int, mapped: Any, ended: Any, inputs: Any, now: Any) -> Any:
        def widen(x: jax.Array, has_axis: bool) -> jax.Array:
            return x if has_axis else jnp.broadcast_to(x, (size, *x.shape))

        ended, now = jax.tree.map(widen, (ended, now), (mapped[0], mapped[2]))
        inputs = [widen(inputs[0], mapped[1][0]), *inputs[1:]]  # Each lane has its own key.
        wider = tuple((new, *old) for new, old in zip([True, *mapped[1][1:]], axes, strict=True))
        return _mappable(reset, wider)(ended, inputs, now), jax.tree.map(lambda _: True, now)

    return with_vmap_rule(restart, with_another_axis)


def _in_groups(
    reset: Callable[..., PyTree],
    axes: Axes,
    width: int,
    most: int,
    ended: jax.Array,
    inputs: list[Any],
    now: PyTree,
) -> PyTree:
    """Resets `width` lanes at a time, in place; or all at once, if more than `most` ended."""

    def all_at_once(carry: Any) -> Any:
        # Unless the keys depend on the carry, XLA lifts the resets out, to run at every step.
        keys = where(carry[0], inputs[0], jnp.zeros_like(inputs[0]))
        fresh = eagerly(reset, axes, carry[0], [keys, *inputs[1:]], carry[1])
        return jnp.zeros_like(carry[0]), fresh

    def one_lane(place: jax.Array) -> PyTree:
        lane = jnp.unravel_index(place, ended.shape)
        own = [tuple(i for i, has in zip(lane, each, strict=True) if has) for each in axes]
        return reset(*(x[index] if index else x for x, index in zip(inputs, own, strict=True)))

    def one_group(carry: Any) -> Any:
        waiting = carry[0].ravel()
        if width == 1:
            places = waiting.argmax()
            fresh = one_lane(places)
        else:  # A group that is not full repeats its first lane.
            places = jnp.flatnonzero(waiting, size=width, fill_value=waiting.argmax())
            fresh = jax.vmap(one_lane)(places)
        lanes = jnp.unravel_index(places, ended.shape)
        return jax.tree.map(lambda x, new: x.at[lanes].set(new), carry, (False, fresh))

    # The first loop runs once or not at all. A `cond` would copy every lane at every step.
    carry = lax.while_loop(lambda c: c[0].sum() > most, all_at_once, vary_alike((ended, now)))
    return lax.while_loop(lambda c: c[0].any(), one_group, carry)[1]


def may_hang(inputs: list[Any], how: Resets) -> bool:
    """From its persistent cache, JAX 0.10 runs a loop's exchanges between CPUs out of order.

    A trace does not always show that it will be sharded, so `"auto"` takes no chance.
    """
    is_cached = jax.__version_info__ < (0, 11) and jax.config.values["jax_compilation_cache_dir"]
    sharded_over = max(jax.typeof(x).sharding.mesh.size for x in inputs)
    devices = jax.device_count() if how == "auto" else sharded_over
    return bool(is_cached) and jax.default_backend() == "cpu" and devices > 1 and not in_shard_map()


def lazy_is_cheaper(reset: Any, step: Any) -> bool:
    """Judges from the traced programs of one lane's reset and step."""
    work = work_of(reset.jaxpr)
    return work > _LEAST_WORK and work > work_of(step.jaxpr) / 4


_LEAST_WORK = 5_000  # Below this, resetting every lane costs less than finding those that ended.
