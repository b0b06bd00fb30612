"""Specs to and from Gymnasium spaces, gymnax spaces and dm_env specs.

Every `from_` function gives tensor specs, the family that keeps an infinite bound infinite.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxagents._core.errors import mistake, named_leaves
from jaxagents._core.optional import import_optional
from jaxagents._core.types import PyTree
from jaxagents.specs import bounds
from jaxagents.specs.classes import ArraySpec, BoundedTensorSpec, TensorSpec
from jaxagents.specs.nests import array_shape, at_path, is_bounded, is_discrete, is_spec, map_named

if TYPE_CHECKING:
    import gymnasium
    from gymnax.environments.spaces import Space as GymnaxSpace


def from_gymnasium(space: "gymnasium.Space[Any]") -> PyTree:
    """A Gymnasium space as a nest of bounded tensor specs, which keep infinite bounds.

    Args:
        space: A Box, Discrete, MultiDiscrete or MultiBinary, or a Dict or Tuple of them.

    Raises:
        TypeError: A part, such as a Text, Graph or Sequence, has no spec. The error has its path.
    """
    spaces = import_optional("gymnasium.spaces", "specs.from_gymnasium")

    def convert(leaf: Any) -> TensorSpec:
        if isinstance(leaf, spaces.Box):
            return _bounded(leaf.shape, leaf.dtype, leaf.low, leaf.high)
        if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
            counts = leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec
            last = np.asarray(leaf.start).astype(object) + np.asarray(counts).astype(object) - 1
            return _bounded(leaf.shape, leaf.dtype, leaf.start, last)
        if isinstance(leaf, spaces.MultiBinary):
            return _bounded(leaf.shape, leaf.dtype, 0, 1)
        raise _cannot_convert(
            "a Gymnasium Box, Discrete, MultiDiscrete, MultiBinary, Dict or Tuple", leaf
        )

    return _from_spaces(space, spaces, convert)


def to_gymnasium(spec: PyTree) -> Any:
    """A nest of specs as a Gymnasium space.

    Bounded integers give Discrete if scalar, and otherwise MultiDiscrete; but 8-bit arrays give
    MultiBinary (int8 from 0 to 1) or Box (pixels). Everything else gives Box. So an integer Box can
    come back as the Discrete or MultiDiscrete of the same values. A Discrete that is not int64
    needs Gymnasium 1.2.2 or later.

    Args:
        spec: Specs with known dimensions, in dicts, tuples and lists. Lists and named tuples become
            Tuple, and names are lost.
    """
    spaces = import_optional("gymnasium.spaces", "specs.to_gymnasium")

    def convert(leaf: Any) -> Any:
        shape, dtype, low, high = _as_box(leaf)
        if dtype.kind not in "biuf":
            raise _cannot_convert("a real dtype that NumPy has", dtype)
        if _suits_discrete_space(leaf) and shape == ():
            options = {} if dtype == np.int64 else {"dtype": dtype}
            return spaces.Discrete(int(high) - int(low) + 1, start=int(low), **options)
        low, high = (np.broadcast_to(x, shape).copy() for x in (low, high))
        if _suits_discrete_space(leaf) and dtype.itemsize > 1:
            return spaces.MultiDiscrete(high - low + 1, dtype, start=low)
        if dtype == np.int8 and low.size and np.all(low == 0) and np.all(high == 1):
            return spaces.MultiBinary(shape[0] if len(shape) == 1 else shape)
        return spaces.Box(low, high, shape, dtype)

    return _to_spaces(spec, spaces, convert, "spec")


def from_gymnax(space: "GymnaxSpace") -> PyTree:
    """A gymnax space as a nest of bounded tensor specs.

    Args:
        space: A Box or Discrete, or a Dict or Tuple of them. The bounds must not be traced.
    """
    spaces = import_optional("gymnax.environments.spaces", "specs.from_gymnax")

    def convert(leaf: Any) -> TensorSpec:
        if isinstance(leaf, spaces.Box):
            return _bounded(leaf.shape, leaf.dtype, leaf.low, leaf.high)
        if isinstance(leaf, spaces.Discrete):
            count = bounds.exact(leaf.n, np.dtype(np.int64), "n")
            return _bounded((), leaf.dtype, 0, count - 1)
        raise _cannot_convert("a gymnax Box, Discrete, Dict or Tuple", leaf)

    return _from_spaces(space, spaces, convert)


def to_gymnax(spec: PyTree) -> Any:
    """A nest of specs as a gymnax space, in canonical dtypes.

    A scalar int32 or int64 that counts from 0 gives Discrete, and everything else Box.

    Args:
        spec: Specs with known dimensions, in dicts, tuples and lists.
    """
    spaces = import_optional("gymnax.environments.spaces", "specs.to_gymnax")

    def convert(leaf: Any) -> Any:
        shape, dtype, low, high = _as_box(leaf, bounds.canonical(leaf.dtype))
        if dtype.kind == "c":
            raise _cannot_convert("a real dtype", dtype)
        from_zero = dtype in (np.int32, np.int64) and shape == () and low == 0
        if from_zero and high < bounds.dtype_range(dtype)[1]:
            return spaces.Discrete(int(high) + 1, dtype=dtype)
        return spaces.Box(low.copy(), high.copy(), shape, dtype)

    return _to_spaces(spec, spaces, convert, "spec")


def from_dm_env(spec: PyTree) -> PyTree:
    """dm_env's specs as tensor specs, with their names.

    Args:
        spec: A nest of Array, BoundedArray and DiscreteArray.
    """
    dm_specs = import_optional("dm_env.specs", "specs.from_dm_env", "dm-env")

    def convert(leaf: Any) -> TensorSpec:
        if not isinstance(leaf, dm_specs.Array) or isinstance(leaf, dm_specs.StringArray):
            raise _cannot_convert("a dm_env Array, BoundedArray or DiscreteArray", leaf)
        return (BoundedTensorSpec if is_bounded(leaf) else TensorSpec).from_spec(leaf)

    leaves = [at_path(path, convert, leaf) for path, leaf in named_leaves(spec, "spec")]
    return jax.tree.unflatten(jax.tree.structure(spec), leaves)


def to_dm_env(spec: PyTree) -> PyTree:
    """Specs as dm_env's, with their names. A scalar integer that counts from 0 gives DiscreteArray.

    Args:
        spec: A nest of specs with known dimensions.
    """
    dm_specs = import_optional("dm_env.specs", "specs.to_dm_env", "dm-env")

    def convert(leaf: Any) -> Any:
        shape, dtype, low, high = _as_box(leaf)
        if not is_bounded(leaf):
            return dm_specs.Array(shape, dtype, leaf.name)
        if dtype.kind in "iu" and shape == () and low == 0:
            return dm_specs.DiscreteArray(int(high) + 1, dtype, leaf.name)
        return dm_specs.BoundedArray(shape, dtype, low, high, leaf.name)

    return map_named(lambda path, leaf: at_path(path, convert, leaf), spec)


def _cannot_convert(expected: str, found: Any) -> TypeError:
    if not isinstance(found, np.dtype):
        found = f"{type(found).__module__}.{type(found).__name__}"
    return TypeError(mistake("cannot convert", expected, found, "Re-encode it, or leave it out."))


def _bounded(shape: Any, dtype: Any, low: Any, high: Any) -> BoundedTensorSpec:
    """A spec whose bounds are scalars where all elements share them, as an image's do."""
    spec = BoundedTensorSpec(shape, dtype, low, high)
    low, high = (
        x.flat[0] if x.size and np.all(x == x.flat[0]) else x for x in (spec.minimum, spec.maximum)
    )
    return spec.replace(minimum=low, maximum=high)


