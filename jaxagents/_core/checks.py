"""Checking the shapes and structures of users' arrays against each other."""

from typing import Any

import jax
import numpy as np

from jaxagents._core.errors import mistake, named_leaves
from jaxagents._core.types import PyTree

STACK = "stack it: jax.tree.map(lambda *x: np.stack(x), *items)."


def check_leading(tree: PyTree, name: str, shape: tuple[int, ...], like: str) -> None:
    """Checks that every leaf starts with `shape`, which is that of the array named `like`."""
    for path, leaf in named_leaves(tree, name):
        if np.shape(leaf)[: len(shape)] != shape:
            fix = "Give every leaf the same leading axes."
            if any(map(_is_list, jax.tree.leaves(tree, is_leaf=_is_list))):
                fix = f"A list counts as a pytree. If it holds one item a step, {STACK}"
            elif np.shape(leaf) == ():
                fix = f"Give it those axes: jnp.full({shape}, x)."
            elif shape and np.shape(leaf)[: len(shape)] == (shape[0] + 1, *shape[1:]):
                fix = (
                    "If the extra row is a final observation, pass x[:-1] as the observation "
                    "and x[1:] as next_observation."
                )
            expected = f"a shape that starts with {shape}, like {like}"
            raise ValueError(mistake(path, expected, np.shape(leaf), fix))


def _is_list(node: Any) -> bool:
    return isinstance(node, list)


def check_shape(array: Any, name: str, shape: tuple[int, ...], like: str) -> None:
    """Checks that `array` has exactly `shape`, which is that of the array named `like`."""
    found = np.shape(array)
    if found != shape:
        fix = "Per-step arrays are never broadcast: give them one shape."
        if (*shape, 1) == found or (*found, 1) == shape:
            fix = "Drop the last axis of size 1 with `[..., 0]`."
        elif shape and len(found) > len(shape) and found[: len(shape)] == shape:
            fix = "For quantiles or an ensemble, map over that axis: jax.vmap(f, -1, -1)."
        raise ValueError(mistake(name, f"shape {shape}, like {like}", found, fix))


def same_structure(tree: PyTree, other: PyTree) -> bool:
    structure: Any = jax.tree.structure(tree)
    return structure == jax.tree.structure(other)


def check_like(
    tree: PyTree, name: str, example: PyTree, like: str, outer_rank: int = 0, dtypes: bool = True
) -> None:
    """Checks structure, dtypes, and shapes past `outer_rank` axes, against the example `like`."""
    structure: Any
    leaves, structure = jax.tree.flatten(tree)
    models, due_structure = jax.tree.flatten(example)
    if structure != due_structure:
        found, due = ({path for path, _ in named_leaves(t, "")} for t in (tree, example))
        if found == due:
            fix = "Use the same containers."
            raise ValueError(mistake(name, f"{due_structure}, like {like}", structure, fix))
        odd = [f"no {path}" for path in sorted(due - found)]
        odd += [f"an extra {path}" for path in sorted(found - due)]
        fix = "Give both the same fields."
        raise ValueError(mistake(name, f"the structure of {like}", " and ".join(odd), fix))
    for place, (leaf, model) in enumerate(zip(leaves, models, strict=True)):
        is_alike = leaf.dtype == model.dtype or not dtypes
        if not is_alike or leaf.shape[outer_rank:] != model.shape[outer_rank:]:
            path, _ = list(named_leaves(tree, name))[place]  # Naming every leaf would be slow.
            got, wanted = (f"{x.dtype}{list(x.shape[outer_rank:])}" for x in (leaf, model))
            raise ValueError(mistake(path, f"{wanted}, like {like}", got, "Cast or reshape it."))
