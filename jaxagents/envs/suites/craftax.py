"""Craftax and Craftax-Classic, with or without their auto-reset."""

from functools import partial
from typing import Any

import jax
import numpy as np

from jaxagents import specs
from jaxagents.envs.collector import Collector
from jaxagents.envs.suites.common import collector


def make(env: Any, num_envs: int | None, **options: Any) -> Collector:
    actions = specs.BoundedTensorSpec((), np.int32, 0, env.action_space(env.default_params).n - 1)
    options.setdefault("action_spec", actions)
    reset, step = partial(_reset, env), partial(_step, env)
    return collector(reset, step, num_envs, options, default_params=env.default_params)


def _reset(env: Any, key: jax.Array, params: Any) -> Any:
    return env.reset_env(key, params)[::-1]


def _step(env: Any, key: jax.Array, state: Any, action: jax.Array, params: Any) -> Any:
    observation, state, reward, done, info = env.step_env(key, state, action, params)
    # `done` includes the time limit, so ask whether the game would be over with more time.
    terminated = done & env.is_terminal(state, params.replace(max_timesteps=state.timestep + 1))
    return state, observation, reward, terminated, done & ~terminated, info
