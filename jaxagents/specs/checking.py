"""Checking a nest of values against its spec: on the host with reasons, or under a trace."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.arrays import to_numpy
from jaxagents._core.errors import is_traced, mistake, require_concrete
from jaxagents._core.types import PyTree
from jaxagents.specs import bounds
from jaxagents.specs.nests import batch_shape, is_bounded, map_beside, named_specs


def validate(spec: PyTree, values: PyTree) -> None:
    """Checks values against their specs, and says what is wrong. Host only; see `contains`.

    A NumPy array must have the spec's dtype, and a JAX array its canonical form. Python numbers and
    lists have no dtype: they must fit, and a float is never an integer. An unknown dimension
    matches any size. A NaN is outside any bounds.

    Args:
        spec: A nest of specs.
        values: Nested like `spec`, with the same batch axes, or none, before each leaf's shape.

    Raises:
        ValueError: It lists every leaf that is at fault.

    Examples:
        >>> import numpy as np
        >>> from jaxagents import specs
        >>> spec = {"gear": specs.BoundedArraySpec((), np.int32, 1, 5)}
        >>> specs.validate(spec, {"gear": np.array([2, 7], np.int32)})
        Traceback (most recent call last):
        ValueError: The values don't fit the spec:
          values['gear']: expected a value from 1 to 5, found 7 at [1] (1 of 2 are outside).
    """
    require_concrete(values, "specs.validate", "Use specs.contains.")
    faults, leaves = _inspect(spec, values)
    for path, leaf, array in leaves:
        inside = np.asarray(bounds.within(leaf, array, path))
        if not inside.all():
            faults.append(_outside_message(path, leaf, np.asarray(array), inside))
    if faults:
        raise ValueError("\n  ".join(["The values don't fit the spec:", *faults]))


def contains(spec: PyTree, values: PyTree) -> jax.Array:
    """Whether `validate` would pass, as one traceable boolean. `vmap` it to judge each row.

    Args:
        spec: A nest of specs.
        values: Nested like `spec`, with the same batch axes, or none, before each leaf's shape.

    Examples:
        >>> import jax
        >>> import numpy as np
        >>> from jaxagents import specs
        >>> actions = specs.BoundedTensorSpec((), np.int32, 0, 2)
        >>> jax.vmap(specs.contains, (None, 0))(actions, np.array([0, 2, 3], np.int32)).tolist()
        [True, True, False]
    """
    faults, leaves = _inspect(spec, values)
    verdicts = (bounds.within(leaf, array, path).all() for path, leaf, array in leaves)
    return functools.reduce(jnp.logical_and, verdicts, jnp.asarray(not faults))


def _inspect(spec: PyTree, values: PyTree) -> tuple[list[str], list[tuple[str, Any, Any]]]:
    """The faults of structure, shape and dtype, and the leaves that have none."""
    named_specs(spec)
    faults: list[str] = []
    faultless = []
    well_shaped: list[tuple[str, Any, Any]] = []  # The first of these sets the batch axes.

    def visit(path: str, leaf: Any, value: Any) -> None:
        before = len(faults)
        array = _as_numbers(value, leaf)
        if array is None:
            faults.append(mistake(path, f"an array of {leaf.dtype}", f"{value!r:.60}"))
            return
        try:
            batch_shape([*well_shaped[:1], (path, leaf, array)])
            well_shaped.append((path, leaf, array))
        except ValueError as error:
            faults.append(str(error))
        dtype = bounds.expected_dtype(leaf, array)
        if not hasattr(value, "dtype") or getattr(value, "weak_type", False):  # Python numbers.
            fits = array.size == 0 or _kind(array.dtype) <= _kind(dtype)
        else:
            fits = array.dtype == dtype
        if not fits:
            faults.append(mistake(path, f"dtype {dtype}", array.dtype, "Cast it with `astype`."))
        if len(faults) == before:
            faultless.append((path, leaf, array))

    map_beside(visit, spec, values, report=lambda error: faults.append(str(error)))
    return faults, faultless


def _as_numbers(value: Any, spec: Any) -> Any:
    """`value` as an array that keeps its 64 bits, or `None` if it does not hold numbers."""
    try:
        traced = isinstance(value, jax.Array) or is_traced(value)
        array = jnp.asarray(value) if traced else to_numpy(value, "values")
    except (TypeError, ValueError):  # A ragged list, a mapping, or a container of tracers.
        return None
    if array.dtype == np.float64 and spec.dtype == np.uint64 and isinstance(value, list | tuple):
        items = np.array(value, object)  # NumPy rounds a mix of small and huge ints.
        if all(isinstance(item, int) and item >= 0 for item in items.flat):
            return items.astype(np.uint64)
    return array if jnp.issubdtype(array.dtype, jnp.number) or array.dtype == np.bool_ else None


def _kind(dtype: np.dtype) -> int:
    """0 for whole numbers, 1 for real and 2 for complex. A lower kind fits a higher one."""
    return 0 if bounds.is_whole(dtype) else 1 if jnp.issubdtype(dtype, jnp.floating) else 2


def _outside_message(path: str, spec: Any, array: np.ndarray, inside: np.ndarray) -> str:
    index = np.unravel_index(np.argmin(inside), inside.shape)
    expected = f"a value that fits {spec.dtype}"
    if is_bounded(spec):
        low, high = (np.broadcast_to(x, array.shape)[index] for x in (spec.minimum, spec.maximum))
        expected = f"a value from {low!s} to {high!s}"
    found = str(array[index])
    if index:
        count = inside.size - np.count_nonzero(inside)
        found += f" at {list(map(int, index))} ({count} of {inside.size} are outside)"
    return mistake(path, expected, found)
