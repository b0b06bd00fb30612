"""The collector for an environment of any known suite that runs on the host."""

from collections.abc import Mapping
from typing import Any

from jaxagents._core.errors import mistake, static_int
from jaxagents.envs.host_env import EnvList, SingleEnv
from jaxagents.envs.host_loop import HostCollector, check_lanes
from jaxagents.envs.suites import dm_env, gymnasium, pettingzoo
from jaxagents.envs.suites.common import is_a


def is_host(env: Any) -> bool:
    """Whether `env` is a host environment or a list of them, which `make` takes or refuses."""
    envs = env if isinstance(env, list | tuple) else [env]
    return any(
        is_a(each, "gymnasium", "Env", "VectorEnv")
        or is_a(each, "gym", "Env", "VectorEnv")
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
    repeat = options.get("action_repeat")
    repeat = 1 if repeat is None else static_int(repeat, "action_repeat", 1)
    made: HostCollector
    if not is_vector:
        envs = [_single(each, repeat) for each in (env if isinstance(env, list | tuple) else [env])]
        made = HostCollector(
            EnvList(envs, options.get("max_episode_steps")), options.get("info_fn")
        )
    elif repeat == 1:
        made = gymnasium.GymnasiumCollector(env, info_fn=options.get("info_fn"))
    else:
        fix = "A vector cannot pause a lane that has ended. Pass a list, or use its own frame skip."
        raise ValueError(mistake("action_repeat", "None for a vector environment", repeat, fix))
    check_lanes(num_envs, made.num_envs)
    return made


def _single(env: Any, repeat: int) -> SingleEnv:
    if is_a(env, "gymnasium", "Env") and not is_a(env, "gymnasium", "VectorEnv"):
        return gymnasium.Single(env, repeat)
    if is_a(env, "pettingzoo", "ParallelEnv"):
        return pettingzoo.Single(env, repeat)
    fix = "Pass a vector alone, and a JAX environment alone with num_envs."
    if is_a(env, "envpool", "EnvPoolMixin"):
        fix = "Make the pool with envpool.make_gymnasium, and pass it alone."
    elif is_a(env, "dm_env", "Environment"):
        return dm_env.Single(env, repeat)
    elif is_a(env, "pettingzoo", "AECEnv"):
        fix = "Make it with parallel_env, or convert it with pettingzoo.utils.conversions."
    elif is_a(env, "gym", "Env", "VectorEnv"):
        fix = "That is the old Gym API. Use Gymnasium's, or pass a JAX environment unwrapped."
    due = "a single environment from Gymnasium, dm_env or PettingZoo's parallel API"
    raise TypeError(mistake("env", due, type(env).__name__, fix))
