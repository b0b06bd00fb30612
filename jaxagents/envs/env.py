"""`Env`: a JAX environment as a record of one lane's functions."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import jax

from jaxagents import specs
from jaxagents._core.errors import mistake, static_int
from jaxagents._core.types import PyTree

Reset = Callable[[jax.Array, Any], tuple[Any, Any]]
Step = Callable[[jax.Array, Any, Any, Any], tuple[Any, Any, Any, Any, Any, Any]]


@dataclasses.dataclass(frozen=True, eq=False)
class Env:
    """One lane of a JAX environment. To wrap it, `replace` its functions with ones that call them.

    Attributes:
        reset: `reset(key, params) -> (env_state, observation)`.
        step: `step(key, env_state, action, params) -> (env_state, observation, reward, terminated,
            truncated, info)`. It never resets, so at an end it gives the final state.
        action_spec: One action.
        restart: `restart(key, env_state, params) -> (env_state, observation)` begins every episode
            but the first, from the state in which the last one ended. By default it calls `reset`.
        params: The `env_params` of a collector that is given none.
        observation_spec: One observation. A collector goes by what it sees, if that is different.
        agents: The names of the reward's entries.
        action_repeat: A collector's default for it.
        time_limit: After how many calls of `step` a collector truncates an episode, by default.

    >>> from jaxagents.envs import make_collector
    >>> counter = Env(
    ...     lambda key, params: (0, 0),
    ...     lambda key, n, action, params: (n + 1, n + 1, 1.0, n % 10 == 1, False, {}),
    ...     specs.TensorSpec(()),
    ... )
    >>> collector = make_collector(counter.replace(restart=lambda key, n, _: (n + 8, n + 8)), 1)
    >>> state = collector.init(jax.random.key(0))
    >>> _, _, steps = collector.collect(state, lambda *_: (None, [0.0], None), None, 5)
    >>> steps.observation[:, 0].tolist()
    [0, 1, 10, 11, 20]
    """

    reset: Reset
    step: Step
    action_spec: PyTree
    _: dataclasses.KW_ONLY
    restart: Any = None
    params: PyTree = None
    observation_spec: PyTree = None
    agents: tuple[str, ...] = ()
    action_repeat: int = 1
    time_limit: int | None = None

    def __post_init__(self) -> None:
        restart = Restart(self.reset) if self.restart is None else self.restart
        if isinstance(restart, Restart):  # So a wrapper of `reset` begins every episode.
            restart = dataclasses.replace(restart, reset=self.reset)
        vars(self).update(
            restart=restart,
            action_spec=specs.from_spec(self.action_spec),
            agents=tuple(self.agents),
            action_repeat=static_int(self.action_repeat, "action_repeat", 1),
        )
        if self.time_limit is not None:
            static_int(self.time_limit, "time_limit", 1)
        for name in ("reset", "step", "restart"):
            if not callable(function := getattr(self, name)):
                raise TypeError(mistake(name, "a function", type(function).__name__))

    def replace(self, **changes: Any) -> Self:
        """A changed copy. A default or an adapter's `restart` goes on to call a new `reset`."""
        if isinstance(changes.get("restart"), Restart):  # One that is passed stays as it is.
            changes["restart"] = functools.partial(changes["restart"])
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True, eq=False)
class Restart:
    """A `restart` that resets, and then has `keep(ended, fresh)` carry over part of the state.

    `own_key` gives the key with which the suite itself would reset, from the last step's.
    """

    reset: Reset
    keep: Callable[[Any, Any], Any] | None = None
    own_key: Callable[[jax.Array], jax.Array] | None = None

    def __call__(self, key: jax.Array, env_state: Any, params: Any) -> tuple[Any, Any]:
        fresh, observation = self.reset(key, params)
        return fresh if self.keep is None else self.keep(env_state, fresh), observation


@dataclasses.dataclass(frozen=True, eq=False)
class WrappedStep:
    """The `step` of a suite's environment that is inside the suite's own kind of wrappers.

    They expect to be told of every end, and some expect the next episode's first observation in
    the same step. So a collector can also call `step(..., ends, key)`, where the environment inside
    them ends if `ends`, and then resets from `key` unless that is None.

    Attributes:
        resets_inside: The `Env`'s `reset`, if its wrappers need that second service.
    """

    step: Callable[..., Any]
    resets_inside: Reset | None = None

    def __call__(self, key: jax.Array, env_state: Any, action: Any, params: Any) -> Any:
        return self.step(key, env_state, action, params)
