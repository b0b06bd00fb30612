"""Returns: discounted, lambda and n-step."""

from functools import partial

import jax
import jax.numpy as jnp

from jaxagents._core.devices import Method
from jaxagents._core.errors import static_int
from jaxagents._core.runs import following
from jaxagents._core.types import ArrayLike
from jaxagents.targets.inputs import Rows, evaluate
from jaxagents.targets.recurrence import Link


def discounted_returns(
    rewards: ArrayLike,
    *,
    next_values: ArrayLike | None = None,
    discount: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike | None,
    valid: ArrayLike | None = None,
    active: ArrayLike | None = None,
    stop_gradient: bool = True,
    method: Method = "auto",
) -> jax.Array:
    """The discounted sum of the rewards that are still to come, for each row.

        G[t] = rewards[t] + discount * G[t + 1]          where the run goes on
        G[t] = rewards[t] + discount * next_values[t]    at its last row

    Args:
        rewards: `[T, ...]`. Row `t` is what the action of row `t` earned.
        next_values: `[T, ...]`. The value of each row's true successor, read only at the last row
            of a run that did not terminate. Without it, no run has a future.
        discount: In [-1, 1], a scalar or `[T, ...]`. Row `t`'s weighs what follows row `t`.
        terminated: `[T, ...]` flags: the episode ended here, and has no future.
        truncated: `[T, ...]` flags: the episode was cut short here. `None` says that none was.
        valid: `[T, ...]` flags. An invalid row gives zero, and interrupts the run before it.
        active: `[T, ...]` flags. An inactive row gives zero, and its reward goes to the last active
            row before it.
        stop_gradient: Whether the result is a constant to `jax.grad`.
        method: `"sequential"` suits CPUs, `"parallel"` accelerators, and `"auto"` picks.

    Returns:
        `G`, shaped like the rewards.

    Raises:
        ValueError: The shapes differ, or a concrete number or flag is out of its range.

    Examples:
        >>> import jaxagents as ja
        >>> ends = dict(terminated=[0, 0, 1], truncated=None)
        >>> ja.discounted_returns([1, 1, 1], discount=0.5, **ends).tolist()
        [1.75, 1.5, 1.0]
    """
    numbers = dict(rewards=rewards, discount=discount)
    if next_values is not None:
        numbers["next_values"] = next_values
    flags = (terminated, truncated, valid, active)
    return evaluate(_discounted, numbers, flags, stop_gradient, method)


def _discounted(rows: Rows) -> jax.Array:
    term = rows.rewards
    if hasattr(rows, "next_values"):
        term += rows.discount * jnp.where(rows.goes_on, 0, rows.next_values)
    return rows.accumulate(term, rows.discount)


def lambda_returns(
    rewards: ArrayLike,
    *,
    next_values: ArrayLike,
    lambda_: ArrayLike,
    discount: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike | None,
    valid: ArrayLike | None = None,
    active: ArrayLike | None = None,
    stop_gradient: bool = True,
    method: Method = "auto",
) -> jax.Array:
    """The lambda-return, which blends returns of every length (Sutton and Barto, 2018, chapter 12).

        G[t] = rewards[t] + discount * ((1 - lambda_) * next_values[t] + lambda_ * G[t + 1])
        G[t] = rewards[t] + discount * next_values[t]    at a run's last row

    With each successor's greatest Q as `next_values`, it is the target of Peng's Q(lambda).

    Args:
        rewards: `[T, ...]`. Row `t` is what the action of row `t` earned.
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
        `G`, shaped like the rewards.

    Raises:
        ValueError: The shapes differ, or a concrete number or flag is out of its range.

    Examples:
        >>> import jaxagents as ja
        >>> ends = dict(terminated=[0, 0], truncated=None)
        >>> ja.lambda_returns([1, 1], next_values=[4, 8], lambda_=0.5, discount=1, **ends).tolist()
        [7.5, 9.0]
    """
    numbers = dict(rewards=rewards, next_values=next_values, lambda_=lambda_, discount=discount)
    return evaluate(_lambda, numbers, (terminated, truncated, valid, active), stop_gradient, method)


def _lambda(rows: Rows) -> jax.Array:
    estimate = jnp.where(rows.goes_on, 1 - rows.lambda_, 1) * rows.next_values
    return rows.accumulate(rows.rewards + rows.discount * estimate, rows.discount * rows.lambda_)


def n_step_returns(
    rewards: ArrayLike,
    *,
    next_values: ArrayLike,
    n: int,
    discount: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike | None,
    valid: ArrayLike | None = None,
    stop_gradient: bool = True,
    method: Method = "auto",
) -> jax.Array:
    """The next `n` rewards, discounted, and then the value of where they led.

        G[t] = sum(discount**i * rewards[t + i] for i in range(k))
               + discount**k * next_values[t + k - 1]

    `k` is `n`, or less where the run ends first.

    Args:
        rewards: `[T, ...]`. Row `t` is what the action of row `t` earned.
        next_values: `[T, ...]`. The value of each row's true successor, as `successor_values`
            gives it. Never read where `terminated`.
        n: The most rewards to add up: a Python int, at least 1.
        discount: In [-1, 1], a scalar or `[T, ...]`. Row `t`'s weighs what follows row `t`.
        terminated: `[T, ...]` flags: the episode ended here, and has no future.
        truncated: `[T, ...]` flags: the episode was cut short here. `None` says that none was.
        valid: `[T, ...]` flags. An invalid row gives zero, and interrupts the run before it.
        stop_gradient: Whether the result is a constant to `jax.grad`.
        method: As for the other targets, but here each takes the same `log2(n)` passes.

    Returns:
        `G`, shaped like the rewards.

    Raises:
        ValueError: The shapes differ, or a concrete number or flag is out of its range.
    """
    numbers = dict(rewards=rewards, next_values=next_values, discount=discount)
    flags, static = (terminated, truncated, valid), (static_int(n, "n", 1, any_size=True),)
    return evaluate(_n_step, numbers, flags, stop_gradient, method, static)


def _n_step(rows: Rows, n: int) -> jax.Array:
    returns = rows.rewards + rows.discount * rows.next_values
    # Windows start one row long. `link` puts `span` more rows in front of each, and `span`
    # doubles, so the binary digits of n - 1 say which links to apply.
    link = Link(jnp.where(rows.goes_on, rows.rewards, returns), rows.discount, rows.goes_on)
    span, more = 1, min(n, len(returns)) - 1
    while span <= more:
        ahead = partial(following, by=span)
        if more & span:
            returns = link(ahead(returns))
        link, span = link.joined_to(link.map(ahead)), 2 * span
    return returns
