"""The four spec classes: immutable, hashable pytree nodes without children."""

from collections.abc import Iterable
from typing import Any, ClassVar, Protocol, Self, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxagents._core.errors import is_traced, mistake, require_concrete, static_int
from jaxagents._core.pytrees import pytree
from jaxagents._core.types import ArrayLike
from jaxagents.specs import bounds

# A dimension is an int or None. It is typed `Any` so that users can treat it as an int.
Shape = tuple[Any, ...]
ShapeLike = Iterable[SupportsIndex | None]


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
        None if dim is None else static_int(dim, f"{name}[{axis}]", any_size=True)
        for axis, dim in enumerate(shape)
    )


def shapes_agree(a: Shape, b: Shape) -> bool:
    """Whether two shapes have one rank, and equal dimensions wherever both are known."""
    return len(a) == len(b) and all(None in (x, y) or x == y for x, y in zip(a, b, strict=True))


def _as_dtype(dtype: Any) -> np.dtype:
    if dtype is None:  # NumPy would read None as float64.
        raise TypeError(mistake("dtype", "a dtype", None, "Name one, such as np.float32."))
    dtype = np.dtype(dtype)
    if not (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_):
        fix = "JAX arrays hold nothing else: encode the data as numbers."
        raise TypeError(mistake("dtype", "numbers or booleans", dtype, fix))
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def _or_default(given: Any, default: Any) -> Any:
    return default if given is None else given


