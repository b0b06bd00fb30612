"""Craftax and Craftax-Classic, with or without their auto-reset, but in no wrapper.

The `env_params` are its `EnvParams`. Reaching their `max_timesteps` alive is a truncation.
"""

from functools import partial
from typing import Any

import jax
import numpy as np

from jaxagents import specs
from jaxagents.envs.env import Env
from jaxagents.envs.suites.common import bare_step


def adapt(env: Any) -> Env:
    actions = specs.BoundedTensorSpec((), np.int32, 0, env.action_space(env.default_params).n - 1)
    return Env(partial(_reset, env), partial(_step, env), actions, params=env.default_params)


def _reset(env: Any, key: jax.Array, params: Any) -> Any:
    return env.reset(key, params)[::-1]


def _step(env: Any, key: jax.Array, state: Any, action: jax.Array, params: Any) -> Any:
    result = bare_step(env, "craftax", "reset_env", key, state, action, params)
    observation, state, reward, done, info = result
    # `done` includes the time limit, so ask whether the game would be over with more time.
    more_time = params.replace(max_timesteps=state.timestep + 1)
    truncated = done & (state.timestep >= params.max_timesteps) & ~env.is_terminal(state, more_time)
    return state, observation, reward, done & ~truncated, truncated, info
