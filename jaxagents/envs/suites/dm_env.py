"""dm_env, as in the DeepMind Control Suite.

A last step with a discount of 0 is a termination, and any other last step a truncation. `Steps`
hold no other discount, so one gets a warning. It is in `info["discount"]`, where over a repeat it
is the product.

`init`'s key seeds dm_control's suite and composer environments, each lane differently. dm_env has
no general way to seed, so any other environment keeps the seed that it was made with. Brax's and
Jumanji's dm_env wrappers are refused: pass the JAX environment itself.
"""

from typing import Any

import jax
import numpy as np

from jaxagents import specs
from jaxagents._core.errors import mistake, warn
from jaxagents._core.types import PyTree
from jaxagents.envs.host.env import SingleEnv, all_layers, repeated
from jaxagents.envs.host.results import Result
from jaxagents.envs.suites.common import is_a

# Neither takes a seed from us, and Brax's gives every end a discount of 1.
_UNFIT = ("brax", "DmEnvWrapper"), ("jumanji", "JumanjiToDMEnvWrapper")


class Single(SingleEnv):
    """One environment. Its info holds the step's discount."""

    def __init__(self, env: Any, repeat: int) -> None:
        layers = all_layers(env)
        for layer in layers:
            if any(is_a(layer, *kind) for kind in _UNFIT):
                fix = "Pass the JAX environment itself, with num_envs."
                due = "an environment that tells its ends apart and can be seeded"
                raise TypeError(mistake("env", due, type(layer).__name__, fix))
        self.env, self.repeat, self._has_warned = env, repeat, False
        self.part = [layer for layer in layers if is_a(layer, "dm_env", "Environment")][-1]
        self.observation_spec = specs.from_dm_env(env.observation_spec())
        self.action_spec = specs.from_dm_env(env.action_spec())

    @property
    def declares_reward_axes(self) -> bool:
        return any(spec.shape for spec in jax.tree.leaves(self.env.reward_spec()))

    def reset(self, seed: int | None) -> tuple[PyTree, Any]:
        if seed is not None:
            # dm_env has no way to seed. These are those of dm_control's suite and composer.
            for layer in all_layers(self.env):
                of_task = getattr(getattr(layer, "task", None), "random", None)
                for generator in (of_task, getattr(layer, "random_state", None)):
                    if isinstance(generator, np.random.RandomState):
                        generator.seed(seed)
        return self.env.reset().observation, {"discount": 1.0}

    def step(self, action: PyTree) -> Result:
        self._discount = 1.0  # The product over a repeat.
        if self.repeat == 1:
            return self._step_once(action)
        return repeated(self._step_once, self.repeat, action)

    def _step_once(self, action: PyTree) -> Result:
        timestep = self.env.step(action)
        discount, last = _one_number(timestep.discount), timestep.last()
        terminated = last and discount == 0
        if discount != 1 and not terminated and not self._has_warned:
            self._has_warned = True
            fix = "Keep it with info_fn=lambda info: info['discount'], and multiply yours by it."
            warn(mistake("the environment's discount", "one that flags can hold", discount, fix))
        self._discount *= discount
        info = {"discount": self._discount}
        return timestep.observation, timestep.reward, terminated, last and not terminated, info


def _one_number(discount: Any) -> float:
    """Beside a reward with axes, dm_env gives a discount with the same."""
    if isinstance(discount, float):
        return discount
    if discount is None or len(values := np.unique(discount)) != 1:
        fix = "A lane has one pair of flags, so give all its rewards one discount."
        raise ValueError(mistake("the environment's discount", "one number", discount, fix))
    return float(values[0])
