"""`Env`: a JAX environment as a record of one lane's functions."""

import dataclasses
import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Self

import jax

from jaxagents import specs
from jaxagents._core.errors import mistake, static_int
from jaxagents._core.rows import where
from jaxagents._core.types import PyTree
from jaxagents._core.unstable import depends

Reset = Callable[[jax.Array, Any], tuple[Any, Any]]
Step = Callable[[jax.Array, Any, Any, Any], tuple[Any, Any, Any, Any, Any, Any]]


@dataclasses.dataclass(frozen=True, eq=False)
class Env:
    """One lane of a JAX environment, as a frozen record of pure functions.

    Make one of your own `reset` and `step`, or get a suite's from `adapt`. To wrap it, `replace`
    its functions with ones that call them. All fields after `action_spec` are keywords.

    Attributes:
        reset: `reset(key, params) -> (env_state, observation)`. Both are any pytrees.
        step: `step(key, env_state, action, params) -> (env_state, observation, reward, terminated,
            truncated, info)`. It never resets, so at an end it gives the final state. Each flag has
            the shape `()`. The reward is a number, or has an entry for each agent or objective.
        action_spec: One action, as a nest of specs.
        restart: `restart(key, env_state, params) -> (env_state, observation)` begins every episode
            but the first, from the state in which the last one ended. It carries over what must
            outlive an episode. By default it calls `reset`.
        params: The `env_params` of a collector that is given none.
        observation_spec: One observation, or None. `check` holds the observations to it. A
            collector goes by what it sees, if that has other shapes or dtypes.
        agents: The names of the reward's entries.
        action_repeat: A collector's default for it. The repeat lies outside all your wrappers.
        time_limit: By default, a collector truncates an episode that has had this many calls of
            `step`, once the repeat is over.

    Examples:
        >>> import jax
        >>> import jaxagents as ja
        >>> counter = ja.envs.Env(
        ...     lambda key, params: (0, 0),
        ...     lambda key, n, action, params: (n + 1, n + 1, 1.0, n % 10 == 1, False, {}),
        ...     ja.specs.TensorSpec(()),
        ...     restart=lambda key, n, params: (n + 8, n + 8),
        ... )
        >>> collector = ja.envs.make_collector(counter, 1)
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
        if isinstance(restart, Restart):  # Keep it calling the current `reset`.
            restart = dataclasses.replace(restart, reset=self.reset)
        vars(self).update(
            restart=restart,
            action_spec=specs.from_spec(self.action_spec),
            agents=tuple(self.agents),
            action_repeat=static_int(self.action_repeat, "action_repeat", 1),
        )
        if self.time_limit is not None:
            static_int(self.time_limit, "time_limit", 1, any_size=True)
        for name in ("reset", "step", "restart"):
            if not callable(function := getattr(self, name)):
                raise TypeError(mistake(name, "a function", type(function).__name__))

    def replace(self, **changes: Any) -> Self:
        """A copy with other values for these fields.

        The default `restart`, or that from `adapt`, goes on to call a new `reset`. One of your own
        stays as it is, so wrap it too.
        """
        # `__post_init__` points a `Restart` at this `Env`'s `reset`. One that is passed here must
        # keep its own, so a partial hides it.
        if isinstance(changes.get("restart"), Restart):
            changes["restart"] = functools.partial(changes["restart"])
        return dataclasses.replace(self, **changes)


@dataclasses.dataclass(frozen=True, eq=False)
class Restart:
    """A `restart` that resets, and then carries over part of the state.

    Attributes:
        keep: `keep(ended, fresh, drawn)` gives the state to go on from. `drawn()` is like `fresh`,
            and says which leaves come from the key or the parameters.
    """

    reset: Reset
    keep: Callable[[Any, Any, Callable[[], Any]], Any] | None = None

    def __call__(self, key: jax.Array, env_state: Any, params: Any) -> tuple[Any, Any]:
        fresh, observation = self.reset(key, params)
        if self.keep is not None:
            fresh = self.keep(env_state, fresh, lambda: depends(self.reset, key, params)[0])
        return fresh, observation


@dataclasses.dataclass(frozen=True, eq=False)
class WrappedStep:
    """The `step` of an environment that is inside its suite's own kind of wrappers.

    They expect to be told of every end, so `self.step` takes two more arguments. `at_limit` makes
    the environment inside them report an end. Given a `reset_key`, it also resets at any end, in
    the same step, as some wrappers expect.

    Attributes:
        resets_inside: The `Env`'s `reset`, if its wrappers expect that.
    """

    step: Callable[..., Any]
    resets_inside: Reset | None = None

    def __call__(self, key: jax.Array, env_state: Any, action: Any, params: Any) -> Any:
        *now, reward, terminated, truncated, info = self.step(key, env_state, action, params)
        if self.resets_inside:  # A wrapper may hide an end, after which the inside starts again.
            step_key = jax.random.clone(key)
            reset_key = jax.random.fold_in(jax.random.clone(key), 2)
            *going_on, _, _, _, _ = self.step(step_key, env_state, action, params, None, reset_key)
            now = where(terminated | truncated, now, going_on)
        return *now, reward, terminated, truncated, info


# A suite that resets with a part of its step's key adds `(that key, how to get the part)` here. If
# a collector finds its own key, it restarts with that part, and so gives the suite's own episodes.
RESET_KEYS: ContextVar[list[Any]] = ContextVar("reset_keys")
