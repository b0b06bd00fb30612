"""Code that runs well wherever it is compiled: on a CPU, an accelerator or a mesh of them."""

import functools
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

import jax

from jaxagents._core.errors import check_choice
from jaxagents._core.types import PyTree
from jaxagents._core.unstable import in_shard_map, vary, varying_axes

Method = Literal["auto", "sequential", "parallel"]
T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


def check_method(method: Method) -> None:
    check_choice(method, "method", Method)


def dispatch(
    method: Method, sequential: Callable[..., T], parallel: Callable[..., T], *args: Any
) -> T:
    """Calls `sequential`, which suits CPUs, or `parallel`. `"auto"` goes by the platform."""
    if method == "auto":
        return jax.lax.platform_dependent(*args, cpu=sequential, default=parallel)
    return sequential(*args) if method == "sequential" else parallel(*args)


def on_any_mesh(function: F) -> F:
    """Lets a function under `jit` move rows between lanes on a mesh with explicit axes.

    On such a mesh, which is `jax.make_mesh`'s default, JAX asks for the sharding of every gather.
    Rows from any lane have no natural one, so XLA places the work and the results are replicated.
    """

    @functools.wraps(function)
    def wrapped(*args: Any) -> Any:
        leaves, structure = jax.tree.flatten(args)
        arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array)}
        meshes = [jax.typeof(x).sharding.mesh for x in arrays.values()]
        mesh = next((each for each in meshes if each.explicit_axes), None)
        if mesh is None:
            return function(*args)

        def call(arrays: dict[int, jax.Array]) -> Any:
            given = [arrays.get(i, x) for i, x in enumerate(leaves)]
            return function(*jax.tree.unflatten(structure, given))

        placed = jax.sharding.auto_axes(call, axes=mesh.explicit_axes, out_sharding=jax.P())
        with jax.sharding.use_abstract_mesh(mesh):
            return placed(arrays)

    return cast(F, wrapped)


def read_row(x: jax.Array, index: jax.Array, axis: int = 0) -> jax.Array:
    """`x[index]`. An unsigned index spares the test for a negative one."""
    return jax.lax.dynamic_index_in_dim(x, index, axis, keepdims=False)


def write_row(x: jax.Array, index: jax.Array, row: jax.Array, axis: int = 0) -> jax.Array:
    """`x.at[index].set(row)`, in the form that XLA does in place."""
    return jax.lax.dynamic_update_index_in_dim(x, row, index, axis)


def scan(step: Callable[..., Any], carry: PyTree, rows: PyTree) -> tuple[PyTree, PyTree]:
    """`lax.scan`, which under `shard_map` also takes a carry that starts equal on all devices."""
    while in_shard_map():
        later = jax.eval_shape(lambda c, xs: step(c, jax.tree.map(first_row, xs))[0], carry, rows)
        leaves = jax.tree.leaves(carry)
        due = [varying_axes(x) for x in jax.tree.leaves(later)]
        if all(axes <= varying_axes(x) for x, axes in zip(leaves, due, strict=True)):
            break
        carry = jax.tree.unflatten(jax.tree.structure(carry), map(vary, leaves, due))
    return jax.lax.scan(step, carry, rows)


def first_row(x: jax.Array) -> jax.Array:
    """`x[0]`, or zeros of its shape if there are no rows."""
    return x[0] if len(x) else jax.numpy.zeros_like(x, shape=x.shape[1:])
