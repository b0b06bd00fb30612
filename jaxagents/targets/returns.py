"""Returns: discounted, lambda and n-step.

Every target takes plain arrays of one shape `[T, ...]`, and these arguments:

- `next_values[t]`: the value of row `t`'s true successor. Never read where `terminated`.
- `discount`, `lambda_`: scalars or per-step arrays in [0, 1]; row `t`'s weighs what follows it.
- `terminated`, `truncated`: the two ways to end. `truncated=None` says that there is none.
- `valid`: False marks padding, which gives zero and interrupts the run before it.
- `stop_gradient`: whether the result is a constant to `jax.grad`.
- `method`: `"sequential"` for CPUs, `"parallel"` for accelerators, or `"auto"`.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxagents._core.errors import static_int
from jaxagents._core.methods import Method
from jaxagents._core.runs import following
from jaxagents.targets.rows import Rows, evaluate


def discounted_returns(
    rewards: Any,
    *,
    next_values: Any = None,
    discount: Any,
    terminated: Any,
    truncated: Any,
    valid: Any = None,
    stop_gradient: bool = True,
    method: Method = "auto",
) -> jax.Array:
    """Discounted reward-to-go, `[T, ...]`: `G[t] = r[t] + discount * G[t + 1]`.

    An interrupted run's future is `next_values` at its last row, or zero without them.

    >>> discounted_returns([1, 1, 1], discount=0.5, terminated=[0, 0, 1], truncated=None).tolist()
    [1.75, 1.5, 1.0]
    """
    future = {} if next_values is None else {"next_values": next_values}
    flags = (terminated, truncated, valid)
    return evaluate(
        _discounted, flags, stop_gradient, method, (), rewards=rewards, discount=discount, **future
    )


def _discounted(
    rows: Rows, rewards: jax.Array, discount: jax.Array, next_values: jax.Array | None = None
) -> jax.Array:
    if next_values is not None:
        rewards = rewards + discount * jnp.where(rows.goes_on, 0, next_values)
    return rows.accumulate(rewards, discount)
