"""pgx's games. The observation and the action are the mover's, and the rewards everyone's.

They have no `env_params`. Truncation is the game's own flag, or Freeway's time limit. A limit that
decides the game, as in Go and shogi, is a termination.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents import specs
from jaxagents.envs.env import Env
from jaxagents.envs.suites.agents import without_lone_axis
from jaxagents.envs.suites.common import is_a, refuse_params


def adapt(env: Any) -> Env:
    moves = len(jax.eval_shape(env.init, jax.random.key(0)).legal_action_mask)
    actions = specs.BoundedTensorSpec((), np.int32, 0, moves - 1)
    agents = tuple(f"player_{i}" for i in range(env.num_players))
    return Env(partial(_reset, env), partial(_step, env), actions, agents=agents)


def _reset(env: Any, key: jax.Array, params: None) -> Any:
    refuse_params(params)
    state = env.init(key)
    return state, _observe(state)


def _step(env: Any, key: jax.Array, state: Any, action: jax.Array, params: None) -> Any:
    state = env.step(state, action, key)
    reward = without_lone_axis(state.rewards)
    # Freeway's player cannot see the clock that ends it.
    timed_out = state._terminate_timer < 0 if is_a(env, "pgx", "MinAtarFreeway") else np.False_
    flags = state.terminated & ~timed_out, state.truncated | timed_out
    return state, _observe(state), reward, *flags, {}


def _observe(state: Any) -> dict[str, jax.Array]:
    players = jnp.arange(len(state.rewards), dtype=state.current_player.dtype)
    return {
        "observation": state.observation,
        "active": without_lone_axis(players == state.current_player),
        "action_mask": state.legal_action_mask,
    }
