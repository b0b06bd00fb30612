"""Targets built from temporal differences: GAE, V-trace and Retrace.

They share the arguments described in `returns`. `ratios[t]` is the target policy's probability of
row `t`'s action over the behaviour policy's.
"""

import jax
import jax.numpy as jnp

from jaxagents._core.devices import Method
from jaxagents._core.types import ArrayLike
from jaxagents.targets.inputs import Rows, evaluate


def gae(
    rewards: ArrayLike,
    *,
    values: ArrayLike,
    next_values: ArrayLike,
    lambda_: ArrayLike,
    discount: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike | None,
    valid: ArrayLike | None = None,
    active: ArrayLike | None = None,
    stop_gradient: bool = True,
    method: Method = "auto",
) -> tuple[jax.Array, jax.Array]:
    """Generalised advantage estimation (Schulman et al., 2016): `(advantages, targets)`.

    `A[t] = r[t] + discount * next_values[t] - values[t] + discount * lambda_ * A[t + 1]`, within
    each run, and `targets = A + values`. A truncated row bootstraps; a terminated one does not.

    Examples:
        >>> advantages, targets = gae(
        ...     [1, 2, 3, 4], values=[2, 4, 20, 6], next_values=[4, 8, 6, 0], discount=0.5,
        ...     lambda_=0.5, terminated=[0, 0, 0, 1], truncated=[0, 1, 0, 0])
        >>> advantages.tolist()
        [1.5, 2.0, -14.5, -2.0]
    """
    numbers = dict(rewards=rewards, values=values, next_values=next_values)
    numbers |= dict(lambda_=lambda_, discount=discount)
    return evaluate(_gae, numbers, (terminated, truncated, valid, active), stop_gradient, method)


def _gae(rows: Rows) -> tuple[jax.Array, jax.Array]:
    difference = rows.rewards + rows.discount * rows.next_values - rows.values
    advantages = rows.accumulate(difference, rows.discount * rows.lambda_)
    return advantages, advantages + rows.values


def vtrace(
    rewards: ArrayLike,
    *,
    values: ArrayLike,
    next_values: ArrayLike,
    ratios: ArrayLike,
    lambda_: ArrayLike = 1.0,
    clip_rho: ArrayLike = 1.0,
    clip_pg_rho: ArrayLike = 1.0,
    discount: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike | None,
    valid: ArrayLike | None = None,
    stop_gradient: bool = True,
    method: Method = "auto",
) -> tuple[jax.Array, jax.Array]:
    """V-trace (Espeholt et al., 2018): `(advantages, targets)`, with rlax's policy advantages.

    With `d[t] = r[t] + discount * next_values[t] - values[t]`, within each run:

        E[t] = min(clip_rho, ratios[t]) * d[t] + discount * lambda_ * min(1, ratios[t]) * E[t + 1]
        advantages[t] = min(clip_pg_rho, ratios[t]) * (d[t] + discount * lambda_ * E[t + 1])
        targets = E + values
    """
    numbers = dict(rewards=rewards, values=values, next_values=next_values, ratios=ratios)
    numbers |= dict(lambda_=lambda_, discount=discount, clip_rho=clip_rho, clip_pg_rho=clip_pg_rho)
    return evaluate(_vtrace, numbers, (terminated, truncated, valid), stop_gradient, method)


def _vtrace(rows: Rows) -> tuple[jax.Array, jax.Array]:
    difference = rows.rewards + rows.discount * rows.next_values - rows.values
    decay = rows.discount * rows.lambda_
    rho, c, pg_rho = (jnp.minimum(x, rows.ratios) for x in (rows.clip_rho, 1, rows.clip_pg_rho))
    errors = rows.accumulate(rho * difference, decay * c)
    return pg_rho * (difference + decay * rows.next(errors)), errors + rows.values


def retrace(
    rewards: ArrayLike,
    *,
    q_values: ArrayLike,
    next_values: ArrayLike,
    ratios: ArrayLike,
    lambda_: ArrayLike = 1.0,
    discount: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike | None,
    valid: ArrayLike | None = None,
    stop_gradient: bool = True,
    method: Method = "auto",
) -> jax.Array:
    """Retrace (Munos et al., 2016): targets for `q_values`, the values of the actions taken.

    `G[t] = r[t] + discount * (next_values[t] + c * (G[t + 1] - q_values[t + 1]))` within each run,
    where `c = lambda_ * min(1, ratios[t + 1])`. `next_values` is the successor's expected Q under
    the target policy.
    """
    numbers = dict(rewards=rewards, q_values=q_values, next_values=next_values, ratios=ratios)
    numbers |= dict(lambda_=lambda_, discount=discount)
    return evaluate(_retrace, numbers, (terminated, truncated, valid), stop_gradient, method)


def _retrace(rows: Rows) -> jax.Array:
    decay = rows.discount * rows.lambda_ * jnp.minimum(1, rows.next(rows.ratios))
    term = rows.rewards + rows.discount * rows.next_values - decay * rows.next(rows.q_values)
    return rows.accumulate(term, decay)
