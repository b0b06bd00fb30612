"""MuJoCo Playground, wrapped or not. Its `env_params` are an `mjx.Model`, in place of its own.

Its wrappers are treated as Brax's are. A bare task takes its `action_repeat` from its config, and
is truncated at that config's `episode_length`. A task that counts its own steps goes by the config
too, so shorten its episodes there.

Nothing of a bare task outlives an episode. In `wrap_for_brax_training`, `state.info` does, unless
that has `full_reset=True`.

Its default back end, Warp, also runs on a CPU, after a minute's compiling.
"""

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
