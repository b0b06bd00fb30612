"""Gymnasium: single environments, and vector ones in any auto-reset mode, ALE and EnvPool too."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxagents import specs
from jaxagents._core.errors import mistake
from jaxagents._core.masking import where
from jaxagents._core.optional import import_optional
from jaxagents._core.types import PyTree
from jaxagents.envs.host_env import Infos, Layout, Leaves, snapshot
from jaxagents.envs.host_loop import HostCollector

_ATTEMPTS = 100


class GymnasiumCollector(HostCollector):
    """Collects from a Gymnasium vector environment, as `Collector` does. Host only.

    In next-step mode, the filler row after each episode has `valid=False`.
    """

    def __init__(self, vector_env: Any, *, info_fn: Callable[[Any], PyTree] | None = None) -> None:
        super().__init__(Vector(vector_env), info_fn)


class Single:
    """A `SingleEnv`."""

    agents: tuple[str, ...] = ()

    def __init__(self, env: Any) -> None:
        self.step, self._env, self.part = env.step, env, env.unwrapped
        self.observation_spec = specs.from_gymnasium(env.observation_space)
        self.action_spec = specs.from_gymnasium(env.action_space)

    def reset(self, seed: int | None) -> tuple[PyTree, Any]:
        return self._env.reset(seed=seed)


class Vector:
    """A `HostEnv`."""

    agents: tuple[str, ...] = ()

    def __init__(self, env: Any) -> None:
        vector = import_optional("gymnasium", "GymnasiumCollector").vector
        if not isinstance(env, vector.VectorEnv):
            fix = "Make one with gymnasium.make_vec(name, num_envs), or use envs.make_collector."
            raise TypeError(mistake("vector_env", "a VectorEnv", type(env).__name__, fix))
        # The metadata is shared between instances, and may be another's.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode")
        if mode is None:
            fix = "Set metadata['autoreset_mode'] to a gymnasium.vector.AutoresetMode."
            raise ValueError(mistake("vector_env", "an auto-reset mode", None, fix))
        self._env, self._mode = env, vector.AutoresetMode(mode).name
        self.has_filler = self._mode == "NEXT_STEP"
        self.num_envs, self.parts = env.num_envs, [env.unwrapped]
        self.observation_spec = specs.from_gymnasium(env.single_observation_space)
        self.action_spec = specs.from_gymnasium(env.single_action_space)
        self.observations = Layout(self.observation_spec, env.num_envs, "observation")
        self.actions = Layout(self.action_spec, env.num_envs, "action")
        self._reset_keys: set[str] = set()

    def reset(self, seed: int) -> tuple[Leaves, Infos]:
        env, errors = self._env, import_optional("gymnasium.error", "GymnasiumCollector")
        # EnvPool takes its seed when it is made, and warns of any other.
        options = {} if type(env.unwrapped).__name__.endswith("EnvPool") else {"seed": seed}
        try:
            observation, info = env.reset(**options)
        except errors.AlreadyPendingCallError as error:
            fix = "Its workers are out of step. Call close(terminate=True), and make a new one."
            found = "one that was interrupted in mid-step"
            raise ValueError(mistake("vector_env", "an idle environment", found, fix)) from error
        if self.has_filler and not getattr(env.unwrapped, "shared_memory", True):
            self._use_up_pending_resets()
            observation, info = env.reset(**options)
        leaves = self.observations.leaves(observation)
        self._reset_keys = {key for lane in range(self.num_envs) for key in _one_lane(info, lane)}
        return leaves, partial(_one_lane, info)

    def step(self, action: PyTree) -> tuple[Leaves, Leaves, Any, Any, Any, Infos]:
        observation, reward, terminated, truncated, info = self._env.step(action)
        observation = successor = self.observations.leaves(observation)
        if not self.has_filler and (ended := np.logical_or(terminated, truncated)).any():
            if self._mode == "SAME_STEP":
                successor = where(ended, self._final_observations(info, ended), observation)
            else:
                results = snapshot((successor, reward, terminated, truncated, info))
                successor, reward, terminated, truncated, info = results
                fresh, _ = self._env.reset(options=_ResetMask(ended.copy()))
                observation = where(ended, self.observations.leaves(fresh), successor)
        return observation, successor, reward, terminated, truncated, partial(self._info, info)

    def _final_observations(self, info: Any, ended: np.ndarray) -> Leaves:
        lanes = np.where(ended, np.arange(len(ended)), ended.argmax())
        if isinstance(info, list):
            return self.observations.stacked([info[lane]["final_obs"] for lane in lanes])
        return self.observations.stacked([info["final_obs"][lane] for lane in lanes])

    def _info(self, info: Any, lane: int) -> dict[str, Any]:
        own = _one_lane(info, lane)
        if "final_info" not in own:
            return own
        # The outer info is then the reset's, apart from what vector wrappers have added to it.
        wrapped = self._env is not self._env.unwrapped
        added = {k: x for k, x in own.items() if wrapped and k not in self._reset_keys}
        return (
            added
            | {k: own[k] for k in own.keys() & {"final_obs", "final_info"}}
            | own["final_info"]
        )

    def _use_up_pending_resets(self) -> None:
        """Without shared memory, an async worker that was due to reset stays so after `reset`."""
        for _ in range(_ATTEMPTS):
            if not np.any(self._env.step(self._env.action_space.sample())[2:4]):
                return
        fix = "Pass shared_memory=True, or choose another autoreset_mode."
        raise ValueError(mistake("vector_env", "a step in which no lane ends", "none", fix))


class _ResetMask(dict[str, Any]):
    """Options that every wrapper can pop the mask from. With a dict, only the innermost gets it."""

    def __init__(self, mask: np.ndarray) -> None:
        super().__init__(reset_mask=mask)

    def pop(self, key: str, *default: Any) -> Any:
        return self.get(key, *default)

    def __reduce__(self) -> Any:
        return dict, ()  # What workers get, since they need not import this class.


def _one_lane(info: Any, lane: int) -> dict[str, Any]:
    """Undoes Gymnasium's batching of infos, where `_name` marks the lanes that have `name`."""
    if isinstance(info, list):
        return info[lane]
    return {
        name: _one_lane(value, lane) if isinstance(value, dict) else value[lane]
        for name, value in info.items()
        if not (name.startswith("_") and name[1:] in info)
        and (f"_{name}" not in info or info[f"_{name}"][lane])
    }
