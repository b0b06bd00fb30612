"""The device side, with JAX arrays and keys, and spec files.

It also holds `TensorSpec`, `BoundedTensorSpec`, `from_spec`, `sample_spec_nest`, `zero_spec_nest`,
`is_bounded`, `is_discrete` and `is_continuous`, which are those of `jaxagents.specs`.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxagents._core.errors import is_traced, mistake, static_int
from jaxagents._core.types import ArrayLike, PyTree
from jaxagents.specs import array_spec, bounds, nests
from jaxagents.specs.classes import ArraySpec, BoundedArraySpec, BoundedTensorSpec, Spec, TensorSpec
from jaxagents.specs.files import (
    from_packed_proto,
    from_pbtxt_file,
    from_proto,
    to_pbtxt_file,
    to_proto,
)
from jaxagents.specs.nests import OuterDims, is_bounded, is_continuous, is_discrete
from jaxagents.specs.sampling import Seed, sample_spec_nest, zero_spec_nest

__all__ = [
    "BoundedTensorSpec",
    "TensorSpec",
    "add_outer_dim",
    "add_outer_dims_nest",
    "from_packed_proto",
    "from_pbtxt_file",
    "from_proto",
    "from_spec",
    "is_bounded",
    "is_continuous",
    "is_discrete",
    "remove_outer_dims_nest",
    "sample_bounded_spec",
    "sample_spec_nest",
    "to_array_spec",
    "to_nest_array_spec",
    "to_nest_placeholder",
    "to_pbtxt_file",
    "to_placeholder",
    "to_placeholder_with_default",
    "to_proto",
    "with_dtype",
    "zero_spec_nest",
]


def sample_bounded_spec(
    spec: Spec, seed: Seed | None = None, outer_dims: OuterDims = None
) -> jax.Array:
    """A uniform JAX draw, both ends included.

    Args:
        spec: One bounded spec.
        seed: A key or an int. It is required.
        outer_dims: Batch axes to put before the spec's shape.
    """
    nests.check_bounded(spec)
    return sample_spec_nest(spec, seed, outer_dims)


def _to_family(specs: PyTree, plain: Any, bounded: Any) -> PyTree:
    def convert(_: str, spec: Any) -> Any:
        if isinstance(spec, plain):
            return spec
        return (bounded if is_bounded(spec) else plain).from_spec(spec)

    nests.named_specs(specs, error=ValueError)  # TF-Agents raises this type here.
    return nests.map_named(convert, specs)


def from_spec(spec: PyTree) -> PyTree:
    """Turns specs into tensor specs. Those that already are pass through.

    Args:
        spec: A nest of specs.

    Raises:
        ValueError: A leaf is no spec.

    Examples:
        >>> from jaxagents import specs
        >>> specs.from_spec({"speed": specs.ArraySpec((), "float32")})
        {'speed': TensorSpec(shape=(), dtype=float32)}
    """
    return _to_family(spec, TensorSpec, BoundedTensorSpec)


def to_array_spec(tensor_spec: PyTree) -> PyTree:
    """Turns specs into array specs. Those that already are pass through.

    Args:
        tensor_spec: A nest of specs. An infinite bound becomes the finite end of its dtype.
    """
    return _to_family(tensor_spec, ArraySpec, BoundedArraySpec)


def to_nest_array_spec(nest_array_spec: PyTree) -> PyTree:
    """TF-Agents' older name for `to_array_spec`."""
    return to_array_spec(nest_array_spec)


def add_outer_dims_nest(specs: PyTree, outer_dims: Sequence[int | None]) -> PyTree:
    """Tensor specs with more leading dimensions.

    Args:
        specs: A nest of specs.
        outer_dims: A list or tuple of sizes, where `None` is an unknown one.
    """
    return array_spec.add_outer_dims_nest(from_spec(specs), outer_dims)


def add_outer_dim(specs: PyTree, dim: int | None = None) -> PyTree:
    """Tensor specs with one more leading dimension.

    Args:
        specs: A nest of specs.
        dim: Its size. By default it is unknown.
    """
    return add_outer_dims_nest(specs, (dim,))


def remove_outer_dims_nest(specs: PyTree, num_outer_dims: int) -> PyTree:
    """Tensor specs without their first dimensions. Unlike in TF-Agents, the bounds lose them too.

    Args:
        specs: A nest of specs.
        num_outer_dims: How many to remove.

    Raises:
        ValueError: A spec has too few dimensions, or its bounds vary along them.
    """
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

    return nests.map_named(remove, from_spec(specs))


def with_dtype(specs: PyTree, dtype: DTypeLike) -> PyTree:
    """Tensor specs of another dtype.

    Args:
        specs: A nest of specs.
        dtype: The dtype for all of them.

    Raises:
        ValueError: The dtype cannot hold a bound.
    """
    dtype, specs = TensorSpec((), dtype).dtype, from_spec(specs)
    return nests.map_named(lambda path, spec: nests.at_path(path, spec.replace, dtype=dtype), specs)


def to_placeholder(spec: Spec, outer_dims: OuterDims = ()) -> jax.ShapeDtypeStruct:
    """An abstract array, for `jax.eval_shape` or `lower`.

    Args:
        spec: One spec, whose dimensions are all known.
        outer_dims: Batch axes to put before its shape.

    Examples:
        >>> from jaxagents.specs import tensor_spec
        >>> tensor_spec.to_placeholder(tensor_spec.TensorSpec((4,)), outer_dims=(32,))
        ShapeDtypeStruct(shape=(32, 4), dtype=float32)
    """
    return to_nest_placeholder(spec, outer_dims=outer_dims)


def to_placeholder_with_default(
    default: ArrayLike, spec: Spec, outer_dims: OuterDims = ()
) -> jax.Array:
    """An array of the spec's shape and canonical dtype, filled with `default`.

    Args:
        default: A number, or an array that broadcasts to the result.
        spec: One spec, whose dimensions are all known.
        outer_dims: Batch axes to put before its shape.
    """
    if default is None:
        raise ValueError(mistake("default", "a number or an array", None, "Use to_placeholder."))
    return to_nest_placeholder(spec, default, outer_dims=outer_dims)


def to_nest_placeholder(
    nested_tensor_specs: PyTree,
    default: ArrayLike | None = None,
    name_scope: str = "",
    outer_dims: OuterDims = (),
) -> PyTree:
    """A `jax.ShapeDtypeStruct` for each spec or, given a `default`, an array filled with it.

    Args:
        nested_tensor_specs: A nest of specs, whose dimensions are all known.
        default: A number, or an array that broadcasts to each result.
        name_scope: It has no effect, since JAX's placeholders have no names.
        outer_dims: Batch axes to put before each spec's shape.
    """
    outer = nests.as_outer_dims(outer_dims)

    def placeholder(path: str, spec: Spec) -> jax.Array | jax.ShapeDtypeStruct:
        shape, dtype = nests.array_shape(spec, outer, path), bounds.canonical(spec.dtype)
        if default is None:
            return jax.ShapeDtypeStruct(shape, dtype)
        subject, fill = f"the default of {path}", default
        if bounds.is_whole(dtype) and not is_traced(default):
            fill = bounds.exact(default, dtype, subject)
        fill = jnp.asarray(fill, dtype)
        try:
            return jnp.broadcast_to(fill, shape)
        except ValueError as error:
            expected = f"a shape that broadcasts to {shape}"
            raise ValueError(mistake(subject, expected, np.shape(fill))) from error

    return nests.map_named(placeholder, nested_tensor_specs)
