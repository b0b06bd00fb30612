"""Whole episodes' returns and lengths, across the rollouts that cut them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxagents._core.masking import mask
from jaxagents._core.pytrees import pytree
from jaxagents._core.runs import Flags, preceding
from jaxagents.history.statistics.masked import masked_mean
from jaxagents.history.statistics.totals import Sum, carried_into, no_totals, rows_for, running_sum
from jaxagents.history.steps import Steps, flags_of


class Episodes(NamedTuple):
    """Shaped like the steps: real where `valid`, at each episode's last row, and zero elsewhere.

    `returns` also has the reward's further axes.
    """

    returns: jax.Array
    lengths: jax.Array
    valid: jax.Array

    @property
    def mean_return(self) -> jax.Array:
        """The mean return of the episodes that ended, or NaN if none did."""
        return mean_or_nan(self.returns, self.valid)


@jax.jit
def mean_or_nan(returns: jax.Array, valid: jax.Array) -> jax.Array:
    """With no episode, a zero would pass for a score."""
    return jnp.where(valid.any(), masked_mean(returns, valid), jnp.nan)


@pytree
@dataclasses.dataclass(frozen=True)
class EpisodeTracker:
    """Carries each lane's unfinished episode from one rollout to the next.

    An episode is reported at its terminated or truncated row, and only if it was seen from its
    start. Where `is_first` is given, it alone marks the starts, and an episode that it cuts off
    is dropped.

    >>> tracker = EpisodeTracker.init(1)
    >>> tracker, episodes = tracker.update(Steps(None, None, [1, 2], [False, False]))
    >>> tracker, episodes = tracker.update(Steps(None, None, [3], [True]))
    >>> episodes.returns.tolist(), episodes.lengths.tolist()
    ([6.0], [3])
    """

    _returns: Sum
    _lengths: jax.Array
    _seen_start: jax.Array

    def __post_init__(self) -> None:
        vars(self).update(_returns=Sum.of(self._returns))

    @classmethod
    def init(cls, num_lanes: int, reward_shape: Sequence[int] = ()) -> EpisodeTracker:
        """`reward_shape` is that of one step's reward. Each entry is summed apart."""
        returns = no_totals(num_lanes, reward_shape)
        return cls(returns, jnp.zeros(num_lanes, jnp.int32), jnp.zeros(num_lanes, bool))

    def update(self, steps: Steps) -> tuple[EpisodeTracker, Episodes]:
        """Takes the next `[T, num_lanes]` steps, and reports the episodes that end in them."""
        rows = rows_for(self._returns, steps)
        tracker, episodes = _track(self, rows.reward, flags_of(rows))
        return tracker, jax.tree.map(lambda x: x.reshape(steps.shape + x.shape[2:]), episodes)


@jax.jit
def _track(
    before: EpisodeTracker, reward: jax.Array, flags: Flags
) -> tuple[EpisodeTracker, Episodes]:
    valid, is_first = flags.valid, flags.is_first
    reward, ends = mask(valid, reward).astype(before._returns.value.dtype), valid & flags.done
    if not len(valid):
        return before, Episodes(reward, valid.astype(jnp.int32), ends)
    after_end = preceding(ends, False)
    starts = after_end if is_first is None else is_first
    afresh = after_end | starts

    carried = carried_into(afresh, before)
    returns = carried._returns.add(running_sum(reward, afresh))
    # An episode has at most one start, so one sum counts both: steps, and starts in the last bit.
    counts = running_sum(2 * valid.astype(jnp.uint32) + starts.astype(jnp.uint32), afresh)
    lengths = carried._lengths + (counts // 2).astype(jnp.int32)
    seen_start = carried._seen_start | (counts % 2 == 1)

    last = jax.tree.map(itemgetter(-1), EpisodeTracker(returns, lengths, seen_start))
    after = mask(~ends[-1], last)
    if is_first is None:  # Then the first valid row of an idle lane is a start too.
        seen_start |= (before._lengths == 0)[None] & (lengths > 0)
        after = dataclasses.replace(after, _seen_start=seen_start[-1] | ends[-1])
    return after, mask(ends & seen_start, Episodes(returns.value, lengths, ends))
