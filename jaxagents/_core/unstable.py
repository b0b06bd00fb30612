"""The calls that JAX does not promise to keep, each with the reason that it is needed.

None is looked up in a way that could fail before its first use. So if JAX drops one, that breaks
the feature that needs it, but neither `import jaxagents` nor a target on one device.
"""

import functools
import gc
import math
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from itertools import compress
from typing import Any

import jax
import numpy as np
from jax.experimental import io_callback  # Stable, in spite of its module.

from jaxagents._core.errors import is_traced
from jaxagents._core.types import PyTree

_HASH = 20  # What making a random number costs, in plain operations.
_constant = jax.jit(lambda: 0)
# Made at import, since a new context empties JAX's caches: all would be compiled a second time.
_VERSION = jax.make_user_context(None) if hasattr(jax, "make_user_context") else None


def current_trace() -> Any:
    """Equal to another such value only if both were taken under the same trace."""
    return _trace_reader()()


def is_tracing() -> bool:
    """Whether this runs under `jit`, `vmap` or the like, even if no argument is a tracer."""
    return current_trace() != _no_trace()


def is_compiling(*values: Any) -> bool:
    """Whether work on `values` is being traced, even if they are concrete and closed over.

    Unlike `is_tracing`, it is False for concrete values under an eager `vmap` or `grad`. It relies
    on a jitted constant coming back as a tracer while a program is compiled.
    """
    return is_traced(values) or is_traced(_constant())


def outside_any_trace() -> AbstractContextManager[Any]:
    """Within it, a jitted call runs at once and gives numbers, even under the user's `jit`."""
    return jax.core.eval_context()


@functools.cache
def _trace_reader() -> Callable[[], Any]:
    from jax.extend.core import get_opaque_trace_state

    return get_opaque_trace_state


@functools.cache
def _no_trace() -> Any:
    with outside_any_trace():
        return current_trace()


def traces_of(version: Hashable) -> AbstractContextManager[Any]:
    """Within it, JAX reuses only the traces that were made under the same `version`.

    Otherwise inner `jit`s and loops would keep the constants that they were first traced with.
    """
    if _VERSION is None:
        raise ImportError(f"This needs jax.make_user_context, which JAX {jax.__version__} lacks.")
    return _VERSION(version)


def forget_narrowed(array: np.ndarray) -> None:
    """Has JAX read a 64-bit array anew, after it was edited in place.

    JAX goes on using its 32-bit copy for as long as any program holds that. Usually this is only a
    program that was just replaced. If it is not, all must be compiled again.
    """
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype:
        return
    for forget in (gc.collect, jax.clear_caches):
        with outside_any_trace(), np.errstate(over="ignore"):
            if np.asarray(jax.device_put(array)).tobytes() == array.astype(dtype).tobytes():
                return
        forget()


def in_shard_map() -> bool:
    """Whether this code is being traced inside a `shard_map`."""
    return bool(jax.sharding.get_abstract_mesh().manual_axes)


def varying_axes(x: Any) -> frozenset[Any]:
    """The axes of a `shard_map` over which `x` may differ. A loop must not change its carry's."""
    aval = x if isinstance(x, jax.ShapeDtypeStruct) else jax.typeof(x)
    return aval.manual_axis_type.varying


def vary(x: Any, axes: frozenset[Any]) -> Any:
    """`x`, with a type that varies over these `axes` too."""
    missing = tuple(axes - varying_axes(x))
    return jax.lax.pcast(x, missing, to="varying") if missing else x


def vary_alike(tree: PyTree) -> PyTree:
    """Under `shard_map`, makes each leaf vary over all the devices that any does."""
    if not in_shard_map():
        return tree
    axes = frozenset().union(*map(varying_axes, jax.tree.leaves(tree)))
    return jax.tree.map(lambda x: vary(x, axes), tree)


def has_vmap_rules() -> bool:
    """Whether `with_vmap_rule` works. The targets ask, since they can do without."""
    return hasattr(getattr(jax, "custom_batching", None), "custom_vmap")


