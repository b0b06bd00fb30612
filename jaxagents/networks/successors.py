"""The values of a rollout's successors, without a second pass of the critic over all of it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxagents._core import runs
from jaxagents._core.arrays import as_real
from jaxagents._core.checks import check_leading, check_shape
from jaxagents._core.eager import jit
from jaxagents._core.errors import is_traced, mistake
from jaxagents._core.rows import mask, spread, where
from jaxagents._core.types import ArrayLike, PyTree
from jaxagents._core.unstable import vary_alike
from jaxagents.history.steps import Steps, checked_steps, flags_of, with_lane_axis

_CHUNKS = 32  # The critic sees this share of each lane's rows at a time.
# Rows move only within their own lane, so sharded lanes exchange nothing.
_by_lane = partial(jax.vmap, in_axes=1, out_axes=1)


def successor_values(
    critic: Callable[[PyTree], ArrayLike], steps: Steps, values: ArrayLike
) -> jax.Array:
    """The value of each step's `next_observation`: the `next_values` that the targets take.

        values[t + 1]                   where the run goes on
        critic(next_observation[t])     where it is interrupted
        0                               where it terminates, or the row is invalid

    So the critic is needed only at time limits, gaps and the rollout's last row. It is given those
    rows in chunks of one size, filled up with other rows.

    Args:
        critic: From `[N, ...]` observations to `[N, ...]` values. It must treat each row alone,
            and be the one that gave `values`. For a recurrent one, use `unroll_successors`.
        steps: `[T]` or `[T, B]`, with a `next_observation`.
        values: Those of `steps.observation`. They may have further axes.

    Returns:
        An array like `values`, which is a constant to `jax.grad`.

    Raises:
        ValueError: The steps have no `next_observation`, or the values have another shape.

    Examples:
        >>> import jaxagents as ja
        >>> ends = dict(terminated=[0, 0, 1], truncated=[0, 1, 0])
        >>> steps = ja.Steps([1, 2, 7], None, [0, 0, 0], next_observation=[2, 3, 8], **ends)
        >>> ja.successor_values(lambda seen: 10 * seen, steps, [10.0, 20.0, 70.0]).tolist()
        [20.0, 30.0, 0.0]
    """
    lanes = with_lane_axis(checked_steps(steps, host=True))
    values = as_real(values, "values")
    check_leading(values, "values", steps.shape, "the steps")
    if lanes.next_observation is None:
        fix = "Collectors give one. For a log, see Steps.from_flat and steps.with_successors."
        raise ValueError(mistake("steps", "a next_observation", None, fix))
    if not values.size:
        return jnp.asarray(values)
    size, flags = -(-steps.shape[0] // _CHUNKS), flags_of(lanes)
    rows, most, found = _plan(flags, values, len(steps.shape), size)
    shape = (size * lanes.shape[1], *found.shape[2:])

    def value_a_chunk(carry: Any) -> Any:
        start, found = carry
        new = jnp.asarray(critic(_chunk(lanes.next_observation, rows, start, size)))
        check_shape(new, "critic(observations)", shape, "the values of as many rows")
        return vary_alike((start + size, _with_chunk(found, start, new, size)))

    carry = vary_alike((0, found, most))[:2]
    if is_traced(most):
        carry = jax.lax.while_loop(lambda carry: carry[0] < most, value_a_chunk, carry)
    else:  # That loop would be compiled anew for each critic.
        for _ in range(0, int(most), size):
            carry = value_a_chunk(carry)
    return _merged(flags, values, carry[1])


@partial(jax.jit, static_argnums=(2, 3))
def _plan(flags: runs.Flags, values: jax.Array, rank: int, size: int) -> Any:
    """Each lane's interrupted rows in order, the most in any lane, and room for their values."""
    length, counts = len(values), jnp.cumsum(flags.interrupted, 0, jnp.int32)
    ranks = jnp.arange(1, -(-length // size) * size + 1, dtype=jnp.int32)
    method = "compare_all" if length <= 128 else "scan_unrolled"
    rows = _by_lane(lambda lane: jnp.searchsorted(lane, ranks, method=method))(counts)
    # A product keeps the lanes' explicit sharding, which JAX 0.11's `zeros_like` drops.
    room = spread((0 * rows).astype(values.dtype), rows.shape + values.shape[rank:])
    return jnp.minimum(rows, length - 1), counts.max(), room


@partial(jax.jit, static_argnums=3)
def _chunk(observations: PyTree, rows: jax.Array, start: Any, size: int) -> PyTree:
    rows = jax.lax.dynamic_slice_in_dim(rows, start, size)

    def take(x: jax.Array) -> jax.Array:
        return jnp.swapaxes(_take(x, rows), 0, 1).reshape(rows.size, *x.shape[2:])

    return jax.tree.map(take, observations)


@partial(jax.jit, static_argnums=3)
def _with_chunk(found: jax.Array, start: Any, new: jax.Array, size: int) -> jax.Array:
    new = jax.lax.stop_gradient(new).astype(found.dtype).reshape(-1, size, *found.shape[2:])
    return jax.lax.dynamic_update_slice_in_dim(found, jnp.swapaxes(new, 0, 1), start, 0)


@jit
def _merged(flags: runs.Flags, values: Any, found: jax.Array) -> jax.Array:
    ranks = jnp.maximum(jnp.cumsum(flags.interrupted, 0, jnp.int32) - 1, 0)
    known = runs.following(values.reshape(len(values), *found.shape[1:]))
    merged = where(flags.interrupted, _take(found, ranks), mask(flags.goes_on, known))
    return jax.lax.stop_gradient(merged).reshape(values.shape)


def _take(x: jax.Array, rows: jax.Array) -> jax.Array:
    return _by_lane(lambda lane, own: lane[own])(x, rows)
