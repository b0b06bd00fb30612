"""Walking nests of specs, alone or beside the values that they describe."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxagents._core.arrays import as_array
from jaxagents._core.errors import mistake, named_leaves
from jaxagents._core.pytrees import one_level
from jaxagents._core.types import PyTree
from jaxagents.specs.classes import Shape, Shaped, ShapeLike, Spec, as_shape, shapes_agree

OuterDims = ShapeLike | None


def is_spec(value: object) -> bool:
    """Whether `value` is one spec of either family. Pass it to `jax.tree` as `is_leaf`."""
    return isinstance(value, Spec)


def not_a_spec(path: str, value: Any) -> str:
    """Words the error for a leaf that should have been a spec."""
    fix = "Build one, or convert with specs.from_gymnasium, from_gymnax or from_dm_env."
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        fix += " To copy another library's spec, use specs.BoundedTensorSpec.from_spec."
    return mistake(path, "an ArraySpec or a TensorSpec", type(value).__name__, fix)


def named_specs(
    specs: PyTree, name: str = "spec", error: type = TypeError
) -> list[tuple[str, Any]]:
    """Every spec with its path, in pytree order. Any other leaf raises `error`."""
    leaves = list(named_leaves(specs, name, is_spec))
    for path, leaf in leaves:
        if not is_spec(leaf):
            raise error(not_a_spec(path, leaf))
    return leaves


def map_named(function: Callable[[str, Any], Any], specs: PyTree) -> PyTree:
    """Replaces each spec with `function(path, spec)`, called in pytree order."""
    results = [function(path, spec) for path, spec in named_specs(specs)]
    return jax.tree.unflatten(jax.tree.structure(specs, is_leaf=is_spec), results)


def at_path(path: str, build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `build`, and puts `path` before the message of any ValueError or TypeError."""
    try:
        return build(*args, **kwargs)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    except TypeError as error:
        raise TypeError(f"{path}: {error}") from error


def map_specs(function: Callable[..., Any], specs: PyTree, *rest: PyTree) -> PyTree:
    """`jax.tree.map` with specs as the leaves. Plain `jax.tree.map` passes them by.

    Args:
        function: Called with each spec, and with what each of `rest` holds in its place.
        specs: A nest of specs.
        *rest: More pytrees, nested like `specs`.

    Raises:
        TypeError: A leaf of `specs` is no spec.

    Examples:
        >>> from jaxagents import specs
        >>> nest = {"image": specs.TensorSpec((8, 8)), "speed": specs.TensorSpec(())}
        >>> specs.map_specs(lambda spec: spec.shape, nest)
        {'image': (8, 8), 'speed': ()}
    """
    named_specs(specs, "specs")
    return jax.tree.map(function, specs, *rest, is_leaf=is_spec)


def _raise(error: Exception) -> None:
    raise error


def map_beside(
    function: Callable[[str, Any, Any], Any],
    spec: PyTree,
    values: PyTree,
    name: str = "values",
    report: Callable[[Exception], None] = _raise,
    kind: type = Spec,
    optional: bool = False,
) -> PyTree:
    """Replaces each value with `function(path, spec, value)`, called in the spec's pytree order.

    Whatever sits at a spec's place is one value, even a list. A difference in structure, or a
    leaf that is no spec, goes to `report`; if that returns, the walk carries on over the rest.
    With `optional`, a None in place of a container stands for a None at each of its specs.
    """
    if isinstance(spec, kind):
        return function(name, spec, values)
    if is_spec(spec) or jax.tree_util.all_leaves([spec]):
        report(TypeError(mistake(f"the spec of {name}", f"a {kind.__name__}", type(spec).__name__)))
        return values
    if optional and values is None:
        values = map_specs(lambda _: None, spec)
    fix = "Nest the values as the spec is nested."
    # Types are compared by name, since a spec file gives a namedtuple back as a new class.
    both_mappings = isinstance(spec, Mapping) and isinstance(values, Mapping)
    if not (both_mappings or type(spec).__name__ == type(values).__name__):
        report(TypeError(mistake(name, f"a {type(spec).__name__}", type(values).__name__, fix)))
        return values
    pairs, structure = one_level(values)
    found = {str(key): child for key, child in pairs}
    expected = {str(key): child for key, child in one_level(spec)[0]}
    for key in found:
        if key not in expected:
            report(ValueError(mistake(name + key, "nothing", "a value with no spec", fix)))
    for key, child in expected.items():
        if key in found:
            found[key] = map_beside(function, child, found[key], name + key, report, kind, optional)
        else:
            report(ValueError(mistake(name + key, child, "nothing", fix)))
    return structure.unflatten(found.values())


