"""Shapes that may have unknown dimensions."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol, SupportsIndex

import jax

from jaxagents._core.errors import is_traced, mistake, static_int

# A dimension is an int or None. It is typed `Any` so that users can treat it as an int.
Shape = tuple[Any, ...]
ShapeLike = Iterable[SupportsIndex | None]
OuterDims = ShapeLike | None


class Shaped(Protocol):
    """Anything with a shape and a dtype: an array, a spec, or another library's spec."""

    @property
    def shape(self) -> Any: ...
    @property
    def dtype(self) -> Any: ...


def as_shape(shape: Any, name: str) -> Shape:
    """Returns any iterable of sizes as a tuple of Python ints and `None`s."""
    if shape is None:
        fix = "The rank must be known: write () for a scalar, and None for each unknown dimension."
        raise ValueError(mistake(name, "a sequence of dimensions", None, fix))
    if isinstance(shape, jax.Array) and not is_traced(shape):
        shape = shape.tolist()  # Under `jit`, iterating over it would give tracers.
    if not isinstance(shape, Iterable) or isinstance(shape, str | bytes):
        fix = "Write one dimension as (n,)."
        raise TypeError(mistake(name, "a sequence of dimensions", repr(shape), fix))
    return tuple(
        None if dim is None else static_int(dim, f"{name}[{axis}]")
        for axis, dim in enumerate(shape)
    )


def array_shape(spec: Shaped, outer_dims: Shape, name: str) -> tuple[int, ...]:
    """`outer_dims + spec.shape`, for making an array. An unknown dimension is refused."""
    shape = outer_dims + spec.shape
    if None in shape:
        fix = "Fill in the unknown ones, as in `spec.replace(shape=...)`."
        raise ValueError(mistake(name, "known dimensions to make an array", shape, fix))
    return shape


def as_outer_dims(outer_dims: OuterDims) -> Shape:
    """`as_shape`, with `None` for no axes."""
    return () if outer_dims is None else as_shape(outer_dims, "outer_dims")


def shapes_agree(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Whether two shapes have one rank, and equal dimensions wherever both are known."""
    return len(a) == len(b) and all(None in (x, y) or x == y for x, y in zip(a, b, strict=True))


def batch_shape(spec: Shaped, shape: tuple[int, ...], name: str) -> tuple[int, ...]:
    """The axes of `shape` that come before the spec's own."""
    rank = len(shape) - len(spec.shape)
    if rank < 0 or not shapes_agree(spec.shape, shape[rank:]):
        expected = f"shape {spec.shape} after any batch axes"
        raise ValueError(mistake(name, expected, shape, "Reshape it, or correct the spec."))
    return shape[:rank]


def check_one_batch(batches: Sequence[tuple[str, tuple[int, ...]]]) -> tuple[int, ...]:
    """The batch shape that all the named leaves share; `()` if there are none."""
    for path, batch in batches[1:]:
        if batch != batches[0][1]:
            expected = f"batch axes {batches[0][1]}, like {batches[0][0]}"
            fix = "Give every leaf the same leading axes."
            raise ValueError(mistake(path, expected, batch, fix))
    return batches[0][1] if batches else ()
