"""`jax.jit` under TF-Agents' name, for methods and functions that update their objects."""

import functools
import inspect
import operator
import types
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, TypeVar, overload

import jax

from jaxagents._core.errors import mistake, named_leaves
from jaxagents.compiling import lifting
from jaxagents.compiling.guard import editable, unchanged
from jaxagents.compiling.programs import Programs, Watched

_Function = TypeVar("_Function", bound=Callable[..., Any])

_FIX = "Pass what changes as an argument, or keep it in an nnx.Variable of an nnx.Module."
_SHAPES = "JAX compiles once for each shape: pad to one, or see jax.export.symbolic_shape."
_CONTROL_FLOW = "JAX converts no Python control flow: use jax.lax.cond, scan and while_loop."
_ALWAYS_XLA = "jax.jit always compiles with XLA: drop it, or debug under jax.disable_jit()."
_TENSORFLOW_OPTIONS = {
    "input_signature": "To fix the inputs, use jax.jit(f).lower(jax.ShapeDtypeStruct(...)).",
    "autograph": _CONTROL_FLOW,
    "experimental_autograph_options": _CONTROL_FLOW,
    "jit_compile": _ALWAYS_XLA,
    "experimental_compile": _ALWAYS_XLA,
    "reduce_retracing": _SHAPES,
    "experimental_relax_shapes": _SHAPES,
    "experimental_follow_type_hints": "jax.jit traces all but its static_argnames.",
    "experimental_implements": "To name an operation for the compiler, use jax.lax.composite.",
    "experimental_attributes": "Pass settings for XLA as compiler_options.",
}

# The owner and the NNX objects of the call in progress, for a trace to read. If they were passed
# as arguments, the jit cache would keep them alive.
_CALL: ContextVar[tuple[Any, lifting.Originals | None]] = ContextVar("call")


@overload
def function_in_tf1(function: _Function, /, **options: Any) -> _Function: ...
@overload
def function_in_tf1(**options: Any) -> Callable[[_Function], _Function]: ...
def function_in_tf1(*args: Any, **options: Any) -> Any:
    """`jax.jit` for methods and functions that update their objects, under TF-Agents' name.

    Use it bare, as `@function_in_tf1`, or with options, as `function_in_tf1(**options)(f)`. It is
    also in `jaxagents.utils.common`.

    - Arrays, and pytrees of them, are treated as by `jax.jit`.
    - A Flax NNX object, as the method's owner or among the arguments, is read at each call and
      updated in place. Only what changed is written back, so a method that only reads works under
      `vmap`, `scan` and `grad`. One that writes to a module that such a transform closes over gets
      Flax's `TraceContextError`.
    - Any other owner has a program for each instance. An unbound function counts as a method if its
      first parameter is named `self` or `cls`.
    - Whatever else the code names is compiled in, and compiled again when it changes, as for a
      collector's policy: a plain attribute, a static argument's, a closure or a global. That
      includes a Python number on an NNX module.

    NNX is imported only once one of its objects is met, since it can lag behind JAX: that of Flax
    0.12.12 does not import beside JAX 0.12.2. To use it there, install `"jax<0.12.2"`.

    Args:
        *args: The function, or nothing to get a decorator.
        **options: Those of `jax.jit`. Argument numbers don't count `self`. NNX state is never
            donated, and `in_shardings` given for each argument don't reach it.

    Returns:
        A plain function or method, without `lower` or `trace`; or else a decorator that gives one.

    Raises:
        TypeError: An option belongs to `tf.function`, such as `input_signature`. Or, at a call,
            compiling would lose something. The trace may not change a plain owner, a static
            argument or a plain object in an NNX module, at any depth, nor change a number that it
            names, nor draw from a generator or an iterator. A plain object or a `partial` may not
            hold an NNX module, whose weights would go stale. A change that the trace made is not
            undone. Objects of jaxagents are not guarded, so other threads may use a `HostReplay`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> import jaxagents as ja
        >>> class Agent(nnx.Module):
        ...     def __init__(self):
        ...         self.total = nnx.Variable(jnp.zeros(()))
        ...     @ja.function_in_tf1
        ...     def train(self, rewards):
        ...         self.total[...] += rewards.sum()
        >>> agent = Agent()
        >>> for _ in range(3):
        ...     agent.train(jnp.ones(2))
        >>> float(agent.total[...])
        6.0
    """
    _check_options(options)

    def decorate(*functions: Any) -> Callable[..., Any]:
        if len(functions) != 1 or not callable(functions[0]):
            found = ", ".join(map(repr, functions)) or "nothing"
            fix = "Give jax.jit's options by keyword."
            raise TypeError(mistake("function_in_tf1", "one function", found, fix))
        return _compile(functions[0], options)

    return decorate(*args) if args else decorate