def with_vmap_rule(function: Callable[..., Any], rule: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, in whose place `vmap` calls `rule(size, which_are_mapped, *args)`.

    A mapped loop selects over its whole carry at every step, which a rule can avoid.
    """
    mappable = jax.custom_batching.custom_vmap(function)
    mappable.def_vmap(rule)
    return mappable


def mapped_in_turn(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which `vmap` calls in a loop, for one item after another."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        return jax.custom_batching.sequential_vmap(function)(*args)

    return call


def refuse_vmap(tree: PyTree, message: str) -> PyTree:
    """`tree` as it is, or a `ValueError` if it is mapped, even by a `vmap` around a `jit`."""

    def rule(_: int, mapped: list[PyTree], tree: PyTree) -> tuple[PyTree, PyTree]:
        if any(jax.tree.leaves(mapped)):
            raise ValueError(message)
        return tree, mapped[0]

    return with_vmap_rule(lambda tree: tree, rule)(tree)


def philox_bits(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Random uint32s straight from XLA, since JAX's own Philox keys fail in `shard_map`."""

    @mapped_in_turn  # Its own batching rule would ignore all seeds but the first.
    def bits(seed: jax.Array) -> jax.Array:
        philox = jax.lax.RandomAlgorithm.RNG_PHILOX
        return vary_alike((jax.lax.rng_bit_generator(seed, shape, np.uint32, philox)[1], seed))[0]

    return bits(jax.numpy.resize(jax.random.key_data(key), (4,)))


def without_closure(function: Callable[..., Any], *args: Any) -> tuple[Callable[..., Any], Any]:
    """`(pure, constants)`, where `pure(*args, *constants)` is `function(*args)`, for arrays.

    `jax.closure_convert` would leave behind the constants that have no gradient, such as keys.
    """
    program, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    count = len(args)

    def pure(*values: Any) -> PyTree:
        leaves = jax.core.eval_jaxpr(program.jaxpr, values[count:], *values[:count])
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)

    return pure, program.consts


def work_of(jaxpr: Any) -> int:
    """Roughly how many numbers a program computes. A loop of unknown length counts once.

    XLA's own estimate would need the program to be lowered first.
    """
    from jax.extend.core import jaxprs_in_params

    total = 0
    for equation in jaxpr.eqns:
        inner = sum(map(work_of, jaxprs_in_params(equation.params)))
        sizes = sum(math.prod(getattr(x.aval, "shape", ())) for x in equation.outvars)
        weight = _HASH if equation.primitive.name.startswith("random_") else 1
        total += inner * equation.params.get("length", 1) if inner else weight * sizes
    return total


def depends(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """For each leaf of the result, whether it is computed from the arguments. Nothing is run.

    JAX has no public way to ask, so this follows the variables of the traced program.
    """

    def reached(program: Any, inputs: list[bool]) -> list[bool]:
        found = set(map(id, compress(program.invars, inputs)))
        for equation in program.eqns:
            given = [id(x) in found for x in equation.invars]
            outputs = [any(given)] * len(equation.outvars)
            if equation.primitive.name == "jit":
                outputs = reached(equation.params["jaxpr"].jaxpr, given)
            found.update(map(id, compress(equation.outvars, outputs)))
        return [id(x) in found for x in program.outvars]

    program, shapes = jax.make_jaxpr(function, return_shape=True)(*args)
    flags = reached(program.jaxpr, [True] * len(program.jaxpr.invars))
    return jax.tree.unflatten(jax.tree.structure(shapes), flags)


def call_host(answer: Callable[[bytes], bytes], request: jax.Array, size: int) -> jax.Array:
    """The `size` bytes of `answer(request)`, from compiled code. The call is never dropped."""
    shape = jax.ShapeDtypeStruct((size,), np.uint8)

    def by_copy(request: jax.Array) -> jax.Array:
        def callback(*parts: jax.Array) -> np.ndarray:
            return np.frombuffer(answer(b"".join([x.tobytes() for x in parts])), np.uint8)

        # JAX has a large argument copied by another of XLA's threads, all of which may be waiting.
        parts = jax.numpy.array_split(request, len(request) // 2**16 + 1)
        return io_callback(callback, shape, *parts)

    # Some twenty times as quick, but for a program on one CPU device alone.
    def in_place(request: jax.Array) -> jax.Array:
        from jax.experimental.buffer_callback import buffer_callback

        def callback(_: Any, reply: Any, request: Any) -> None:
            reply.__array__().data[:] = answer(request.__array__().tobytes())

        return buffer_callback(callback, shape, has_side_effect=True)(request)

    if jax.local_device_count() > 1:  # A trace cannot tell how many of them its program will use.
        return by_copy(request)
    return jax.lax.platform_dependent(request, cpu=in_place, default=by_copy)


def refusing_jax() -> AbstractContextManager[Any]:
    """Within it, running JAX is an error. In a callback it might wait for its caller for ever."""
    return jax.no_execution(True)


def wait_for_programs() -> None:
    """Lets this thread's compiled programs make the calls to the host that they still have to."""
    try:
        jax.effects_barrier()
    except jax.errors.JaxRuntimeError:
        # The program's results raise this error. JAX would repeat it at every wait, and at exit,
        # until another program with a callback has run.
        with outside_any_trace():
            jax.jit(lambda: jax.debug.callback(lambda: None))()
