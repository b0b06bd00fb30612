"""The collector for an environment of any known suite that runs on the host."""

from collections.abc import Mapping
from typing import Any

from jaxagents._core.errors import mistake
from jaxagents.envs.host_env import EnvList, SingleEnv
from jaxagents.envs.host_loop import HostCollector
from jaxagents.envs.suites import dm_env, gymnasium, pettingzoo
from jaxagents.envs.suites.common import is_a


def is_host(env: Any) -> bool:
    """Whether `env` is a host environment or a list of them, which `make` takes or refuses."""
    envs = env if isinstance(env, list | tuple) else [env]
    return any(
        is_a(each, "gymnasium", "Env", "VectorEnv")
        or is_a(each, "dm_env", "Environment")
        or is_a(each, "pettingzoo", "ParallelEnv", "AECEnv")
        for each in envs
    )


def make(env: Any, num_envs: int | None, options: Mapping[str, Any]) -> HostCollector:
    """`options` are those of `make_collector`."""
    is_vector = is_a(env, "gymnasium", "VectorEnv")
    for name in ("action_spec", "env_params_axes", *["max_episode_steps"] * is_vector):
        if options.get(name) is not None:
            fix = "Set it on the environment when you make it."
            raise ValueError(mistake(name, "None for this environment", options.get(name), fix))
    made: HostCollector
    if is_vector:
        made = gymnasium.GymnasiumCollector(env, info_fn=options.get("info_fn"))
    else:
        envs = list(map(_single, env if isinstance(env, list | tuple) else [env]))
        made = HostCollector(
            EnvList(envs, options.get("max_episode_steps")), options.get("info_fn")
        )
    if num_envs not in (None, made.num_envs):
        fix = "On the host each lane is an environment of its own: pass a list or a vector of them."
        raise ValueError(mistake("num_envs", f"None or {made.num_envs}", num_envs, fix))
    return made


def _single(env: Any) -> SingleEnv:
    if is_a(env, "gymnasium", "Env") and not is_a(env, "gymnasium", "VectorEnv"):
        return gymnasium.Single(env)
    if is_a(env, "dm_env", "Environment"):
        return dm_env.Single(env)
    if is_a(env, "pettingzoo", "ParallelEnv"):
        return pettingzoo.Single(env)
    fix = "Pass a vector alone, and a JAX environment alone with num_envs."
    if is_a(env, "pettingzoo", "AECEnv"):
        fix = "Make it with parallel_env, or convert it with pettingzoo.utils.conversions."
    due = "a single environment from Gymnasium, dm_env or PettingZoo's parallel API"
    raise TypeError(mistake("env", due, type(env).__name__, fix))
