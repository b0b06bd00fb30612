"""Flags given as numbers. One that is neither 0 nor 1 is refused or, if it is traced, gives NaN.

Where a result cannot hold a NaN, a traced one is refused too, at the cost of a host callback.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.arrays import as_array
from jaxagents._core.errors import fail_if, is_traced, mistake
from jaxagents._core.types import Array, PyTree

_EXPECTED, _FIX = "booleans, or 0 and 1", "Pass flags, not discounts or counts."


def as_flags(value: Any, name: str) -> Array:
    """Returns booleans. Traced numbers cannot be checked here: pass them to `not_flags` too."""
    flags = as_array(value, name)
    if flags.dtype == bool:
        return flags
    if not is_traced(flags):
        numbers = np.asarray(flags)
        others = numbers[(numbers != 0) & (numbers != 1)]
        if others.size:
            raise ValueError(mistake(name, _EXPECTED, others[0], _FIX))
    return flags != 0


def not_flags(*values: Any) -> jax.Array | None:
    """Marks where a traced flag is neither 0 nor 1. None if all are boolean or concrete."""
    traced = [jnp.asarray(value) for value in values if is_traced(value)]
    wrong = [(x != 0) & (x != 1) for x in traced if x.dtype != bool]
    return functools.reduce(jnp.logical_or, wrong) if wrong else None


def checked_flags(value: Any, name: str, fix: str = _FIX) -> Array:
    """`as_flags`, which also refuses traced numbers, from compiled code. Booleans cost nothing."""
    flags = as_flags(value, name)
    if (wrong := not_flags(value)) is not None:
        count = wrong.sum()
        fail_if(count > 0, lambda n: mistake(name, _EXPECTED, f"{n} other numbers", fix), count)
    return flags


def holds_nan(x: Any) -> bool:
    """Whether the dtype of `x` has a NaN."""
    return jnp.issubdtype(jnp.result_type(x), jnp.inexact)


def spoil(wrong: jax.Array | None, tree: PyTree) -> PyTree:
    """Puts NaN in the `wrong` rows of each float leaf. It multiplies, to spoil gradients too."""
    if wrong is None:
        return tree

    def leaf(x: Any) -> Any:
        if not holds_nan(x):
            return x
        leads = jnp.shape(x)[: wrong.ndim] == wrong.shape
        rows = wrong if leads else wrong.any()
        factor = jnp.where(rows, jnp.nan, 1).astype(jnp.result_type(x))
        factor = factor.reshape(rows.shape + (1,) * (jnp.ndim(x) - rows.ndim))
        return x * factor + (factor - 1)  # XLA drops a product's NaN where `x` was a False.

    return jax.tree.map(leaf, tree)
