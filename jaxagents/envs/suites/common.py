"""Looking into an environment of a suite: its class, its overrides and its stack of wrappers."""

import inspect
import types
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxagents import specs
from jaxagents._core.errors import mistake
from jaxagents._core.types import PyTree
from jaxagents._core.unstable import depends
from jaxagents.envs.env import Env

OWN_ENV = "Give ja.envs.Env a reset and a step of your own."
_STOCK = "_stands_for_stock"  # Marks a class from `beneath`, whose methods count as its suite's.


def is_a(env: Any, package: str, *names: str) -> bool:
    """`isinstance`, for the classes with these names in `package`, which is not imported."""
    return any(_is_one_of(cls, package, names) for cls in type(env).__mro__)


def _is_one_of(cls: type, package: str, names: tuple[str, ...]) -> bool:
    return cls.__module__.partition(".")[0] == package and cls.__name__ in names


def overrides(env: Any, method: str, package: str) -> bool:
    """Whether `env` has a `method` of its own, and not one that `package` defines."""
    if method in vars(env) and not _is_jitted_method(env, method):
        return True
    owner = next((cls for cls in type(env).__mro__ if method in vars(cls)), None)
    if owner is None or _STOCK in vars(owner):
        return False
    return owner.__module__.partition(".")[0] != package


def _is_jitted_method(env: Any, name: str) -> bool:
    """As after `env.step = jax.jit(env.step)`."""
    if name not in ("reset", "step"):
        return False
    method: Any = getattr(vars(env)[name], "__wrapped__", None)
    is_bound = inspect.ismethod(method) and method.__self__ is env
    return is_bound and method.__func__ is getattr(type(env), name, None)


def layers(env: Any, inner: str, is_core: Callable[[Any], bool] = lambda _: False) -> list[Any]:
    """A wrapped environment from the outside in. `inner` is the attribute that holds the next."""
    is_last = is_core(env) or inner not in vars(env)
    return [env] if is_last else [env, *layers(vars(env)[inner], inner, is_core)]


def clone(env: Any, cls: type | None = None, /, **members: Any) -> Any:
    """A shallow copy. `copy.copy` recurses for ever in a wrapper that forwards every attribute."""
    twin: Any = object.__new__(cls or type(env))
    own = {name: x for name, x in vars(env).items() if not _is_jitted_method(env, name)}
    vars(twin).update(own | members)
    return twin


def variant(env: Any, /, *mixins: type, **members: Any) -> Any:
    """A shallow copy with other `members`. `mixins` go between its class and their own parent.

    Its class is new and compares by identity, so no `jit` takes it for the original.
    """
    cls = type(env)
    bases = mixins if any(issubclass(mixin, cls) for mixin in mixins) else (cls, *mixins)
    own = {"__eq__": object.__eq__, "__hash__": object.__hash__}
    return clone(env, types.new_class(cls.__name__, bases, {}, lambda x: x.update(own)), **members)


def beneath(env: Any, package: str, names: tuple[str, ...], **methods: Any) -> Any:
    """A copy where `methods` replace those of its suite's base class, found by `names`.

    A subclass's overrides still run, and reach them through `super`.
    """
    stock = stock_class(env, package, names)
    return variant(env, type(stock)(stock.__name__, (stock,), methods | {_STOCK: True}))


def neutral(wrapper: Any, package: str, names: tuple[str, ...], **methods: Any) -> Any:
    """`beneath`, for a wrapper whose other methods are then never called."""
    for name, member in vars(stock_class(wrapper, package, names)).items():
        if callable(member) and not name.startswith("__") and name not in (*methods, "render"):
            _refuse_if_overridden(wrapper, name, package, "Do that in a `restart` instead.")
    return beneath(wrapper, package, names, **methods)


def stock_class(env: Any, package: str, names: tuple[str, ...]) -> Any:
    return next(cls for cls in type(env).__mro__ if _is_one_of(cls, package, names))


def _refuse_if_overridden(wrapper: Any, method: str, package: str, fix: str) -> None:
    if overrides(wrapper, method, package):
        found = f"{type(wrapper).__name__}.{method}, which would never be called"
        raise TypeError(mistake("env", "overrides that take effect", found, fix))


def refuse_dead_overrides(wrappers: list[Any], package: str) -> None:
    """A wrapper that only forwards `step` never has its own `step_env` called."""
    for wrapper in wrappers:
        for method in ("step", "reset"):
            if not overrides(wrapper, method, package):
                fix = f"A wrapper must override {method}."
                _refuse_if_overridden(wrapper, f"{method}_env", package, fix)


def rewrapped(core: Any, wrappers: list[Any], inner: str) -> Any:
    """`core` inside copies of `wrappers`, which are listed from the outside in."""
    for wrapper in reversed(wrappers):
        core = variant(wrapper, **{inner: core})
    return core


class WithStep:
    """Stands for `env` in all but its `step`."""

    def __init__(self, env: Any, step: Callable[..., Any]) -> None:
        vars(self).update(_WithStep__env=env, step=step)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__env, name, value)


