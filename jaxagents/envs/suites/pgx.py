"""pgx's games. The observation and the action are the mover's, and the rewards everyone's."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents import specs
from jaxagents.envs.collector import Collector
from jaxagents.envs.suites.agents import without_lone_axis
from jaxagents.envs.suites.common import collector, refuse_params


def make(env: Any, num_envs: int | None, **options: Any) -> Collector:
    moves = len(jax.eval_shape(env.init, jax.random.key(0)).legal_action_mask)
    options.setdefault("action_spec", specs.BoundedTensorSpec((), np.int32, 0, moves - 1))
    agents = tuple(f"player_{i}" for i in range(env.num_players))
    return collector(partial(_reset, env), partial(_step, env), num_envs, options, agents=agents)


def _reset(env: Any, key: jax.Array, params: None) -> Any:
    refuse_params(params)
    state = env.init(key)
    return state, _observe(state)


def _step(env: Any, key: jax.Array, state: Any, action: jax.Array, params: None) -> Any:
    state = env.step(state, action, key)
    reward = without_lone_axis(state.rewards)
    return state, _observe(state), reward, state.terminated, state.truncated, {}


def _observe(state: Any) -> dict[str, jax.Array]:
    players = jnp.arange(len(state.rewards), dtype=state.current_player.dtype)
    return {
        "observation": state.observation,
        "active": without_lone_axis(players == state.current_player),
        "action_mask": state.legal_action_mask,
    }
