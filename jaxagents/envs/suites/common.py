"""What the adapters of JAX suites share."""

from collections.abc import Callable
from typing import Any

from jaxagents._core.errors import mistake
from jaxagents._core.types import PyTree
from jaxagents.envs.collector import Collector


def is_a(env: Any, package: str, *names: str) -> bool:
    """Whether `env` is of a class with one of these names in `package`, which is not imported."""
    return any(
        cls.__module__.partition(".")[0] == package and cls.__name__ in names
        for cls in type(env).__mro__
    )


def layers(env: Any, inner: str) -> list[Any]:
    """A wrapped environment from the outside in. `inner` is the attribute that holds the next."""
    return [env, *layers(vars(env)[inner], inner)] if inner in vars(env) else [env]


def clone(env: Any) -> Any:
    """A shallow copy. `copy.copy` recurses for ever in a wrapper that forwards every attribute."""
    twin = object.__new__(type(env))
    vars(twin).update(vars(env))
    return twin


def rewrapped(env: Any, wrappers: list[Any], inner: str) -> Any:
    """`env` inside copies of `wrappers`, which are listed from the outside in."""
    for wrapper in reversed(wrappers):
        wrapper = clone(wrapper)
        vars(wrapper)[inner], env = env, wrapper
    return env


def collector(
    reset: Callable[..., Any],
    step: Callable[..., Any],
    num_envs: int | None,
    options: dict[str, Any],
    *,
    default_params: PyTree = None,
    observation_spec: PyTree = None,
    agents: tuple[str, ...] = (),
) -> Collector:
    """A `Collector` that also knows its suite's parameters, observations and agents."""
    options.setdefault("resets", "auto")
    made = Collector(reset, step, required(num_envs), **options)
    made._default_params, made._declared_spec = default_params, observation_spec
    made.agents = agents
    return made


def required(num_envs: int | None) -> int:
    if num_envs is None:
        fix = "Pass it: make_collector(env, 64)."
        raise TypeError(mistake("num_envs", "how many lanes to run", None, fix))
    return num_envs


def refuse_params(params: PyTree) -> None:
    """For a suite that takes none, where they would be ignored."""
    if params is not None:
        fix = "This suite takes its settings when the environment is made."
        raise ValueError(mistake("env_params", None, type(params).__name__, fix))
