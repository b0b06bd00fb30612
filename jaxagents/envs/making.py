"""`adapt` and `make_collector`: telling an environment's suite by its class."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, TypedDict, Unpack

from jaxagents._core.errors import check_choice, mistake, static_int
from jaxagents._core.types import PyTree
from jaxagents.envs.base import BaseCollector
from jaxagents.envs.collector import Collector
from jaxagents.envs.env import Env
from jaxagents.envs.host.collector import HostCollector, check_lanes
from jaxagents.envs.host.env import EnvList, SingleEnv
from jaxagents.envs.resets import Resets
from jaxagents.envs.suites import (
    brax,
    craftax,
    dm_env,
    gymnasium,
    gymnax,
    jaxmarl,
    jumanji,
    pettingzoo,
    pgx,
    playground,
    simulators,
)
from jaxagents.envs.suites.common import OWN_ENV, is_a

_JAX_SUITES = "gymnax, Brax, MuJoCo Playground, Craftax, Jumanji, pgx or JaxMARL"
_HOST_SUITES = "Gymnasium (ALE, EnvPool), dm_env or PettingZoo's parallel API"


class Options(TypedDict, total=False):
    """The keyword arguments of `Collector`."""

    action_spec: PyTree
    max_episode_steps: int | None
    action_repeat: int | None
    info_fn: Callable[[Any], PyTree] | None
    resets: Resets
    env_params_axes: PyTree


def adapt(env: Any) -> Env:
    """An environment of any known JAX suite as an `Env`, to wrap or to step by hand.

    `make_collector` gives the same steps for the result as for `env` itself.

    The suite's wrappers and your overridden methods take effect, or are refused by name. Wrappers
    that only batch or reset are undone, and a subclass of one keeps its overrides. Wrappers are
    told of the ends that `max_episode_steps` makes, unless you have replaced `step` or they lie
    inside Brax's `EpisodeWrapper`. What the suite's own loop carries from one episode to the next,
    the `restart` carries too. `adapt(env).replace(restart=None)` keeps nothing.

    Args:
        env: From gymnax, Brax, MuJoCo Playground, Craftax, Jumanji, pgx or JaxMARL. An `Env` is
            returned as it is.

    Raises:
        TypeError: It is of no such suite. Or a wrapper shows another observation when an episode
            ends, as an auto-reset of its own does; or goes round the `step` inside it; or has an
            override that would never run, such as a `step_env`.

    Examples:
        >>> import gymnax
        >>> import jaxagents as ja
        >>> env = ja.envs.adapt(gymnax.make("CartPole-v1")[0])
        >>> env.observation_spec.shape, env.params.max_steps_in_episode
        ((4,), 500)
    """
    if isinstance(env, Env):
        return env
    if suite := _suite_of(env):
        return suite.adapt(env)
    fix = "It runs on the host: wrap it in its own suite's way." if is_host(env) else OWN_ENV
    raise TypeError(mistake("env", f"an environment from {_JAX_SUITES}", type(env).__name__, fix))


def make_collector(
    env: Any, num_envs: int | None = None, **options: Unpack[Options]
) -> BaseCollector:
    """A collector for an environment of any known suite, which it tells by class.

    Whatever the suite's own auto-reset does, the steps have the true final observation, and
    truncation apart from termination wherever the suite lets them be told apart.

    Args:
        env: An `Env`, or whatever `adapt` takes. Or, on the host, one from Gymnasium (ALE and
            EnvPool too), dm_env or PettingZoo's parallel API; or a list or a vector of those.
        num_envs: How many lanes of a JAX environment to run. On the host, `env` says how many.

    Keyword Args:
        max_episode_steps: Truncates an episode at this many of the agent's steps. By default it
            comes from the `Env`'s `time_limit`, which None lifts. Not for a vector.
        action_repeat: Takes each action this many times, or until the episode ends, and sums the
            rewards. The info is the last step's. By default the suite's own setting holds. Not for
            a vector.
        info_fn: Picks what to keep of one lane's `info`; by default nothing. That arrives as
            `Steps.info` on the step that gave it, and as `timestep.info` on the next.
        resets: `"auto"` by default, or `"eager"` or `"lazy"`: see `Collector`. It has no effect on
            the host.
        env_params_axes: Which parts of a JAX environment's `env_params` have an axis of lanes, as
            `in_axes` says for `jax.vmap`. By default none has.
        action_spec: One lane's action, in the place of a JAX environment's own spec.

    Raises:
        TypeError: `env` is of no known suite, a JAX one has no `num_envs`, or an option is unknown.
        ValueError: An option does not suit the environment, or its steps would be wrong.

    Examples:
        >>> import gymnasium, jax
        >>> import jaxagents as ja
        >>> collector = ja.envs.make_collector([gymnasium.make("CartPole-v1")], max_episode_steps=3)
        >>> def push(state, timestep, key):
        ...     return state, [1], None
        >>> state, _, steps = collector.collect(collector.init(jax.random.key(0)), push, None, 4)
        >>> steps.truncated[:, 0].tolist()
        [False, False, True, False]
    """
    if unknown := options.keys() - Options.__annotations__.keys():
        known = ", ".join(Options.__annotations__)
        raise TypeError(mistake("make_collector", f"options out of {known}", ", ".join(unknown)))
    check_choice(options.get("resets", "auto"), "resets", Resets)
    suite = _suite_of(env)
    if suite is None and is_host(env):
        return _host_collector(env, num_envs, options)
    if suite is None and not isinstance(env, Env):
        found, fix = type(env).__name__, OWN_ENV
        if isinstance(env, list | tuple) and any(map(_suite_of, env)):
            found, fix = "one in a list or tuple", "Pass a JAX environment alone, with num_envs."
        due = f"an environment from {_JAX_SUITES}, or from {_HOST_SUITES}"
        raise TypeError(mistake("env", due, found, fix))
    if num_envs is None and suite in (brax, playground):
        num_envs = brax.lanes_of(env)
    if num_envs is None:
        fix = "Pass it: make_collector(env, 64)."
        raise TypeError(mistake("num_envs", "how many lanes to run", None, fix))
    options.setdefault("resets", "auto")
    return (GymnaxCollector if suite is gymnax else EnvCollector)(env, num_envs, **options)


class EnvCollector(Collector):
    """A `Collector` of whatever `adapt` takes, which gives the `options` their defaults.

    A pickle holds the environment as the user gave it, so it names nothing of an adapter's.
    """

    _made_anew = ("_programs", "_env")

    def __init__(self, env: Any, num_envs: int, **options: Any) -> None:
        self._given, env = env, adapt(env)
        if options.get("action_spec") is None:
            options["action_spec"] = env.action_spec
        if options.get("action_repeat") is None:
            options["action_repeat"] = env.action_repeat
        if env.time_limit is not None:
            repeat = static_int(options["action_repeat"], "action_repeat", 1)
            options.setdefault("max_episode_steps", -(-env.time_limit // repeat))
        super().__init__(env.reset, env.step, num_envs, **options)
        self._env, self.agents = env.replace(action_spec=self.action_spec), env.agents

    @cached_property
    def _env(self) -> Env:  # type: ignore[override]
        return adapt(self._given).replace(action_spec=self.action_spec)


class GymnaxCollector(EnvCollector):
    """A `Collector` for a gymnax environment. `make_collector` gives one, and is the usual way.

    Args:
        env: From gymnax 1.x, wrapped or not. The specs are those of its default parameters.
        num_envs: How many lanes.
        info_fn: Picks what to keep of one lane's `info`; by default nothing.
        **options: Those of `Collector`, so `resets` is `"eager"` by default.

    Raises:
        TypeError: `env` is not gymnax's.
    """

    def __init__(
        self,
        env: Any,
        num_envs: int,
        *,
        info_fn: Callable[[Any], PyTree] | None = None,
        **options: Any,
    ) -> None:
        if _suite_of(env) is not gymnax:
            fix = "Unpack it: env, params = gymnax.make(name)."
            raise TypeError(mistake("env", "a gymnax environment", type(env).__name__, fix))
        super().__init__(env, num_envs, info_fn=info_fn, **options)


def _suite_of(env: Any) -> Any:
    if is_a(env, "gymnax", "Environment", "GymnaxWrapper", "GymnaxToBraxWrapper"):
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


def is_host(env: Any) -> bool:
    """Whether `env` is a host environment or a list of them, to take or to refuse."""
    envs = env if isinstance(env, list | tuple) else [env]
    return any(
        is_a(each, "gymnasium", "Env", "VectorEnv")
        or is_a(each, "gym", "Env", "VectorEnv")
        or is_a(each, "stable_baselines3", "VecEnv")
        or simulators.is_vector(each)
        or is_a(each, "dm_env", "Environment")
        or is_a(each, "pettingzoo", "ParallelEnv", "AECEnv")
        for each in envs
    )


def _host_collector(env: Any, num_envs: int | None, options: Mapping[str, Any]) -> HostCollector:
    is_vector = simulators.is_vector(env)
    for name in ("action_spec", "env_params_axes", *["max_episode_steps"] * is_vector):
        if options.get(name) is not None:
            fix = "Set it on the environment when you make it."
            raise ValueError(mistake(name, "None for this environment", options.get(name), fix))
    repeat, info_fn = options.get("action_repeat"), options.get("info_fn")
    repeat = 1 if repeat is None else static_int(repeat, "action_repeat", 1)
    made: HostCollector
    if not is_vector:
        envs = [_single(each, repeat) for each in (env if isinstance(env, list | tuple) else [env])]
        made = HostCollector(EnvList(envs, options.get("max_episode_steps")), info_fn)
    elif repeat == 1:
        made = gymnasium.GymnasiumCollector(env, info_fn=info_fn)
    else:
        fix = "A vector cannot pause a lane that has ended. Pass a list, or use its own frame skip."
        raise ValueError(mistake("action_repeat", "None for a vector environment", repeat, fix))
    check_lanes(num_envs, made.num_envs)
    return made


def _single(env: Any, repeat: int) -> SingleEnv:
    if is_a(env, "gymnasium", "Env") and not simulators.is_vector(env):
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
    elif is_a(env, "stable_baselines3", "VecEnv"):
        fix = "Pass a list of its environments, or a vector from gymnasium.make_vec."
    elif is_a(env, "gym", "Env", "VectorEnv"):
        fix = "That is the old Gym API. Use Gymnasium's, or pass a JAX environment unwrapped."
    due = "a single environment from Gymnasium, dm_env or PettingZoo's parallel API"
    raise TypeError(mistake("env", due, type(env).__name__, fix))
