"""What a step means, in every environment and every loop: its row, and what the policy sees next.

*Filler* is a step in which a lane only restarts. Its row is invalid, and the next one is first.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxagents._core.rows import mask
from jaxagents._core.types import PyTree
from jaxagents.envs.policy import TimeStep
from jaxagents.history.fields import Fields
from jaxagents.history.steps import Steps, from_fields

_RESULTS = ("next_observation", "reward", "terminated", "truncated", "info")


class Outcome(NamedTuple):
    """A step of all lanes. `env_state` and `observation` are those to go on from.

    Only an environment with filler gives the last two fields. `next_filler` is a forecast, which
    the next step's `filler` may correct.
    """

    env_state: PyTree
    observation: PyTree
    next_env_state: PyTree
    next_observation: PyTree
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    info: PyTree
    filler: Any = None
    next_filler: Any = None

    @property
    def ended(self) -> jax.Array:
        return self.terminated | self.truncated

    def results(self) -> Fields:
        """The environment's part of a row, which is zero in filler."""
        row = {name: getattr(self, name) for name in _RESULTS}
        return row if self.filler is None else mask(~self.filler, row) | {"valid": ~self.filler}

    def timestep(self, action: PyTree) -> TimeStep:
        """What the policy sees next, having taken `action`."""
        is_first, valid = self.ended, jnp.ones_like(self.terminated)
        if self.filler is not None:
            is_first, valid = (is_first | self.filler) & ~self.next_filler, ~self.next_filler
        before = mask(~is_first, (action, self.reward, self.info))
        return TimeStep(self.observation, is_first, valid, *before)


def steps_from(start: TimeStep, rows: Fields) -> Steps:
    """The steps that began at `start`. In a loop, the flags added here would cost a kernel each."""
    ended = rows["terminated"] | rows["truncated"]
    valid = rows.get("valid", jnp.ones_like(ended))
    follows_an_end = jnp.concatenate([(start.is_first | ~start.valid)[None], (ended | ~valid)[:-1]])
    return from_fields(rows | {"is_first": valid & follows_an_end, "valid": valid})
