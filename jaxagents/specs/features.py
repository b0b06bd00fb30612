"""Turning a nest of values into one vector of floats for each step."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.arrays import as_real, to_jax
from jaxagents._core.errors import is_traced, mistake, named_leaves
from jaxagents._core.types import Array, PyTree
from jaxagents.specs import bounds
from jaxagents.specs.nests import batch_shape, beside, is_bounded, is_discrete, is_spec, named_specs

MAX_ONE_HOT_COLUMNS = 65_536


def spec_features(spec: PyTree, values: PyTree, *, one_hot: PyTree = None) -> jax.Array:
    """Joins a nest of values into one vector of floats for each row, as a network's input.

    The leaves go in pytree order. Bounded integer leaves are one-hot, element after element, except
    8-bit ones (pixels and bits). The rest are flattened and cast.

    Args:
        spec: A nest of specs.
        values: Nested like `spec`, with the same batch axes, or none, before each leaf's shape.
        one_hot: `True` or `False` for all integer and boolean leaves, or a nest like `spec` of
            `True`, `False` and `None` (the default rule). One entry may cover a whole subtree.

    Returns:
        `[..., F]` float32, or float64 under x64.

    Raises:
        ValueError: A leaf's one-hot has over 65,536 columns, or its value is outside its bounds.
            Under a trace, such a value gives NaN in all of that leaf's columns in that row.

    Examples:
        >>> import numpy as np
        >>> from jaxagents import specs
        >>> spec = specs.BoundedTensorSpec((), np.int32, 1, 3), specs.TensorSpec(())
        >>> specs.spec_features(spec, (np.array([1, 3]), np.array([0.5, 2.0]))).tolist()
        [[1.0, 0.0, 0.0, 0.5], [0.0, 0.0, 1.0, 2.0]]
    """
    if spec is None:
        raise TypeError(mistake("spec", "a nest of specs", None, "Describe each leaf with a spec."))
    leaves = [(path, leaf, as_real(value, path)) for path, leaf, value in beside(spec, values)]
    batch = batch_shape(leaves)
    columns = [
        _one_hot(leaf, x, len(batch), path) if chosen else _flat(x, len(batch))
        for (path, leaf, x), chosen in zip(leaves, _one_hot_flags(spec, one_hot), strict=True)
    ]
    return jnp.concatenate(columns, axis=-1) if columns else jnp.zeros((*batch, 0), float)


def plain_features(rows: PyTree) -> jax.Array:
    """Flattens and casts every `[N, ...]` leaf of some observations. It needs no spec."""
    leaves = [as_real(leaf, path) for path, leaf in named_leaves(rows, "observation")]
    return jnp.concatenate([_flat(x, 1) for x in leaves], axis=-1)


def _merge_inner_axes(x: Any, rank: int) -> Any:
    return x.reshape(*x.shape[:rank], math.prod(x.shape[rank:]))


def _flat(x: Array, rank: int) -> jax.Array:
    return to_jax(_merge_inner_axes(x, rank)).astype(bounds.canonical(float))


def _one_hot_flags(spec: PyTree, one_hot: PyTree) -> list[bool]:
    """Whether each spec, in pytree order, is one-hot."""
    structure: Any
    flags, structure = jax.tree.flatten(one_hot, is_leaf=lambda flag: flag is None)
    fix = "Give one flag, or nest the flags as the spec is nested."
    if not all(isinstance(flag, bool | np.bool_ | None) for flag in flags):
        raise TypeError(mistake("one_hot", "static True, False or None", one_hot, fix))
    try:
        subtrees = structure.flatten_up_to(spec)
    except ValueError as error:
        raise ValueError(mistake("one_hot", f"a nest like {spec}", one_hot, fix)) from error
    choices = []
    for flag, subtree in zip(flags, subtrees, strict=True):
        for _, leaf in named_specs(subtree):
            if flag is None:
                choices.append(is_bounded(leaf) and is_discrete(leaf) and leaf.dtype.itemsize > 1)
            else:  # A flag for a whole subtree skips its floats; `_one_hot` refuses a lone one.
                choices.append(bool(flag) and (is_spec(subtree) or bounds.is_whole(leaf.dtype)))
    return choices


def _one_hot(spec: Any, x: Array, rank: int, path: str) -> jax.Array:
    fix = "Pass one_hot=False for this leaf, or give it a bounded integer spec with fewer values."
    if not (spec.dtype == np.bool_ or (is_discrete(spec) and is_bounded(spec))):
        raise ValueError(mistake(path, "a bounded integer spec for a one-hot", spec, fix))
    dtype = bounds.canonical(spec.dtype)
    inner = x.shape[rank:]
    low, high = bounds.bounds_of(spec, spec.dtype, path)
    spans = np.broadcast_to(bounds.spans(low, high), inner).ravel()
    width = int(spans.sum(dtype=object)) + spans.size
    if width > MAX_ONE_HOT_COLUMNS:
        expected = f"a one-hot of at most {MAX_ONE_HOT_COLUMNS:,} columns"
        raise ValueError(mistake(path, expected, f"{width:,}", fix))

    allowed = bounds.within(spec, x, path)
    if not is_traced(x) and not allowed.all():
        expected = f"whole numbers from {bounds.show(low)} to {bounds.show(high)}"
        fix = "Correct the value or the spec's bounds."
        raise ValueError(mistake(path, expected, np.asarray(x)[~allowed][0], fix))

    # Column c is hot when element[c] of the row equals wanted[c].
    counts = spans.astype(np.int64) + 1
    element = np.repeat(np.arange(counts.size), counts)
    offsets = np.arange(width) - (np.cumsum(counts) - counts)[element]
    first = np.broadcast_to(bounds.widen(low), inner).ravel()
    wanted = first[element] + offsets.astype(first.dtype)
    reachable = wanted.astype(dtype) == wanted  # Without x64, some columns can never be hot.
    rows = to_jax(_merge_inner_axes(x, rank)).astype(dtype)
    if counts.size and np.all(counts == counts[0]):  # A broadcast is cheaper than a gather.
        table = wanted.astype(dtype).reshape(counts.size, -1)
        hot = _merge_inner_axes(rows[..., None] == bounds.with_rank(table, rank + 2), rank)
    else:
        hot = rows[..., element] == bounds.with_rank(wanted.astype(dtype), rank + 1)
    columns = (hot & bounds.with_rank(reachable, rank + 1)).astype(bounds.canonical(float))
    if not is_traced(x):
        return columns
    return jnp.where(_merge_inner_axes(allowed, rank).all(-1, keepdims=True), columns, jnp.nan)