def beside(
    spec: PyTree, values: PyTree, name: str = "values", report: Callable[[Exception], None] = _raise
) -> list[tuple[str, Any, Any]]:
    """Every (path, spec, value), in the spec's pytree order."""
    leaves: list[tuple[str, Any, Any]] = []
    map_beside(lambda *leaf: leaves.append(leaf), spec, values, name, report)
    return leaves


def outer_rank(spec: PyTree, values: PyTree) -> int:
    """How many batch axes the values have before the shapes of their specs.

    Args:
        spec: A nest of specs.
        values: Nested like `spec`.

    Raises:
        ValueError: A leaf does not end in its spec's shape, or the leaves' batch axes differ.

    Examples:
        >>> import numpy as np
        >>> from jaxagents import specs
        >>> specs.outer_rank(specs.TensorSpec((4,)), np.zeros((10, 2, 4)))
        2
    """
    leaves = [
        (path, leaf, value if hasattr(value, "shape") else as_array(value, path))
        for path, leaf, value in beside(spec, values)
    ]
    return len(batch_shape(leaves))


def batch_shape(leaves: Iterable[tuple[str, Spec, Shaped]]) -> tuple[int, ...]:
    """The axes before the spec's own, which every (path, spec, array) must share; `()` if none."""
    first, batch = None, ()
    for path, spec, array in leaves:
        shape, rank = tuple(array.shape), len(array.shape) - len(spec.shape)
        if rank < 0 or not shapes_agree(spec.shape, shape[rank:]):
            expected = f"shape {spec.shape} after any batch axes"
            raise ValueError(mistake(path, expected, shape, "Reshape it, or correct the spec."))
        if first is None:
            first, batch = path, shape[:rank]
        elif shape[:rank] != batch:
            fix = "Give every leaf the same leading axes."
            raise ValueError(mistake(path, f"batch axes {batch}, like {first}", shape[:rank], fix))
    return batch


def as_outer_dims(outer_dims: OuterDims) -> Shape:
    """`as_shape`, with `None` for no axes."""
    return () if outer_dims is None else as_shape(outer_dims, "outer_dims")


def array_shape(spec: Shaped, outer_dims: Shape, name: str) -> tuple[int, ...]:
    """`outer_dims + spec.shape`, for making an array. An unknown dimension is refused."""
    shape = outer_dims + spec.shape
    if None in shape:
        fix = "Fill in the unknown ones, as in `spec.replace(shape=...)`."
        raise ValueError(mistake(name, "known dimensions to make an array", shape, fix))
    return shape


def is_bounded(spec: object) -> bool:
    """Whether `spec` is one spec with both bounds. Another library's spec counts too."""
    return all(hasattr(spec, field) for field in ("shape", "dtype", "minimum", "maximum"))


def _has_dtype(spec: Shaped, kind: type) -> bool:
    if not hasattr(spec, "dtype"):
        fix = "For a nest, use specs.map_specs."
        raise TypeError(mistake("spec", "one spec", type(spec).__name__, fix))
    return bool(jnp.issubdtype(spec.dtype, kind))


def is_discrete(spec: Shaped) -> bool:
    """Whether one `spec` holds integers. Booleans don't count."""
    return _has_dtype(spec, jnp.integer)


def is_continuous(spec: Shaped) -> bool:
    """Whether one `spec` holds real floats. Complex numbers don't count."""
    return _has_dtype(spec, jnp.floating)


def check_bounded(spec: Any) -> None:
    """Guards the functions that take one bounded spec."""
    if not (is_spec(spec) and is_bounded(spec)):
        raise TypeError(mistake("spec", "one bounded spec", spec, "Use sample_spec_nest."))