def step_through(
    wrap: Callable[[Any], Any], core: Any, step: Any, at_limit: Any, *args: Any
) -> Any:
    """Steps the wrappers that `wrap` puts round `core`, whose step becomes `step(at_limit, ...)`.

    If they step it several times, `at_limit` is None for all but the last.
    """

    def run(last: int, *args: Any) -> tuple[Any, int]:
        calls = 0

        def counted(*args: Any, **kwargs: Any) -> Any:
            nonlocal calls
            calls += 1
            return step(at_limit if calls == last else None, *args, **kwargs)

        result = (outer := wrap(WithStep(core, counted))).step(*args)
        if not calls:
            found = f"{type(outer).__name__}, where one goes round it"
            raise TypeError(
                mistake("env", "wrappers that call the step inside them", found, OWN_ENV)
            )
        return result, calls

    counts = [0]
    if at_limit is not None:
        jax.eval_shape(lambda *args: counts.append(run(0, *args)[1]), *args)
    return run(counts[-1], *args)[0]


def step_without_reset(env: Any, reset: str, *args: Any, **kwargs: Any) -> tuple[Any, bool]:
    """`env.step`, overrides and all, where the method `reset` gives what `step_env` just gave.

    Also says whether `step_env` was reached.
    """
    stepped = []

    def step_env(*args: Any, **kwargs: Any) -> Any:
        stepped.append(env.step_env(*args, **kwargs))
        return stepped[-1]

    def no_reset(*args: Any, **kwargs: Any) -> Any:
        return stepped[-1][:2] if stepped else getattr(env, reset)(*args, **kwargs)

    result = variant(env, step_env=step_env, **{reset: no_reset}).step(*args, **kwargs)
    reached = bool(stepped)
    stepped.clear()  # A `jit` may keep the copy, which must keep no tracer.
    return result, reached


def bare_step(env: Any, package: str, reset: str, *args: Any) -> Any:
    """The step of a suite whose own `step` is `step_env` and then an auto-reset."""
    if not overrides(env, "step", package):
        return env.step_env(*args)
    result, reached = step_without_reset(env, reset, *args)
    if not reached:
        found = f"{type(env).__name__}.step, which does not, and so may lose the final observation"
        raise TypeError(mistake("env", "a step that calls self.step_env", found, OWN_ENV))
    return result


def with_own_state(stack: list[Any], states: list[PyTree]) -> list[Any]:
    """The wrappers in `stack` that add to the state. `states` has each layer's."""
    shapes: list[Any] = list(map(jax.tree.structure, states))
    return [x for x, own, inner in zip(stack, shapes, shapes[1:], strict=False) if own != inner]


def keep_logs(package: str, others: list[str], ended: PyTree, fresh: PyTree, *_: Any) -> PyTree:
    """Keeps what the suite's log wrappers know of finished episodes. `others` hold state too."""
    if others:
        found = f"{', '.join(others)}, whose state may have to outlive an episode"
        fix = "Say what happens to it: beside the functions that you replace, pass a `restart`."
        raise TypeError(mistake("env", "wrappers that ja.envs can restart", found, fix))

    def keep(new: Any, old: Any) -> Any:
        logged = {name: x for name, x in vars(old).items() if name.startswith("returned_")}
        inner = keep_logs(package, others, old.env_state, new.env_state)
        return new.replace(env_state=inner, **logged)

    return keep_nodes(lambda x: is_a(x, package, "LogEnvState"), keep, fresh, ended)


def keep_nodes(is_node: Callable[[Any], bool], keep: Any, fresh: PyTree, *others: PyTree) -> PyTree:
    """`fresh`, with `keep(node, *same in others)` for each such node, at any depth."""
    rest = [filter(is_node, jax.tree.leaves(tree, is_node)) for tree in others]
    return jax.tree.map(
        lambda x: keep(x, *map(next, rest)) if is_node(x) else x, fresh, is_leaf=is_node
    )


def refuse_hidden_ends(env: Env, wrappers: list[Any], part: Any = lambda seen: seen) -> None:
    """Refuses wrappers that show another observation at an end, as an auto-reset does."""

    def observation(ends: jax.Array) -> PyTree:
        key, step = jax.random.key(0), env.step.step  # type: ignore[attr-defined]
        action = specs.zero_spec_nest(env.action_spec)
        return part(step(key, env.reset(key, env.params)[0], action, env.params, ends, None)[1])

    if wrappers and any(jax.tree.leaves(depends(observation, jnp.asarray(False)))):
        found = f"{names_of(wrappers)}, of which one changes it when an episode ends"
        fix = "Leave it off. A collector resets and has action_repeat; ja.FrameStack stacks frames."
        raise TypeError(mistake("env", "wrappers that keep the final observation", found, fix))


def names_of(wrappers: list[Any]) -> str:
    return ", ".join(type(wrapper).__name__ for wrapper in wrappers)


def refuse_params(params: PyTree) -> None:
    """For a suite that takes none, where they would be ignored."""
    if params is not None:
        fix = "This suite takes its settings when the environment is made."
        raise ValueError(mistake("env_params", None, type(params).__name__, fix))
