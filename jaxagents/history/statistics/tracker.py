"""Whole episodes' returns and lengths, across the rollouts that cut them."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxagents._core.errors import static_int
from jaxagents._core.loops import scan
from jaxagents._core.masking import mask
from jaxagents._core.pytrees import pytree
from jaxagents.history.steps import Steps, fields_of, in_lanes


class Episodes(NamedTuple):
    """Shaped like the steps: real where `valid`, at each episode's last row, and zero elsewhere."""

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
    def init(cls, num_lanes: int) -> EpisodeTracker:
        lanes = static_int(num_lanes, "num_lanes")
        return cls(jnp.zeros(lanes, float), jnp.zeros(lanes, jnp.int32), jnp.zeros(lanes, bool))

    def update(self, steps: Steps) -> tuple[EpisodeTracker, Episodes]:
        """Takes the next `[T, num_lanes]` steps, and reports the episodes that end in them."""
        rows = in_lanes(steps, len(self._lengths))
        ends = rows.valid & (rows.terminated | rows.truncated)
        tracker, episodes = _track(
            self, (rows.reward, rows.valid, ends, fields_of(rows)["is_first"])
        )
        return tracker, jax.tree.map(lambda x: x.reshape(steps.reward.shape), episodes)


@jax.jit
def _track(tracker: EpisodeTracker, rows: Any) -> tuple[EpisodeTracker, Episodes]:
    def step(before: EpisodeTracker, row: Any) -> tuple[EpisodeTracker, Episodes]:
        reward, valid, end, first = row
        starts = valid & (before._lengths == 0) if first is None else first
        returns, lengths = mask(~starts, (before._returns, before._lengths))
        returns += mask(valid, reward).astype(returns.dtype)
        lengths += valid.astype(lengths.dtype)
        seen_start = starts | before._seen_start
        report = mask(end & seen_start, Episodes(returns, lengths, end))
        returns, lengths = mask(~end, (returns, lengths))
        seen_start = seen_start | end if first is None else seen_start & ~end
        return EpisodeTracker(returns, lengths, seen_start), report

    return scan(step, tracker, rows)