def _same(a: Any, b: Any) -> bool:
    """Equality that also suits the arrays and containers that a subclass may hold."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, np.ndarray | jax.Array):
        return a.dtype == b.dtype and np.array_equal(a, b)
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return bool(a == b)


class _TreeKey:
    """Stands for a spec in a tree structure.

    A spec's own `==` can overlook its name and how its bounds are spelled. The jit cache must
    not, or it would hand back one spec for another. Pickled tree structures name this class.
    """

    __slots__ = ("spec",)

    def __init__(self, spec: Any) -> None:
        self.spec = spec

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _TreeKey):
            return False
        return self.spec is other.spec or _same(vars(self.spec), vars(other.spec))

    def __hash__(self) -> int:
        return hash((self.spec.shape, self.spec.dtype, self.spec.name))

    def __repr__(self) -> str:
        return repr(self.spec)


class Spec:
    """The base class of all four specs. Annotate with it, and build one of its subclasses.

    A spec is immutable, hashable and picklable. It is a pytree node without leaves, as is any
    subclass, so it passes through JAX's transforms as a static value. A checkpoint holds nothing
    for it: Flax and Orbax restore it from the target that you give them.

    A spec keeps the dtype that it was given. Whatever makes or checks a JAX array uses JAX's
    *canonical* form of that dtype, which has 32 bits unless x64 is on. So an int64 spec gives int32
    within its bounds, and is refused if none of its values fit. Float bounds round to the nearest
    float32. Strings, sparse arrays and unknown ranks have no spec.
    """

    _on_device: ClassVar[bool]  # True for tensor specs, False for array specs.
    _child_names = ()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        pytree(cls)

    def __init__(self, shape: ShapeLike | int, dtype: DTypeLike, name: str | None = None) -> None:
        if not isinstance(name, str | None):
            fix = "Bounds go to BoundedArraySpec or BoundedTensorSpec."
            raise TypeError(mistake("name", "a string or None", repr(name), fix))
        if self._on_device and isinstance(shape, int | np.integer):
            shape = (shape,)
        self._shape = as_shape(shape, "shape")
        self._dtype = _as_dtype(dtype)
        self._name = name

    @property
    def shape(self) -> Shape:
        """The shape of one value, without batch axes. `None` is an unknown dimension."""
        return self._shape

    @property
    def dtype(self) -> np.dtype:
        """The dtype as given, even where JAX would narrow it."""
        return self._dtype

    @property
    def name(self) -> str | None:
        """A label for people, or `None`."""
        return self._name

    @classmethod
    def from_spec(cls, spec: Shaped, name: str | None = None) -> Self:
        """Copies any spec as this class.

        Args:
            spec: Anything with a `shape` and a `dtype`, such as another library's spec.
            name: By default that of `spec`.
        """
        return cls(spec.shape, spec.dtype, _or_default(name, getattr(spec, "name", None)))

    def replace(
        self,
        shape: ShapeLike | int | None = None,
        dtype: DTypeLike | None = None,
        name: str | None = None,
    ) -> Self:
        """A changed copy. Each argument is as for the constructor, and `None` keeps that field."""
        given, held = (shape, dtype, name), (self.shape, self.dtype, self.name)
        return type(self)(*map(_or_default, given, held))

    def _flatten(self) -> tuple[tuple[()], _TreeKey]:
        return (), _TreeKey(self)

    @classmethod
    def _unflatten(cls, key: _TreeKey, children: tuple[()]) -> Self:
        return key.spec

    def _equality_key(self) -> tuple[Any, ...]:
        name = self.name if self._on_device else None
        return self._on_device, isinstance(self, Bounded), self.shape, self.dtype, name

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Spec) and self._equality_key() == other._equality_key()

    def __hash__(self) -> int:
        return hash(self._equality_key())

    def __repr__(self) -> str:
        fields = f"shape={self.shape}, dtype={self.dtype.name}"
        if isinstance(self, Bounded):
            fields += f", minimum={bounds.show(self.minimum)}, maximum={bounds.show(self.maximum)}"
        if self.name is not None:
            fields += f", name={self.name!r}"
        return f"{type(self).__name__}({fields})"


class Bounded(Spec):
    """What the two bounded classes share."""

    def __init__(
        self,
        shape: ShapeLike | int,
        dtype: DTypeLike,
        minimum: ArrayLike,
        maximum: ArrayLike,
        name: str | None = None,
    ) -> None:
        Spec.__init__(self, shape, dtype, name)
        if jnp.issubdtype(self.dtype, jnp.complexfloating):
            fix = "Complex numbers have no order: use an unbounded spec."
            raise TypeError(mistake("dtype", "a real dtype", self.dtype, fix))
        low, high = self._as_bound(minimum, "minimum"), self._as_bound(maximum, "maximum")
        if bounds.any_above(low, high):
            found = f"minimum {bounds.show(low)} and maximum {bounds.show(high)}"
            subject = "min has values greater than max"
            raise ValueError(mistake(subject, "minimum <= maximum", found, "Swap or widen them."))
        # Kept as bytes, which stay read-only when pickled and compare quickly in the jit cache.
        self._minimum, self._maximum = (low.shape, low.tobytes()), (high.shape, high.tobytes())

    def _as_bound(self, value: Any, name: str) -> np.ndarray:
        if value is None:
            raise ValueError(mistake(name, "a bound", None, "Give both, or use TensorSpec."))
        bound = bounds.exact(value, self.dtype, name)
        pairs = zip(bound.shape[::-1], self.shape[::-1], strict=False)
        if bound.ndim > len(self.shape) or any(size not in (1, dim) for size, dim in pairs):
            subject = f"{name} is not compatible with the shape"
            expected = f"a shape that broadcasts to {self.shape}"
            raise ValueError(mistake(subject, expected, bound.shape))
        if bounds.is_whole(self.dtype):
            return bound
        wide = bounds.widen(bound)
        unreachable = np.inf if name == "minimum" else -np.inf
        if np.any(wide == unreachable):
            raise ValueError(mistake(name, "a bound that some finite value meets", unreachable))
        if self._on_device:
            return bound
        return np.asarray(np.clip(wide, *bounds.dtype_range(self.dtype))).astype(self.dtype)

    @property
    def minimum(self) -> np.ndarray:
        """The inclusive lower bound: read-only, in the spec's dtype, shaped as it was given."""
        return np.frombuffer(self._minimum[1], self.dtype).reshape(self._minimum[0])

    @property
    def maximum(self) -> np.ndarray:
        """The inclusive upper bound: read-only, in the spec's dtype, shaped as it was given."""
        return np.frombuffer(self._maximum[1], self.dtype).reshape(self._maximum[0])

    @property
    def num_values(self) -> np.ndarray | None:
        """How many values each element can take, in the spec's shape; `None` for floats.

        The counts are int64, or Python ints where one is too large. Unknown dimensions count as 1.
        """
        if not bounds.is_whole(self.dtype):
            return None
        spans = bounds.spans(self.minimum, self.maximum)
        dtype: Any = np.int64 if np.all(spans < 2**63 - 1) else object
        counts = np.asarray(spans.astype(dtype) + 1, dtype)
        return np.broadcast_to(counts, [_or_default(dim, 1) for dim in self.shape])

    @classmethod
    def from_spec(cls, spec: Shaped, name: str | None = None) -> Self:
        """Copies any spec as this class, with its `minimum` and `maximum`.

        Args:
            spec: Anything with a `shape` and a `dtype`, such as one of Jumanji's specs. A missing
                bound becomes the finite end of the dtype.
            name: By default that of `spec`.
        """
        low, high = bounds.dtype_range(_as_dtype(spec.dtype))
        low, high = getattr(spec, "minimum", low), getattr(spec, "maximum", high)
        name = _or_default(name, getattr(spec, "name", None))
        return cls(spec.shape, spec.dtype, low, high, name)

    def replace(  # type: ignore[override]
        self,
        shape: ShapeLike | int | None = None,
        dtype: DTypeLike | None = None,
        minimum: ArrayLike | None = None,
        maximum: ArrayLike | None = None,
        name: str | None = None,
    ) -> Self:
        """A changed copy. Each argument is as for the constructor, and `None` keeps that field."""
        given = shape, dtype, minimum, maximum, name
        held = self.shape, self.dtype, self.minimum, self.maximum, self.name
        return type(self)(*map(_or_default, given, held))

    def __eq__(self, other: object) -> bool:
        if not (isinstance(other, Bounded) and super().__eq__(other)):
            return False
        return bool(np.all(self.minimum == other.minimum) and np.all(self.maximum == other.maximum))

    __hash__ = Spec.__hash__


