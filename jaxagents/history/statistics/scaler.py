"""Scaling rewards by the spread of their discounted sum, as PPO does on continuous tasks."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp

from jaxagents._core.arrays import as_fraction
from jaxagents._core.checks import check_shape
from jaxagents._core.masking import mask, spread, where
from jaxagents._core.pytrees import pytree
from jaxagents._core.types import ArrayLike
from jaxagents.history.statistics.moments import RunningMoments
from jaxagents.history.statistics.totals import no_totals, rows_for
from jaxagents.history.steps import Steps, fields_of
from jaxagents.targets.links import Link
from jaxagents.targets.recurrence import solve_forwards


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
    _returns: jax.Array

    @classmethod
    def init(cls, num_lanes: int, reward_shape: Sequence[int] = ()) -> ReturnScaler:
        """`reward_shape` is that of one step's reward. Each entry gets a scale of its own."""
        returns = no_totals(num_lanes, reward_shape)
        return cls(RunningMoments.init(jnp.zeros_like(returns, shape=returns.shape[1:])), returns)

    def update(
        self, steps: Steps, discount: ArrayLike, *, axis_name: Hashable = None
    ) -> tuple[ReturnScaler, jax.Array]:
        """Takes the next `[T, num_lanes]` steps, and gives their rewards on the updated scale.

        Invalid rows give zero. Until `G` has varied, rewards keep their own scale.
        """
        check_shape(discount, "discount", (), "any one number")
        rows = rows_for(self._returns, steps)
        returns, carried = _running_returns(self._returns, rows, as_fraction(discount, "discount"))
        moments = self.moments.update(returns, rows.valid, axis_name=axis_name)
        deviation = jnp.sqrt(jnp.where(moments.variance == 0, 1, moments.variance))
        rewards = mask(rows.valid, rows.reward).astype(returns.dtype) / deviation[None, None]
        return ReturnScaler(moments, carried), rewards.reshape(steps.reward.shape)


@jax.jit
def _running_returns(carried: jax.Array, rows: Steps, discount: jax.Array) -> tuple[jax.Array, ...]:
    """Each row's `G`, and each lane's to carry on. It is the targets' recurrence, run forwards."""
    reward = mask(rows.valid, rows.reward).astype(carried.dtype)
    decay = where(rows.valid, jnp.full_like(reward, discount), jnp.ones_like(reward))
    # The carried sum is a row in front, and a blank row at the end takes the sum to carry on.
    term = jnp.concatenate([carried[None], reward, jnp.zeros_like(carried)[None]])
    decay = jnp.pad(decay, [(1, 1)] + [(0, 0)] * carried.ndim, constant_values=1)
    afresh = jnp.pad(rows.valid & (rows.terminated | rows.truncated), [(2, 0), (0, 0)])
    if (is_first := fields_of(rows)["is_first"]) is not None:
        afresh |= jnp.pad(is_first, [(1, 1), (0, 0)])
    goes_on = spread(~afresh.at[0].set(True), term.shape)
    returns = solve_forwards(Link(term, decay, goes_on), "auto")
    return returns[1:-1], returns[-1]
