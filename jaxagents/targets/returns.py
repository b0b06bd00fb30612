"""Returns: discounted, lambda and n-step.

Every target takes plain arrays of one shape `[T, ...]`, and these arguments:

- `next_values[t]`: the value of row `t`'s true successor. Never read where `terminated`.
- `discount` in [-1, 1], `lambda_` in [0, 1]: scalars or per-step; row `t`'s weighs what follows it.
- `terminated`, `truncated`: the two ways to end. `truncated=None` says that there is none.
- `valid`: False marks padding, which gives zero and interrupts the run before it.
- `stop_gradient`: whether the result is a constant to `jax.grad`.
- `method`: `"sequential"` for CPUs, `"parallel"` for accelerators, or `"auto"`.

A flag may also have just the first two or more axes: `[T, B]` for rewards of `[T, B, agents]`.

Some take `active`. Each active row absorbs the inactive rows that follow it in its run: it adds
their rewards to its own, undiscounted, and the last of them supplies the end flags, `next_values`,
`discount` and `lambda_`. Inactive rows give zero, and their `values` are never read.
"""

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
    """Discounted reward-to-go, `[T, ...]`: `G[t] = r[t] + discount * G[t + 1]`.

    An interrupted run's future is `next_values` at its last row, or zero without them.

    Examples:
        >>> discounted_returns([1, 1, 1], discount=0.5, terminated=[0, 0, 1], truncated=None).tolist()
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
    """The lambda-return (Sutton and Barto, 2018, chapter 12), `[T, ...]`.

    `G[t] = r[t] + discount * ((1 - lambda_) * next_values[t] + lambda_ * G[t + 1])`, and
    `r[t] + discount * next_values[t]` at the last row of an interrupted run.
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
    """The n-step return, `[T, ...]`.

    `G[t] = r[t] + ... + discount**(k - 1) * r[t + k - 1] + discount**k * next_values[t + k - 1]`.
    `k` is the static `n`, or less where the run ends first. Either `method` takes `log2(n)` passes.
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