def conforms_exactly(spec: Spec, array: Any, name: str = "array") -> bool:
    """TF-Agents' check: the shape must equal the spec's, and Python numbers count as 64-bit."""
    if isinstance(array, int | float | complex):
        array = np.asarray(array)
    if not isinstance(array, np.ndarray | np.generic | jax.Array):
        return False
    if array.shape != spec.shape or array.dtype != bounds.expected_dtype(spec, array):
        return False
    if not isinstance(spec, Bounded):
        return True
    require_concrete(array, f"Checking the bounds of {name}", "Use specs.contains.")
    return bool(np.all(bounds.within(spec, array, name)))


class ArraySpec(Spec):
    """The shape and dtype of a host array. Equality ignores the name.

    Args:
        shape: The shape of one value, without batch axes. `None` is an unknown dimension.
        dtype: A dtype of numbers or booleans.
        name: A label for people.

    Examples:
        >>> import numpy as np
        >>> from jaxagents import specs
        >>> specs.ArraySpec((3,), np.float32).check_array(np.zeros(3, np.float32))
        True
    """

    _on_device = False

    def check_array(self, array: ArrayLike) -> bool:
        """Whether one value has exactly this shape and dtype, and lies within any bounds.

        Args:
            array: An array with no batch axes, or a Python number, which counts as 64-bit.
        """
        return conforms_exactly(self, array)

    @staticmethod
    def from_array(array: ArrayLike, name: str | None = None) -> "ArraySpec":
        """The unbounded spec of a value.

        Args:
            array: An array or a number.
            name: A label for people.
        """
        if isinstance(array, int | float | complex):
            array = np.asarray(array)
        if not isinstance(array, np.ndarray | np.generic | jax.Array):
            fix = "Stack it with np.asarray, or map over the nest."
            raise ValueError(mistake("array", "an array or a number", type(array).__name__, fix))
        return ArraySpec(array.shape, array.dtype, name)