def _as_box(spec: Any, dtype: Any = None) -> tuple[tuple[int, ...], np.dtype, Any, Any]:
    """Shape, dtype and bounds, where an array spec's extreme floats become infinite again."""
    dtype = spec.dtype if dtype is None else dtype
    low, high = bounds.bounds_of(spec, dtype, "bounds")
    if isinstance(spec, ArraySpec) and is_bounded(spec) and dtype.kind == "f":
        least, most = bounds.dtype_range(dtype)
        low = np.where(low == least, -np.inf, low).astype(dtype)
        high = np.where(high == most, np.inf, high).astype(dtype)
    return array_shape(spec, (), "shape"), dtype, low, high


def _suits_discrete_space(spec: Any) -> bool:
    """Whether the spec has bounded integers whose dtype holds their count and `maximum + 1`."""
    if not (is_discrete(spec) and is_bounded(spec)):
        return False
    most = bounds.dtype_range(spec.dtype)[1]
    spans = bounds.spans(spec.minimum, spec.maximum)
    return bool(np.all(spans < most) and np.all(spec.maximum < most))


def map_space(
    function: Callable[..., Any],
    space: Any,
    containers: Any = object,
    path: str = "space",
    trees: Sequence[PyTree] = (),
) -> PyTree:
    """Calls `function(path, leaf, *parts_of_trees)` on each leaf of a space, and nests the results.

    Only instances of `containers` are opened. That keeps Gymnasium's `OneOf` a leaf, although it
    lists its `spaces` just as a `Tuple` does.
    """
    parts = getattr(space, "spaces", space)
    if not (isinstance(space, containers) and isinstance(parts, Mapping | list | tuple)):
        return function(path, space, *trees)
    keys = _keys(parts)
    for tree in trees:
        if set(_keys(tree)) != set(keys):
            raise ValueError(mistake(path, f"the fields {keys}", _keys(tree) or "none"))

    def child(key: Any) -> PyTree:
        inner = [tree[key] for tree in trees]
        return map_space(function, parts[key], containers, f"{path}[{key!r}]", inner)

    if isinstance(parts, Mapping):
        return {key: child(key) for key in keys}
    return tuple(child(key) for key in keys)


def _keys(nest: Any) -> list[Any]:
    if isinstance(nest, Mapping):
        return list(nest)
    return list(range(len(nest))) if isinstance(nest, tuple | list) else []


def _from_spaces(space: Any, spaces: Any, convert: Callable[[Any], Any]) -> PyTree:
    containers = spaces.Dict | spaces.Tuple
    return map_space(lambda path, leaf: at_path(path, convert, leaf), space, containers)


def _to_spaces(spec: PyTree, spaces: Any, convert: Callable[[Any], Any], path: str) -> Any:
    def child(key: Any) -> Any:
        return _to_spaces(spec[key], spaces, convert, f"{path}[{key!r}]")

    if is_spec(spec):
        return at_path(path, convert, spec)
    if isinstance(spec, Mapping):
        return spaces.Dict({key: child(key) for key in spec})
    if isinstance(spec, list | tuple):
        return spaces.Tuple([child(index) for index in range(len(spec))])
    fix = "Spaces nest only as dicts and tuples: restructure it, or leave it out."
    raise TypeError(mistake(path, "a spec, a dict, a tuple or a list", type(spec).__name__, fix))
