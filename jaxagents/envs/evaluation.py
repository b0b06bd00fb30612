"""Scoring a policy on each lane's first episodes, one step at a time. Both loops use it."""

from typing import Any, NamedTuple

import jax

from jaxagents._core.arrays import namespace
from jaxagents._core.rows import mask, where
from jaxagents._core.types import PyTree
from jaxagents.envs.policy import TimeStep
from jaxagents.history.fields import Fields
from jaxagents.history.moments import Sum
from jaxagents.history.trackers import mean_or_nan

MOST_STEPS = 2**31 - 1  # Steps are counted in int32.


class Evaluation(NamedTuple):
    """What `evaluate` gives: each lane's first episodes, as `[episodes_per_lane, num_envs]` arrays.

    Attributes:
        returns: The sum of each episode's rewards, with any further axes that they have.
        lengths: Its number of steps.
        valid: Whether it ended. One that `max_steps` cut has its figures so far.
        info: What `info_fn` kept of its last step, such as a win or some achievements.
    """

    returns: jax.Array
    lengths: jax.Array
    valid: jax.Array
    info: PyTree

    @property
    def mean_return(self) -> jax.Array:
        """The mean return of the episodes that ended, or NaN if none did."""
        return mean_or_nan(self.returns, self.valid)


class Tally(NamedTuple):
    """An `Evaluation` that is under way."""

    returns: Sum
    lengths: Any
    valid: Any
    info: PyTree

    def result(self) -> Evaluation:
        return Evaluation(self.returns.value, self.lengths, self.valid, self.info)


def no_episodes(timestep: TimeStep, episodes_per_lane: int) -> Tally:
    """The figures before the first step."""
    xp = namespace(timestep.valid)
    row = (timestep.previous_reward, timestep.valid.astype("int32"), timestep.valid, timestep.info)
    blank = jax.tree.map(lambda x: xp.zeros((episodes_per_lane, *x.shape), x.dtype), row)
    return Tally(Sum.of(blank[0]), *blank[1:])


def playing(so_far: Tally, max_steps: Any) -> Any:
    """The lanes that have episodes left to finish, and steps left to take."""
    return ~so_far.valid[-1] & (so_far.lengths.sum(0) < max_steps)


def with_step(so_far: Tally, row: Fields, max_steps: Any) -> Tally:
    """Adds one row of steps to the episode that each lane is in."""
    xp = namespace(so_far.valid)
    current = xp.arange(len(so_far.valid))[:, None] == so_far.valid.sum(0)[None]
    current &= (playing(so_far, max_steps) & row.get("valid", True))[None]
    reward, ended, info = jax.tree.map(
        lambda x: xp.broadcast_to(x, (len(current), *x.shape)),
        (row["reward"], row["terminated"] | row["truncated"], row["info"]),
    )
    return Tally(
        so_far.returns.add(mask(current, reward)),
        so_far.lengths + current.astype("int32"),
        so_far.valid | (current & ended),
        where(current, info, so_far.info),
    )
