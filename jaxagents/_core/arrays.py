"""Turning users' values into arrays, and checking their shapes, without losing anything."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.errors import PyTree, is_traced, mistake, named_leaves

Array = jax.Array | np.ndarray
STACK = "stack it: jax.tree.map(lambda *x: np.stack(x), *items)."


def namespace(*arrays: Any) -> Any:
    """`jax.numpy` if any of these is a JAX array, otherwise `numpy`."""
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np


def is_masked(value: Any) -> bool:
    """Whether `value` is a NumPy masked array that hides any entry."""
    return isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value)


def as_array(value: Any, name: str) -> Array:
    """Returns a JAX array as it is, and anything else as NumPy in JAX's canonical dtype.

    JAX narrows 64-bit values without a word while x64 is off. This refuses those that don't fit.
    """
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, list | tuple) and any(
        isinstance(item, jax.core.Tracer) for item in jax.tree.leaves(value)
    ):
        return jnp.asarray(value)
    if any(map(is_masked, value if isinstance(value, list | tuple) else [value])):
        fix = "Pass x.filled(0), and mark padding with `valid`."
        raise ValueError(mistake(name, "every value", "a masked array with missing ones", fix))
    wide = np.asarray(value)
    if not (jnp.issubdtype(wide.dtype, jnp.number) or wide.dtype == bool):
        found = f"{type(value).__name__} of dtype {wide.dtype}"
        raise TypeError(mistake(name, "numbers", found, "Encode it as numbers, or leave it out."))
    dtype = jax.dtypes.canonicalize_dtype(wide.dtype.newbyteorder("="))
    if dtype == wide.dtype:
        return wide
    with np.errstate(over="ignore"):
        narrow = wide.astype(dtype)
    lost = narrow != wide if dtype.kind in "iu" else np.isinf(narrow) & np.isfinite(wide)
    if lost.any():
        fix = "Rescale it, or turn on 64 bits: jax.config.update('jax_enable_x64', True)."
        raise ValueError(mistake(name, f"values that fit {dtype}", wide[lost][0], fix))
    return narrow


def as_real(value: Any, name: str) -> Array:
    """`as_array`, refusing the complex numbers that a cast to floats would halve."""
    array = as_array(value, name)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        fix = "Split complex numbers into their real and imaginary parts."
        raise TypeError(mistake(name, "real numbers", array.dtype, fix))
    return array


def as_arrays(tree: PyTree, name: str) -> PyTree:
    """`as_array` on every leaf."""
    if all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree)):
        return tree
    leaves = [as_array(leaf, path) for path, leaf in named_leaves(tree, name)]
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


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


def sum_dtype(*arrays: Any) -> np.dtype:
    """The float type to add these up in: float32, unless one of them is float64."""
    wide = any(
        array.dtype == np.float64 and not getattr(array, "weak_type", False) for array in arrays
    )
    return np.dtype(np.float64 if wide else np.float32)


def as_fraction(value: Any, name: str, valid: Any = None) -> Any:
    """Checks that a discount or the like lies in [0, 1], wherever it is concrete and `valid`."""
    return as_bounded(value, name, 0, 1, "Use a value such as 0.99.", valid)


def as_bounded(value: Any, name: str, low: float, high: float, fix: str, valid: Any = None) -> Any:
    """Checks that `value` lies in `[low, high]`, wherever it is concrete and `valid`."""
    if isinstance(value, int | float) and low <= value <= high:
        return float(value)
    array = as_real(value, name)
    if not isinstance(array, jax.core.Tracer):
        numbers = np.asarray(array)
        wrong = (numbers < low) | (numbers > high)
        if not numbers.ndim:  # In an array, a NaN may be padding.
            wrong |= numbers != numbers
        if valid is not None and np.shape(valid) == numbers.shape and not is_traced(valid):
            wrong &= np.asarray(valid)
        if wrong.any():
            raise ValueError(mistake(name, f"a number in [{low}, {high}]", numbers[wrong][0], fix))
    return array


def same_structure(tree: PyTree, other: PyTree) -> bool:
    structure: Any = jax.tree.structure(tree)
    return structure == jax.tree.structure(other)


def check_like(tree: PyTree, name: str, example: PyTree, like: str, outer_rank: int = 0) -> None:
    """Checks structure, dtypes, and shapes past `outer_rank` axes, against the example `like`."""
    if not same_structure(tree, example):
        found, due = ({path for path, _ in named_leaves(t, "")} for t in (tree, example))
        if found == due:
            found, due = (jax.tree.structure(t) for t in (tree, example))
            raise ValueError(
                mistake(name, f"{due}, like {like}", found, "Use the same containers.")
            )
        odd = [f"no {path}" for path in sorted(due - found)]
        odd += [f"an extra {path}" for path in sorted(found - due)]
        fix = "Give both the same fields."
        raise ValueError(mistake(name, f"the structure of {like}", " and ".join(odd), fix))
    for (path, leaf), model in zip(named_leaves(tree, name), jax.tree.leaves(example), strict=True):
        if (leaf.dtype, leaf.shape[outer_rank:]) != (model.dtype, model.shape[outer_rank:]):
            got, wanted = (f"{x.dtype}{list(x.shape[outer_rank:])}" for x in (leaf, model))
            raise ValueError(mistake(path, f"{wanted}, like {like}", got, "Cast or reshape it."))
