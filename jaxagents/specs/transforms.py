"""Specs from specs: changing family, outer dimensions and dtype."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from jaxagents._core.errors import mistake, static_int
from jaxagents._core.types import PyTree
from jaxagents.specs import array_spec, bounds
from jaxagents.specs.classes import ArraySpec, BoundedArraySpec, BoundedTensorSpec, TensorSpec
from jaxagents.specs.nests import is_bounded, map_named, named_specs


def _to_family(specs: PyTree, plain: Any, bounded: Any) -> PyTree:
    def convert(_: str, spec: Any) -> Any:
        if isinstance(spec, plain):
            return spec
        return (bounded if is_bounded(spec) else plain).from_spec(spec)

    named_specs(specs, error=ValueError)  # TF-Agents raises this type here.
    return map_named(convert, specs)


def from_spec(spec: PyTree) -> PyTree:
    """Turns a nest of specs into tensor specs. Those that already are pass through.

    >>> from_spec({"speed": ArraySpec((), np.float32)})
    {'speed': TensorSpec(shape=(), dtype=float32)}
    """
    return _to_family(spec, TensorSpec, BoundedTensorSpec)


def to_array_spec(tensor_spec: PyTree) -> PyTree:
    """Turns a nest of specs into array specs. Those that already are pass through."""
    return _to_family(tensor_spec, ArraySpec, BoundedArraySpec)


def add_outer_dims_nest(specs: PyTree, outer_dims: Sequence[int | None]) -> PyTree:
    """Tensor specs with a list or tuple of dimensions put before each shape."""
    return array_spec.add_outer_dims_nest(from_spec(specs), outer_dims)


def add_outer_dim(specs: PyTree, dim: int | None = None) -> PyTree:
    """Tensor specs with one more leading dimension, by default an unknown one."""
    return add_outer_dims_nest(specs, (dim,))


def remove_outer_dims_nest(specs: PyTree, num_outer_dims: int) -> PyTree:
    """Tensor specs without their first dimensions, along which the bounds must not vary."""
    count = static_int(num_outer_dims, "num_outer_dims")

    def inner_bound(bound: np.ndarray, rank: int, path: str) -> np.ndarray:
        while bound.ndim > rank:
            if len(bound) == 0 or np.any(bound != bound[0]):
                expected = "the same bounds all along the removed dimensions"
                fix = "Build the inner spec with the bounds that you mean."
                raise ValueError(mistake(path, expected, bounds.show(bound), fix))
            bound = np.asarray(bound[0])
        return bound

    def remove(path: str, spec: Any) -> Any:
        if len(spec.shape) < count:
            raise ValueError(mistake(path, f"at least {count} dimensions", f"shape {spec.shape}"))
        shape = spec.shape[count:]
        if not is_bounded(spec):
            return spec.replace(shape=shape)
        low, high = (inner_bound(x, len(shape), path) for x in (spec.minimum, spec.maximum))
        return spec.replace(shape=shape, minimum=low, maximum=high)

    return map_named(remove, from_spec(specs))


def with_dtype(specs: PyTree, dtype: DTypeLike) -> PyTree:
    """Tensor specs of another dtype, which must hold their bounds."""
    dtype = TensorSpec((), dtype).dtype
    return map_named(lambda path, spec: at_path(path, spec.replace, dtype=dtype), from_spec(specs))


def at_path(path: str, build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `build`, and puts `path` before the message of any ValueError or TypeError."""
    try:
        return build(*args, **kwargs)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    except TypeError as error:
        raise TypeError(f"{path}: {error}") from error
