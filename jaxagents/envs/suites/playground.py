"""MuJoCo Playground. Its `env_params` are an `mjx.Model`, in place of the environment's own."""

from typing import Any

from jaxagents.envs.env import Env
from jaxagents.envs.suites.brax import physics_env
from jaxagents.envs.suites.common import is_a, layers


def adapt(env: Any) -> Env:
    made = physics_env(env, "_mjx_model", keeps_info=True)
    if any(is_a(layer, "brax", "EpisodeWrapper") for layer in layers(env, "env")):
        return made
    # A bare environment leaves these two settings of its config to a wrapper.
    config = env.unwrapped._config
    return made.replace(
        action_repeat=config.get("action_repeat", 1), time_limit=config.get("episode_length")
    )
