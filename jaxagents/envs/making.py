"""`make_collector`: the right collector for an environment of any known suite."""

from collections.abc import Callable
from typing import Any, TypedDict, Unpack, cast, get_args

from jaxagents._core.errors import mistake
from jaxagents._core.types import PyTree
from jaxagents.envs import host_making
from jaxagents.envs.collector import Collector
from jaxagents.envs.resets import Resets
from jaxagents.envs.suites import (
    brax,
    craftax,
    gymnax,
    jaxmarl,
    jumanji,
    pgx,
    playground,
)
from jaxagents.envs.suites.common import is_a

_KNOWN = (
    "gymnax, Brax, MuJoCo Playground, Craftax, Jumanji, pgx, JaxMARL, Gymnasium (ALE, EnvPool), "
    "dm_env or PettingZoo's parallel API"
)


class Options(TypedDict, total=False):
    """The keyword arguments of `Collector`."""

    action_spec: PyTree
    max_episode_steps: int | None
    action_repeat: int | None
    info_fn: Callable[[Any], PyTree] | None
    resets: Resets
    env_params_axes: PyTree


def make_collector(env: Any, num_envs: int | None = None, **options: Unpack[Options]) -> Collector:
    """A collector for an environment of any known suite, which it tells by class.

    Whatever the suite's own auto-reset does, the steps have the true final observation, and
    truncation apart from termination wherever the suite lets them be told apart.

    Args:
        env: From gymnax, Brax, MuJoCo Playground, Craftax, Jumanji, pgx or JaxMARL. Or, on the
            host, from Gymnasium (ALE and EnvPool too), dm_env or PettingZoo's parallel API: one,
            a list of them, or a vector of them.
        num_envs: How many lanes of a JAX environment to run. On the host, `env` says how many.
        **options: Those of `Collector`, but `resets` is `"auto"` by default.

    >>> import gymnasium, jax
    >>> collector = make_collector([gymnasium.make("CartPole-v1")], max_episode_steps=3)
    >>> def push(state, timestep, key):
    ...     return state, [1], None
    >>> state, _, steps = collector.collect(collector.init(jax.random.key(0)), push, None, 4)
    >>> steps.truncated[:, 0].tolist()
    [False, False, True, False]
    """
    if unknown := options.keys() - Options.__annotations__.keys():
        known = ", ".join(Options.__annotations__)
        raise TypeError(mistake("make_collector", f"options out of {known}", ", ".join(unknown)))
    if options.get("resets", "auto") not in get_args(Resets):
        raise ValueError(mistake("resets", f"one of {get_args(Resets)}", repr(options["resets"])))
    if adapter := _compiled_adapter(env):
        return adapter.make(env, num_envs, **options)
    if host_making.is_host(env):
        return cast(Collector, host_making.make(env, num_envs, options))
    found = type(env).__name__
    fix = "For any other JAX environment, pass its reset and step to ja.envs.Collector."
    if isinstance(env, list | tuple) and any(map(_compiled_adapter, env)):
        found, fix = "one in a list or tuple", "Pass a JAX environment alone, with num_envs."
    raise TypeError(mistake("env", f"an environment from {_KNOWN}", found, fix))


def _compiled_adapter(env: Any) -> Any:
    if is_a(env, "gymnax", "Environment", "GymnaxWrapper"):
        return gymnax
    if is_a(env, "brax", "Env") or is_a(env, "mujoco_playground", "MjxEnv"):
        return playground if is_a(env.unwrapped, "mujoco_playground", "MjxEnv") else brax
    if is_a(env, "craftax", "EnvironmentAutoReset", "EnvironmentNoAutoReset"):
        return craftax
    if is_a(env, "jaxmarl", "MultiAgentEnv", "JaxMARLWrapper"):
        return jaxmarl
    if is_a(env, "pgx", "Env"):
        return pgx
    return jumanji if is_a(env, "jumanji", "Environment") else None
