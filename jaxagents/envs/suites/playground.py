"""MuJoCo Playground. Its `env_params` are an `mjx.Model`, in place of the environment's own."""

from typing import Any

from jaxagents.envs.collector import Collector
from jaxagents.envs.suites.brax import physics_collector
from jaxagents.envs.suites.common import is_a, layers


def make(env: Any, num_envs: int | None, **options: Any) -> Collector:
    # A bare environment never ends at the limit in its config.
    if not any(is_a(layer, "brax", "EpisodeWrapper") for layer in layers(env, "env")):
        options.setdefault("max_episode_steps", env.unwrapped._config.get("episode_length"))
    return physics_collector(env, num_envs, "_mjx_model", options)
