"""dm_env, as in the DeepMind Control Suite. It takes its seed when it is made."""

from typing import Any

from jaxagents import specs
from jaxagents._core.errors import mistake, warn
from jaxagents._core.types import PyTree


class Single:
    """A `SingleEnv`. Its info holds the step's discount."""

    agents: tuple[str, ...] = ()

    def __init__(self, env: Any) -> None:
        self.part = env
        self.observation_spec = specs.from_dm_env(env.observation_spec())
        self.action_spec = specs.from_dm_env(env.action_spec())
        self._has_warned = False

    def reset(self, seed: int | None) -> tuple[PyTree, Any]:
        return self.part.reset().observation, {"discount": 1.0}

    def step(self, action: PyTree) -> tuple[PyTree, Any, bool, bool, Any]:
        timestep = self.part.step(action)
        discount = float(timestep.discount)
        terminated = timestep.last() and discount == 0
        if discount != 1 and not terminated and not self._has_warned:
            self._has_warned = True
            fix = "Keep it with info_fn=lambda info: info['discount'], and multiply yours by it."
            warn(mistake("the environment's discount", "one that flags can hold", discount, fix))
        truncated = timestep.last() and not terminated
        return timestep.observation, timestep.reward, terminated, truncated, {"discount": discount}