def _check_options(options: dict[str, Any]) -> None:
    """Refuses what `jax.jit` would. For an option of `tf.function`, it names what JAX has."""
    for name in options:
        if name in _TENSORFLOW_OPTIONS:
            found = f"TensorFlow's {name}"
            fix = _TENSORFLOW_OPTIONS[name]
            raise TypeError(mistake("function_in_tf1", "options of jax.jit", found, fix))
    inspect.signature(jax.jit).bind(None, **options)


def _compile(function: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    if inspect.ismethod(function):
        return types.MethodType(_method(function.__func__, options), function.__self__)
    if lifting.is_nnx(function) or (
        not inspect.isroutine(function) and inspect.isfunction(type(function).__call__)
    ):
        return types.MethodType(_method(type(function).__call__, options), function)
    if next(iter(inspect.signature(function).parameters), None) in ("self", "cls"):
        return _method(function, options)
    programs = _programs(function, options, is_method=False)
    # JAX does not trace a partial's bound arguments, so they are guarded like a method's owner.
    owner = function if isinstance(function, functools.partial) else None

    @functools.wraps(function, updated=())
    def compiled(*args: Any, **kwargs: Any) -> Any:
        with programs.of(function, args) as program:
            return program(owner, args, kwargs)

    return compiled


def _method(function: Callable[..., Any], options: dict[str, Any]) -> Callable[..., Any]:
    """Compiles `function(self, ...)` for each owner. NNX owners of one class share a program."""
    programs = _programs(function, options, is_method=True)

    @functools.wraps(function, updated=())
    def compiled(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        method = types.MethodType(function, type(owner) if lifting.is_nnx(owner) else owner)
        with programs.of(method, args) as program:
            return program(owner, args, kwargs)

    lifting.COMPILED_METHODS.add(compiled)
    return compiled


class _Jitted:
    """One `jax.jit` of a user's function, with a hidden first argument and result for NNX state.

    The owner is passed to each call and never stored, so that it can be freed.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        options: dict[str, Any],
        is_method: bool,
        watched: Watched,
    ) -> None:
        name = watched.name

        def traced(state: lifting.State | None, /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
            owner, originals = _CALL.get()
            roots = [("self" if is_method else name, owner)]
            roots += [*named_leaves(args, "args"), *named_leaves(kwargs, "kwargs")]

            def run(owner: Any, args: Any, kwargs: Any) -> Any:
                return function(owner, *args, **kwargs) if is_method else function(*args, **kwargs)

            nodes, given = originals.nodes if originals else [], (args, kwargs)
            with watched.tracing((*given, [*map(type, nodes)]), editable(given, nodes)):
                if state is None or originals is None:
                    with unchanged(name, roots, []):
                        return run(owner, args, kwargs), None
                with unchanged(name, roots + originals.named_arguments(), nodes):
                    return originals.run_on_copies(state, run, args, kwargs)

        # jax.jit reads the signature to match argument numbers with names.
        parameters = list(inspect.signature(function).parameters.values())
        if is_method and parameters and parameters[0].kind != inspect.Parameter.VAR_POSITIONAL:
            del parameters[0]
        hidden = inspect.Parameter("_nnx_state", inspect.Parameter.POSITIONAL_ONLY)
        vars(traced)["__signature__"] = inspect.Signature([hidden, *parameters])
        traced.__name__ = traced.__qualname__ = name
        self._jitted = jax.jit(traced, **_shifted(options))

    def __call__(self, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (lifting.is_nnx(owner) or lifting.holds_nnx((args, kwargs))):
            return self._call(owner, None, None, args, kwargs)[0]
        with lifting.lifted(owner, args, kwargs) as (originals, state, args, kwargs):
            return originals.write_back(
                *self._call(originals.owner, originals, state, args, kwargs)
            )

    def _call(self, owner: Any, originals: Any, state: Any, args: Any, kwargs: Any) -> Any:
        token = _CALL.set((owner, originals))
        try:
            return self._jitted(state, *args, **kwargs)
        finally:
            _CALL.reset(token)


def _shifted(options: dict[str, Any]) -> dict[str, Any]:
    """The same options, for a function with one more argument in front and one more result."""
    options = dict(options)
    for name in ("static_argnums", "donate_argnums"):
        if (numbers := options.get(name)) is not None:
            numbers = numbers if hasattr(numbers, "__iter__") else [numbers]
            options[name] = tuple(operator.index(n) + int(n >= 0) for n in numbers)
    if isinstance(options.get("in_shardings"), tuple | list):
        options["in_shardings"] = (None, *options["in_shardings"])
    if "out_shardings" in options:
        options["out_shardings"] = (options["out_shardings"], None)
    return options


def _programs(function: Any, options: dict[str, Any], is_method: bool) -> Programs[_Jitted]:
    name = getattr(function, "__name__", type(function).__name__)
    return Programs(functools.partial(_Jitted, function, options, is_method), name, _FIX)
