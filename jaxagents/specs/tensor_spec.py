"""TF-Agents' `tensor_spec`: the device side, with JAX arrays and keys."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.errors import is_traced, mistake
from jaxagents._core.types import ArrayLike, PyTree
from jaxagents.specs import bounds
from jaxagents.specs.classes import BoundedTensorSpec, Spec, TensorSpec
from jaxagents.specs.files.pbtxt import from_pbtxt_file, to_pbtxt_file
from jaxagents.specs.files.protos import from_packed_proto, from_proto, to_proto
from jaxagents.specs.nests import check_bounded, is_bounded, is_continuous, is_discrete, map_named
from jaxagents.specs.sampling import Seed, sample_spec_nest, zero_spec_nest
from jaxagents.specs.shapes import OuterDims, array_shape, as_outer_dims
from jaxagents.specs.transforms import (
    add_outer_dim,
    add_outer_dims_nest,
    from_spec,
    remove_outer_dims_nest,
    to_array_spec,
    with_dtype,
)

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
    """One uniform draw from a bounded spec, both ends included. `seed` is a key or an int."""
    check_bounded(spec)
    return sample_spec_nest(spec, seed, outer_dims)


def to_nest_array_spec(nest_array_spec: PyTree) -> PyTree:
    """TF-Agents' older name for `to_array_spec`."""
    return to_array_spec(nest_array_spec)


def to_placeholder(spec: Spec, outer_dims: OuterDims = ()) -> jax.ShapeDtypeStruct:
    """An abstract array shaped `outer_dims + spec.shape`, for `jax.eval_shape` or `lower`.

    >>> to_placeholder(TensorSpec((4,)), outer_dims=(32,))
    ShapeDtypeStruct(shape=(32, 4), dtype=float32)
    """
    return to_nest_placeholder(spec, outer_dims=outer_dims)


def to_placeholder_with_default(
    default: ArrayLike, spec: Spec, outer_dims: OuterDims = ()
) -> jax.Array:
    """An array shaped `outer_dims + spec.shape`, filled with `default`."""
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

    `name_scope` has no effect, since JAX's placeholders have no names.
    """
    outer = as_outer_dims(outer_dims)

    def placeholder(path: str, spec: Spec) -> jax.Array | jax.ShapeDtypeStruct:
        shape, dtype = array_shape(spec, outer, path), bounds.canonical(spec.dtype)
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

    return map_named(placeholder, nested_tensor_specs)
