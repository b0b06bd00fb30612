"""Targets built from temporal differences: GAE, V-trace and Retrace."""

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
    """Generalised advantage estimation (Schulman et al., 2016).

        d[t] = rewards[t] + discount * next_values[t] - values[t]
        advantages[t] = d[t] + discount * lambda_ * advantages[t + 1]
        targets = advantages + values

    The sum stops at the end of each run. A truncated row bootstraps; a terminated one does not.

    Args:
        rewards: `[T, ...]`. Row `t` is what the action of row `t` earned.
        values: `[T, ...]`. The critic's value of each row's observation.
        next_values: `[T, ...]`. The value of each row's true successor, as `successor_values`
            gives it. Never read where `terminated`.
        lambda_: In [0, 1], a scalar or `[T, ...]`. At 0 the target looks one step ahead, and at 1
            to the end of the run.
        discount: In [-1, 1], a scalar or `[T, ...]`. Row `t`'s weighs what follows row `t`.
        terminated: `[T, ...]` flags: the episode ended here, and has no future.
        truncated: `[T, ...]` flags: the episode was cut short here. `None` says that none was.
        valid: `[T, ...]` flags. An invalid row gives zero, and interrupts the run before it.
        active: `[T, ...]` flags. An inactive row gives zero, and its reward goes to the last active
            row before it.
        stop_gradient: Whether the result is a constant to `jax.grad`.
        method: `"sequential"` suits CPUs, `"parallel"` accelerators, and `"auto"` picks.

    Returns:
        `(advantages, targets)`, for the policy's loss and the critic's, each like the rewards.

    Raises:
        ValueError: The shapes differ, or a concrete number or flag is out of its range.

    Examples:
        >>> import jaxagents as ja
        >>> advantages, targets = ja.gae(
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
    """V-trace, for steps that an older policy collected (Espeholt et al., 2018).

        d[t] = rewards[t] + discount * next_values[t] - values[t]
        E[t] = min(clip_rho, ratios[t]) * d[t] + discount * lambda_ * min(1, ratios[t]) * E[t + 1]
        advantages[t] = min(clip_pg_rho, ratios[t]) * (d[t] + discount * lambda_ * E[t + 1])
        targets = E + values

    `E` is zero past the end of each run. The advantages are those that rlax gives.

    Args:
        rewards: `[T, ...]`. Row `t` is what the action of row `t` earned.
        values: `[T, ...]`. The critic's value of each row's observation.
        next_values: `[T, ...]`. The value of each row's true successor, as `successor_values`
            gives it. Never read where `terminated`.
        ratios: `[T, ...]`. The target policy's probability of each row's action, over the
            behaviour policy's.
        lambda_: In [0, 1], a scalar or `[T, ...]`. At 0 the target looks one step ahead, and at 1
            to the end of the run.
        clip_rho: The most that a ratio may weigh in the targets. A scalar or `[T, ...]`.
        clip_pg_rho: The same for the advantages.
        discount: In [-1, 1], a scalar or `[T, ...]`. Row `t`'s weighs what follows row `t`.
        terminated: `[T, ...]` flags: the episode ended here, and has no future.
        truncated: `[T, ...]` flags: the episode was cut short here. `None` says that none was.
        valid: `[T, ...]` flags. An invalid row gives zero, and interrupts the run before it.
        stop_gradient: Whether the result is a constant to `jax.grad`.
        method: `"sequential"` suits CPUs, `"parallel"` accelerators, and `"auto"` picks.

    Returns:
        `(advantages, targets)`, for the policy's loss and the critic's, each like the rewards.

    Raises:
        ValueError: The shapes differ, or a concrete number or flag is out of its range.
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
    """Retrace: targets for action values, from another policy's steps (Munos et al., 2016).

        c[t] = lambda_ * min(1, ratios[t + 1])    and zero at a run's last row
        G[t] = rewards[t] + discount * (next_values[t] + c[t] * (G[t + 1] - q_values[t + 1]))

    Args:
        rewards: `[T, ...]`. Row `t` is what the action of row `t` earned.
        q_values: `[T, ...]`. The value of the action that each row took.
        next_values: `[T, ...]`. The expected Q of each row's true successor, under the target
            policy. Never read where `terminated`.
        ratios: `[T, ...]`. The target policy's probability of each row's action, over the
            behaviour policy's.
        lambda_: In [0, 1], a scalar or `[T, ...]`. At 0 the target looks one step ahead, and at 1
            to the end of the run.
        discount: In [-1, 1], a scalar or `[T, ...]`. Row `t`'s weighs what follows row `t`.
        terminated: `[T, ...]` flags: the episode ended here, and has no future.
        truncated: `[T, ...]` flags: the episode was cut short here. `None` says that none was.
        valid: `[T, ...]` flags. An invalid row gives zero, and interrupts the run before it.
        stop_gradient: Whether the result is a constant to `jax.grad`.
        method: `"sequential"` suits CPUs, `"parallel"` accelerators, and `"auto"` picks.

    Returns:
        `G`, the targets for `q_values`.

    Raises:
        ValueError: The shapes differ, or a concrete number or flag is out of its range.
    """
    numbers = dict(rewards=rewards, q_values=q_values, next_values=next_values, ratios=ratios)
    numbers |= dict(lambda_=lambda_, discount=discount)
    return evaluate(_retrace, numbers, (terminated, truncated, valid), stop_gradient, method)


def _retrace(rows: Rows) -> jax.Array:
    decay = rows.discount * rows.lambda_ * jnp.minimum(1, rows.next(rows.ratios))
    term = rows.rewards + rows.discount * rows.next_values - decay * rows.next(rows.q_values)
    return rows.accumulate(term, decay)