class BoundedArraySpec(Bounded, ArraySpec):
    """An `ArraySpec` with inclusive bounds, which are always finite.

    Args:
        shape: The shape of one value, without batch axes. `None` is an unknown dimension.
        dtype: A dtype of real numbers or booleans.
        minimum: Broadcasts to the shape. If missing or infinite, the dtype's least finite value.
        maximum: The same, from above.
        name: A label for people.

    Raises:
        ValueError: A bound is NaN, does not fit the dtype or does not broadcast to the shape, or
            the minimum is above the maximum.

    Examples:
        >>> from jaxagents import specs
        >>> specs.BoundedArraySpec((2,), "int8", minimum=[0, 5])
        BoundedArraySpec(shape=(2,), dtype=int8, minimum=[0, 5], maximum=127)
    """

    def __init__(
        self,
        shape: ShapeLike,
        dtype: DTypeLike,
        minimum: ArrayLike | None = None,
        maximum: ArrayLike | None = None,
        name: str | None = None,
    ) -> None:
        low, high = bounds.dtype_range(_as_dtype(dtype))
        super().__init__(shape, dtype, _or_default(minimum, low), _or_default(maximum, high), name)


class TensorSpec(Spec):
    """The shape and dtype of a device array. Equality includes the name.

    Args:
        shape: The shape of one value, without batch axes. `None` is an unknown dimension, and a
            lone int is one dimension.
        dtype: A dtype of numbers or booleans.
        name: A label for people.

    Examples:
        >>> import numpy as np
        >>> from jaxagents import specs
        >>> specs.TensorSpec((None, 3)).is_compatible_with(np.zeros((8, 3), np.float32))
        True
    """

    _on_device = True

    def __init__(
        self, shape: ShapeLike | int, dtype: DTypeLike = np.float32, name: str | None = None
    ) -> None:
        super().__init__(shape, dtype, name)

    def is_compatible_with(self, spec_or_tensor: Shaped) -> bool:
        """Whether the dtypes match and the shapes agree where known. It ignores names and bounds.

        Args:
            spec_or_tensor: A spec, an array or a `jax.ShapeDtypeStruct`.
        """
        other = spec_or_tensor
        if not (hasattr(other, "shape") and hasattr(other, "dtype")):
            return False
        dtype = bounds.expected_dtype(self, other)
        return bool(other.dtype == dtype) and shapes_agree(self.shape, other.shape)

    @classmethod
    def from_tensor(cls, tensor: Shaped, name: str | None = None) -> "TensorSpec":
        """The unbounded spec of a value.

        Args:
            tensor: An array or a `jax.ShapeDtypeStruct`.
            name: A label for people.
        """
        if not (hasattr(tensor, "shape") and hasattr(tensor, "dtype")):
            fix = "Stack it with jnp.asarray, or map over the nest."
            raise ValueError(mistake("tensor", "an array", type(tensor).__name__, fix))
        return TensorSpec(tensor.shape, tensor.dtype, name)


class BoundedTensorSpec(Bounded, TensorSpec):
    """A `TensorSpec` with inclusive bounds. Both are required, and infinite ones stay infinite.

    Args:
        shape: The shape of one value, without batch axes. `None` is an unknown dimension, and a
            lone int is one dimension.
        dtype: A dtype of real numbers or booleans.
        minimum: Concrete numbers that broadcast to the shape.
        maximum: The same, from above.
        name: A label for people.

    Raises:
        ValueError: A bound is NaN, does not fit the dtype or does not broadcast to the shape, or
            the minimum is above the maximum.

    Examples:
        >>> from jaxagents import specs
        >>> specs.BoundedTensorSpec((), "int32", 0, 3, "action")
        BoundedTensorSpec(shape=(), dtype=int32, minimum=0, maximum=3, name='action')
    """
