"""Moving rows between lanes on a mesh with explicit axes, which is `jax.make_mesh`'s default."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax

F = TypeVar("F", bound=Callable[..., Any])


def on_any_mesh(function: F) -> F:
    """For use under `jit`. On explicit axes, XLA places the work and the results are replicated.

    JAX would ask for the sharding of every gather, and rows from any lane have no natural one.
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
