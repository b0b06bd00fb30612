"""What is carried from one rollout to the next: episodes' returns, and the scale of rewards."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxagents._core.devices import dispatch
from jaxagents._core.eager import compiled, jit
from jaxagents._core.errors import mistake, static_int, static_shape
from jaxagents._core.pytrees import pytree
from jaxagents._core.rows import mask, spread
from jaxagents._core.runs import Flags, preceding
from jaxagents._core.types import ArrayLike
from jaxagents._core.unstable import vary_alike
from jaxagents.history.moments import RunningMoments, Sum, as_clip, clipped, is_sound, masked_mean
from jaxagents.history.steps import Steps, flags_of, in_lanes
from jaxagents.history.windows import as_discount
from jaxagents.targets.recurrence import Link, in_parallel


class Episodes(NamedTuple):
    """The episodes that ended in a rollout, as `EpisodeTracker.update` reports them.

    Attributes:
        returns: Shaped like the rewards. Each episode's undiscounted sum of rewards at its last
            row, and zero elsewhere.
        lengths: Shaped like the flags. Each episode's valid steps, likewise.
        valid: Shaped like the flags. The rows where an episode is reported.
    """

    returns: jax.Array
    lengths: jax.Array
    valid: jax.Array

    @property
    def mean_return(self) -> jax.Array:
        """The mean of the valid `returns`, or NaN if no episode ended."""
        return mean_or_nan(self.returns, self.valid)


@jit
def mean_or_nan(returns: jax.Array, valid: jax.Array) -> jax.Array:
    """The mean of the valid returns. With none it is NaN, since 0 would look like a score."""
    return jnp.where(valid.any(), masked_mean(returns, valid), jnp.nan)


@pytree
@dataclasses.dataclass(frozen=True)
class EpisodeTracker:
    """Reports the returns and lengths of episodes, even of those that span several rollouts.

    It is an immutable pytree that holds each lane's unfinished episode: make one with `init`. Its
    sums are compensated, so a million-step episode is within 0.001% of float64.

    An episode is reported at its terminated or truncated row, and only if it was seen from its
    start. Where `is_first` is given, it alone marks the starts. An episode that it cuts off is then
    dropped, and an end flag that stays set ends just one.

    Examples:
        >>> import jaxagents as ja
        >>> tracker = ja.EpisodeTracker.init(1)
        >>> tracker, episodes = tracker.update(ja.Steps(None, None, [1, 2], [False, False]))
        >>> tracker, episodes = tracker.update(ja.Steps(None, None, [3], [True]))
        >>> episodes.returns.tolist(), episodes.lengths.tolist()
        ([6.0], [3])
    """

    _returns: Sum
    _lengths: jax.Array
    _seen_start: jax.Array

    def __post_init__(self) -> None:
        # A pickled tree structure of format 1 or 2 passes a plain array here.
        vars(self).update(_returns=Sum.of(self._returns))

    @classmethod
    def init(cls, num_lanes: int, reward_shape: Sequence[int] = ()) -> EpisodeTracker:
        """A tracker that has seen nothing.

        Args:
            num_lanes: The lanes of each rollout.
            reward_shape: The shape of one step's reward. Each entry is summed apart.
        """
        returns = _no_totals(num_lanes, reward_shape)
        return cls(returns, jnp.zeros(num_lanes, jnp.int32), jnp.zeros(num_lanes, bool))

    @compiled()
    def update(self, steps: Steps) -> tuple[EpisodeTracker, Episodes]:
        """Takes the next rollout.

        Args:
            steps: `[T, num_lanes]`, or `[T]` for one lane.

        Returns:
            `(tracker, episodes)`: the tracker to keep, and the episodes that ended in these steps.

        Raises:
            ValueError: The lanes or the reward's shape are not those given to `init`.
        """
        rows = _checked_rows(self._returns, steps)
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

    returns, carried = _running_sum(before._returns, reward, afresh)
    # One running sum holds the length and whether the start was seen, which saves a second:
    # each step adds 2, and the start adds 1.
    counts, _ = _running_sum(
        Sum.of(_counts(before._lengths, before._seen_start)), _counts(valid, starts), afresh
    )
    lengths, seen_start = (counts // 2).astype(jnp.int32), counts % 2 == 1

    after = mask(~ends[-1], EpisodeTracker(carried, lengths[-1], seen_start[-1]))
    if is_first is None:
        # With no flag for starts, a lane that had no episode under way starts at its first step.
        seen_start |= (before._lengths == 0)[None] & (lengths > 0)
        after = dataclasses.replace(after, _seen_start=seen_start[-1] | ends[-1])
    return after, mask(ends & seen_start, Episodes(returns, lengths, ends))


def _counts(steps: jax.Array, starts: jax.Array) -> jax.Array:
    return 2 * steps.astype(jnp.uint32) + starts.astype(jnp.uint32)


@pytree
@dataclasses.dataclass(frozen=True)
class ReturnScaler:
    """Divides rewards by the running deviation of their discounted sum.

        G[t] = discount * G[t - 1] + reward[t]
        scaled[t] = reward[t] / sqrt(variance of every G so far)

    `G` starts from zero with each episode, and carries on from one rollout to the next. Gymnasium's
    `NormalizeReward` has the same statistics within an episode, but carries its sum into the next.
    No mean is subtracted, so `moments` is read only for its variance.

    It is an immutable pytree: make one with `init`.

    Attributes:
        moments: The `RunningMoments` of every `G` so far.

    Examples:
        >>> import jaxagents as ja
        >>> steps = ja.Steps(None, None, [2.0, 5.0], [False, True])
        >>> scaler, rewards = ja.ReturnScaler.init(1).update(steps, 0.5)  # G is 2, then 6.
        >>> rewards.tolist()
        [1.0, 2.5]
    """

    moments: RunningMoments
    _returns: Sum

    def __post_init__(self) -> None:
        # A pickled tree structure of format 1 or 2 passes a plain array here.
        vars(self).update(_returns=Sum.of(self._returns))

    @classmethod
    def init(cls, num_lanes: int, reward_shape: Sequence[int] = ()) -> ReturnScaler:
        """A scaler that has seen nothing.

        Args:
            num_lanes: The lanes of each rollout.
            reward_shape: The shape of one step's reward. Each entry gets a scale of its own.
        """
        returns = _no_totals(num_lanes, reward_shape)
        return cls(RunningMoments.init(jnp.zeros(returns.value.shape[1:], float)), returns)

    @compiled("axis_name", discount=as_discount, clip=as_clip)
    def update(
        self,
        steps: Steps,
        discount: ArrayLike,
        *,
        clip: float | None = 10.0,
        axis_name: Hashable = None,
    ) -> tuple[ReturnScaler, jax.Array]:
        """Takes the next rollout, and scales its rewards by the updated deviation.

        Until `G` has varied, rewards keep their own scale. A NaN, an infinity or a reward whose
        square overflows gives NaN. `G` passes over it, and its row is left out of the moments, but
        an end flag in that row still starts `G` afresh.

        Args:
            steps: `[T, num_lanes]`, or `[T]` for one lane.
            discount: A scalar in [0, 1].
            clip: The results are clipped to `[-clip, clip]`, since the first few sums can be nearly
                equal. `None` clips nothing.
            axis_name: Also reduces over this axis of a `vmap` or a `shard_map`.

        Returns:
            `(scaler, rewards)`. The rewards are shaped like `steps.reward`, and zero where invalid.

        Raises:
            ValueError: The lanes or the reward's shape are not those given to `init`.
        """
        rows = _checked_rows(self._returns, steps)
        reward = mask(rows.valid, rows.reward).astype(self._returns.value.dtype)
        sound = is_sound(reward)
        reward = mask(sound, reward)
        decay = jnp.full_like(reward, as_discount(discount))
        decay = jnp.where(sound & spread(rows.valid, sound.shape), decay, 1)
        returns, carried = _running_returns(self._returns, reward, decay, flags_of(rows))
        returns = jnp.where(sound, returns, jnp.nan)  # So that the moments leave those rows out.
        moments = self.moments.update(returns, rows.valid, axis_name=axis_name)
        deviation = jnp.sqrt(jnp.where(moments.variance == 0, 1, moments.variance))
        scaled = jnp.where(sound, clipped(reward / deviation[None, None], clip), jnp.nan)
        return ReturnScaler(moments, carried), scaled.reshape(steps.reward.shape)


@jax.jit
def _running_returns(before: Sum, reward: Any, decay: Any, flags: Flags) -> tuple[jax.Array, Sum]:
    """Each row's `G`, and the `G` that each lane carries into the next rollout.

    The latter is read from a blank row added at the end, so it is zero if the episode has ended.
    """
    blank_row = [(0, 1)] + [(0, 0)] * before.value.ndim
    reward, decay = jnp.pad(reward, blank_row), jnp.pad(decay, blank_row, constant_values=1)
    afresh = jnp.pad(flags.valid & flags.done, [(1, 0), (0, 0)])
    if flags.is_first is not None:
        afresh |= jnp.pad(flags.is_first, [(0, 1), (0, 0)])
    returns, carried = _running_sum(before, reward, afresh, decay)
    return returns[:-1], carried


def _no_totals(num_lanes: int, reward_shape: Sequence[int]) -> Sum:
    """`[num_lanes, *reward_shape]` zeros."""
    sizes = static_shape(reward_shape, "reward_shape", "For three agents, pass (3,).")
    return Sum.of(jnp.zeros((static_int(num_lanes, "num_lanes"), *sizes), float))


def _checked_rows(totals: Sum, steps: Steps) -> Steps:
    """Checked `[T, B]` steps, whose lanes and rewards are those that `totals` was made for."""
    lanes, *reward_shape = totals.value.shape
    rows = in_lanes(steps, lanes)
    if (found := rows.reward.shape[2:]) != tuple(reward_shape):
        expected = f"shape {tuple(reward_shape)} a step, as at init"
        raise ValueError(mistake("reward", expected, found, f"Pass init reward_shape={found}."))
    return rows


def _running_sum(before: Sum, x: jax.Array, afresh: jax.Array, decay: Any = None) -> Any:
    """Each `y[t] = decay * y[t - 1] + x[t]`, and the last as a `Sum`.

    It goes on from `before`, and starts from zero wherever `afresh`. Both methods keep digits that
    a plain sum loses: added one by one, a million float32s are off by 1%.
    """
    # The totals may be replicated. Adding a zero from each lane shards them like the lanes.
    zero = spread(afresh[0] & False, x.shape[1:])
    before = jax.tree.map(lambda total: total + zero.astype(total.dtype), before)
    return dispatch("auto", _compensated, _in_blocks, *vary_alike((before, x, afresh, decay)))


def _gain(total: Sum, x: jax.Array, decay: Any) -> jax.Array:
    return x if decay is None else x + (decay - 1) * total.value


def _compensated(before: Sum, x: jax.Array, afresh: jax.Array, decay: Any) -> Any:
    def step(total: Sum, row: Any) -> tuple[Sum, jax.Array]:
        x, goes_on, decay = row
        total = mask(goes_on, total)
        total = total.add(_gain(total, x, decay))
        return total, total.value

    return jax.lax.scan(step, before, (x, ~afresh, decay))[::-1]


def _in_blocks(before: Sum, x: jax.Array, afresh: jax.Array, decay: Any) -> Any:
    time = jnp.arange(len(afresh))[:, None]
    carries_on = time < jnp.where(afresh, time, len(afresh)).min(0, keepdims=True)
    carried = mask(carries_on, jax.tree.map(lambda x: x[None], before))
    # `y - carried` follows the same recurrence, and is small enough to keep each term's digits.
    goes_on = spread(~afresh & preceding(jnp.ones_like(afresh), False), x.shape)
    factor = jnp.ones((), x.dtype) if decay is None else decay
    link = Link(_gain(carried, x, decay), factor, goes_on)
    totals = carried.add(in_parallel(link.map(lambda rows: rows[::-1]))[::-1])
    return totals.value, jax.tree.map(itemgetter(-1), totals)
