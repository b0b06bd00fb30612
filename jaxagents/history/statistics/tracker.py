"""Whole episodes' returns and lengths, across the rollouts that cut them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxagents._core.masking import mask, spread
from jaxagents._core.methods import dispatch
from jaxagents._core.pytrees import pytree
from jaxagents._core.runs import preceding
from jaxagents.history.statistics.totals import no_totals, rows_for
from jaxagents.history.steps import Steps, fields_of
from jaxagents.targets.links import Link
from jaxagents.targets.recurrence import solve_forwards

_LONG = 4096  # Up to this many rows, a plain float32 sum is right to about one part in 10,000.


class Episodes(NamedTuple):
    """Shaped like the steps: real where `valid`, at each episode's last row, and zero elsewhere.

    `returns` also has the reward's further axes.
    """

    returns: jax.Array
    lengths: jax.Array
    valid: jax.Array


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

    _returns: jax.Array
    _lengths: jax.Array
    _seen_start: jax.Array

    @classmethod
    def init(cls, num_lanes: int, reward_shape: Sequence[int] = ()) -> EpisodeTracker:
        """`reward_shape` is that of one step's reward. Each entry is summed apart."""
        returns = no_totals(num_lanes, reward_shape)
        return cls(returns, jnp.zeros(len(returns), jnp.int32), jnp.zeros(len(returns), bool))

    def update(self, steps: Steps) -> tuple[EpisodeTracker, Episodes]:
        """Takes the next `[T, num_lanes]` steps, and reports the episodes that end in them."""
        rows = rows_for(self._returns, steps)
        flags = (rows.valid, rows.terminated | rows.truncated, fields_of(rows)["is_first"])
        tracker, episodes = _track(self, rows.reward, *flags)
        return tracker, jax.tree.map(lambda x: x.reshape(steps.shape + x.shape[2:]), episodes)


@jax.jit
def _track(
    before: EpisodeTracker,
    reward: jax.Array,
    valid: jax.Array,
    done: jax.Array,
    is_first: jax.Array | None,
) -> tuple[EpisodeTracker, Episodes]:
    reward, ends = mask(valid, reward).astype(before._returns.dtype), valid & done
    if not len(valid):
        return before, Episodes(reward, valid.astype(jnp.int32), ends)
    after_end = preceding(ends, False)
    starts = after_end if is_first is None else is_first
    afresh = after_end | starts

    returns = _running_sum(reward, afresh)
    # An episode has at most one start, so one sum counts both: steps, and starts in the last bit.
    counts = _running_sum(2 * valid.astype(jnp.uint32) + starts.astype(jnp.uint32), afresh)
    lengths, seen_start = (counts // 2).astype(jnp.int32), counts % 2 == 1

    # What was carried in is added last, so that a large total is rounded once a rollout.
    time = jnp.arange(len(valid))[:, None]
    carries_on = time < jnp.where(afresh, time, len(valid)).min(0, keepdims=True)
    carried = mask(carries_on, jax.tree.map(lambda x: x[None], before))
    returns, lengths = returns + carried._returns, lengths + carried._lengths
    seen_start |= carried._seen_start

    after = mask(~ends[-1], EpisodeTracker(returns[-1], lengths[-1], seen_start[-1]))
    if is_first is None:  # Then the first valid row of an idle lane is a start too.
        seen_start |= (before._lengths == 0)[None] & (lengths > 0)
        after = dataclasses.replace(after, _seen_start=seen_start[-1] | ends[-1])
    return after, mask(ends & seen_start, Episodes(returns, lengths, ends))


def _running_sum(x: jax.Array, afresh: jax.Array) -> jax.Array:
    goes_on = spread(~afresh & preceding(jnp.ones_like(afresh), False), x.shape)
    link = Link(x, jnp.ones((), x.dtype), goes_on)
    if x.shape[1:] == (1,):  # XLA vectorises along the last axis.
        link = link.map(jnp.ravel)
    in_blocks = partial(solve_forwards, method="parallel")
    return dispatch("auto", _one_by_one, in_blocks, link).reshape(x.shape)


def _one_by_one(link: Link) -> jax.Array:
    """Added one by one, a million float32s are off by 1%. So what rounding lost is summed too."""
    sums = solve_forwards(link, "sequential")
    if len(sums) <= _LONG or sums.dtype != jnp.float32:
        return sums
    lost = link.term - (sums - mask(link.goes_on, preceding(sums)))
    return sums + solve_forwards(link._replace(term=mask(jnp.isfinite(lost), lost)), "sequential")
