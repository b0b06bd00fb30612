"""Scaling rewards by the spread of their discounted sum, as PPO does on continuous tasks."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp

from jaxagents._core.arrays import as_fraction
from jaxagents._core.checks import check_shape
from jaxagents._core.masking import mask, where
from jaxagents._core.pytrees import pytree
from jaxagents._core.types import ArrayLike
from jaxagents.history.statistics.moments import RunningMoments, clipped
from jaxagents.history.statistics.totals import Sum, carried_into, no_totals, rows_for, running_sum
from jaxagents.history.steps import Steps, flags_of


@pytree
@dataclasses.dataclass(frozen=True)
class ReturnScaler:
    """Divides rewards by the running deviation of `G[t] = discount * G[t - 1] + r[t]`.

    `G` starts afresh with each episode, and carries on from one rollout to the next.

    Attributes:
        moments: Those of every `G` so far.

    >>> steps = Steps(None, None, [2.0, 5.0], [False, True])
    >>> scaler, rewards = ReturnScaler.init(1).update(steps, 0.5)  # G is 2, then 6.
    >>> rewards.tolist()
    [1.0, 2.5]
    """

    moments: RunningMoments
    _returns: Sum

    def __post_init__(self) -> None:
        vars(self).update(_returns=Sum.of(self._returns))

    @classmethod
    def init(cls, num_lanes: int, reward_shape: Sequence[int] = ()) -> ReturnScaler:
        """`reward_shape` is that of one step's reward. Each entry gets a scale of its own."""
        returns = no_totals(num_lanes, reward_shape)
        return cls(RunningMoments.init(jnp.zeros(returns.value.shape[1:], float)), returns)

    def update(
        self,
        steps: Steps,
        discount: ArrayLike,
        *,
        clip: float | None = 10.0,
        axis_name: Hashable = None,
    ) -> tuple[ReturnScaler, jax.Array]:
        """Takes the next `[T, num_lanes]` steps, and gives their rewards on the updated scale.

        Invalid rows give zero. Until `G` has varied, rewards keep their own scale. The first few
        returns can be nearly equal, so the results are at most `clip` in size.
        """
        check_shape(discount, "discount", (), "any one number")
        rows = rows_for(self._returns, steps)
        returns, carried = _running_returns(self._returns, rows, as_fraction(discount, "discount"))
        moments = self.moments.update(returns, rows.valid, axis_name=axis_name)
        deviation = jnp.sqrt(jnp.where(moments.variance == 0, 1, moments.variance))
        rewards = mask(rows.valid, rows.reward).astype(returns.dtype) / deviation[None, None]
        return ReturnScaler(moments, carried), clipped(rewards, clip).reshape(steps.reward.shape)


@jax.jit
def _running_returns(before: Sum, rows: Steps, discount: jax.Array) -> tuple[jax.Array, Sum]:
    """Each row's `G`, and each lane's to carry on, which is that of a blank row at the end."""
    blank_row = [(0, 1)] + [(0, 0)] * before.value.ndim
    reward = mask(rows.valid, rows.reward).astype(before.value.dtype)
    decay = where(rows.valid, jnp.full_like(reward, discount), jnp.ones_like(reward))
    reward, decay = jnp.pad(reward, blank_row), jnp.pad(decay, blank_row, constant_values=1)
    flags = flags_of(rows)
    afresh = jnp.pad(flags.valid & flags.done, [(1, 0), (0, 0)])
    if flags.is_first is not None:
        afresh |= jnp.pad(flags.is_first, [(0, 1), (0, 0)])
    # `G - carried` follows the same recurrence, and is small enough to keep each reward's digits.
    carried = carried_into(afresh, before)
    returns = carried.add(running_sum(reward + (decay - 1) * carried.value, afresh, decay))
    return returns.value[:-1], jax.tree.map(lambda x: x[-1], returns)
