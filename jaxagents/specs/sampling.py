"""Making arrays from specs: uniform draws, draws under a mask, and zeros."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.draws import as_key
from jaxagents._core.eager import jit
from jaxagents._core.errors import fail_if, is_traced, mistake, named_leaves, require_concrete
from jaxagents._core.flags import as_flags, checked_flags
from jaxagents._core.types import Array, PyTree
from jaxagents.specs import bounds, nests
from jaxagents.specs.classes import Shape, TensorSpec
from jaxagents.specs.nests import OuterDims, is_bounded, is_discrete

Seed = int | np.integer | Array
Generator = np.random.RandomState | np.random.Generator


def sample_spec_nest(
    structure: PyTree,
    seed: Seed | None = None,
    outer_dims: OuterDims = (),
    minimum: float | None = None,
    maximum: float | None = None,
) -> PyTree:
    """Draws JAX arrays, each uniformly within its spec's bounds.

    Draws are always finite. A missing or infinite bound stands for the end of the dtype's range, so
    such floats are huge: narrow them with `minimum` and `maximum`.

    Args:
        structure: A nest of specs.
        seed: A key or an int. It is required, and the same seed gives the same draw.
        outer_dims: Batch axes to put before each spec's shape.
        minimum: A concrete number that narrows every numeric leaf. Integers round it inwards.
        maximum: The same, from above.

    Raises:
        ValueError: There is no seed, a dimension is unknown, or the limits leave a spec no values.

    Examples:
        >>> import numpy as np
        >>> from jaxagents import specs
        >>> die = specs.BoundedTensorSpec((), np.int32, 1, 6)
        >>> np.unique(specs.sample_spec_nest(die, seed=0, outer_dims=(100,))).tolist()
        [1, 2, 3, 4, 5, 6]
    """
    keys = _keys(seed, structure)
    least, most = _as_limit(minimum, "minimum", -np.inf), _as_limit(maximum, "maximum", np.inf)
    draw = functools.partial(_draw_with_jax, keys)
    return _sample(structure, outer_dims, bounds.canonical, draw, least, most)


def sample_on_host(structure: PyTree, rng: Generator, outer_dims: OuterDims) -> PyTree:
    """`sample_spec_nest` with a NumPy generator, in the specs' own dtypes."""
    if not isinstance(rng, Generator):
        fix = "For a JAX key or an int, use specs.sample_spec_nest."
        raise TypeError(mistake("rng", "a NumPy Generator or RandomState", type(rng).__name__, fix))
    return _sample(structure, outer_dims, np.dtype, functools.partial(_draw_with_numpy, rng))


def sample_masked(spec: PyTree, mask: PyTree, seed: Seed, *, check: bool = True) -> PyTree:
    """Draws discrete actions uniformly among those that a mask allows.

    A mask is flags shaped `[..., *spec.shape, num_values]`, whose column `i` stands for
    `spec.minimum + i`. Where elements differ in their number of values, the last axis has the
    largest, and an element's surplus columns are ignored.

    Gymnasium's form works too: a tuple with the flags of each element of a `MultiDiscrete`. Its
    levels stand for the spec's last axes, and each part has any earlier ones.

    Args:
        spec: A bounded integer spec, or a nest of them. A part with no mask may be any spec.
        mask: A mask for each spec, nested alike. `None` leaves a part of the nest unmasked.
        seed: A key or an int.
        check: Checking the mask costs compiled code a host callback. With False, a row that allows
            nothing gives `spec.minimum`, and any traced number but 0 allows its action.

    Returns:
        Actions nested like `spec`, with the mask's batch axes.

    Raises:
        ValueError: A row allows nothing, a flag is neither 0 nor 1, or a mask has another shape.

    Examples:
        >>> import numpy as np
        >>> from jaxagents import specs
        >>> spec = specs.BoundedTensorSpec((), np.int32, 0, 3)
        >>> specs.sample_masked(spec, np.array([[0, 1, 0, 0], [0, 0, 0, 1]]), seed=0).tolist()
        [1, 3]
    """
    keys, masks = _keys(seed, spec), read_mask(spec, mask, check=check)
    masked = [leaf for leaf in nests.beside(spec, masks, "mask") if leaf[2] is not None]

    def draw(path: str, leaf: Any, allowed: Any) -> jax.Array:
        if allowed is None:
            batch = nests.batch_shape((name, other, x[..., 0]) for name, other, x in masked)
            return sample_spec_nest(leaf, next(keys), batch)
        dtype, subject = bounds.canonical(leaf.dtype), f"the bounds of {path}'s spec"
        low, _ = (bounds.exact(end, dtype, subject) for end in (leaf.minimum, leaf.maximum))
        if check:
            fix = "Allow an action in every row, padding included, or pass check=False."
            empty = (~allowed.any(-1)).sum()
            fail_if(empty > 0, lambda n: mistake(path, "0 rows that allow nothing", n, fix), empty)
        return _one_allowed(next(keys), allowed, low)

    return nests.map_beside(draw, spec, masks, "mask")


@jit
def _one_allowed(key: jax.Array, allowed: Array, low: Array) -> jax.Array:
    """Draws n below the number of allowed columns, and then finds the nth allowed one."""
    seen = jnp.cumsum(allowed, axis=-1, dtype=jnp.int32)
    pick = jax.random.randint(key, seen.shape[:-1], 0, seen[..., -1], jnp.int32)
    column = jnp.argmax(seen > pick[..., None], axis=-1).astype(low.dtype)
    return column + jnp.broadcast_to(low, column.shape)


def read_mask(spec: PyTree, mask: PyTree, *, check: bool = True) -> PyTree:
    """Any mask that `sample_masked` takes, as `[..., *leaf.shape, most values]` booleans a leaf.

    An element's surplus columns are False. A row may allow nothing. The result is nested like
    `spec`, with None for a leaf that has no mask, and is NumPy unless it is traced.

    Args:
        check: Refuses a traced number other than 0 and 1, by a host callback. Booleans need none.
    """
    fix = "Pass flags, such as `probabilities > 0` or `jnp.isfinite(logits)`."
    convert = functools.partial(checked_flags, fix=fix) if check else as_flags

    def read(path: str, leaf: Any, given: Any) -> Array | None:
        if given is None:
            return None
        if not (is_bounded(leaf) and is_discrete(leaf)):
            fix = "Only discrete actions can be masked: give None as the mask of any other."
            raise ValueError(mistake(f"the spec of {path}", "bounded integers", leaf, fix))
        spans = bounds.spans(leaf.minimum, leaf.maximum)
        width = int(spans.max(initial=0)) + 1
        flags = _joined(given, path, leaf, width, convert)
        exists = np.arange(width) <= spans[..., None].astype(np.int64)
        return flags & bounds.with_rank(exists, flags.ndim)

    return nests.map_beside(read, spec, mask, "mask", optional=True)


def _joined(mask: Any, path: str, spec: Any, width: int, convert: Callable[..., Array]) -> Array:
    """One leaf's mask as one array of flags, with `width` columns.

    Each level of tuples stands for one of the spec's last axes. The earlier ones, such as a
    collector's axis of agents, stay in the parts. A plain array is the only part, at place `()`.
    """

    def is_part(node: Any) -> bool:
        return type(node) is not tuple or not spec.shape or all(map(jnp.isscalar, node))

    places = [tuple(k.idx for k in keys) for keys, _ in jax.tree.leaves_with_path(mask, is_part)]
    counts, outer = spec.num_values, len(spec.shape) - len(places[0])
    if places != list(np.ndindex(counts.shape[outer:])):
        expected = f"an array, or tuples with a part for each element of shape {spec.shape}"
        raise ValueError(mistake(path, expected, f"{len(places)} parts", "Stack a batch of masks."))
    parts = []
    for place, (name, part) in zip(places, named_leaves(mask, path, is_part), strict=True):
        flags = convert(part, name)
        columns = width if flags.shape[-1:] == (width,) else counts[..., *place].max(initial=0)
        parts.append((name, TensorSpec((*spec.shape[:outer], columns)), flags))
    nests.batch_shape(parts)  # Checks the shapes.
    xp: Any = jnp if is_traced([x for _, _, x in parts]) else np
    rows = [xp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])]) for _, _, x in parts]
    return xp.stack(rows, -2).reshape(*rows[0].shape[:-1], *counts.shape[outer:], width)


def zero_spec_nest(specs: PyTree, outer_dims: OuterDims = None) -> PyTree:
    """Zeros for each spec, even where its bounds exclude zero, as for initialising a network.

    Args:
        specs: A nest of specs, whose dimensions are all known.
        outer_dims: Batch axes to put before each spec's shape.
    """
    outer = nests.as_outer_dims(outer_dims)

    def zeros(path: str, spec: Any) -> jax.Array:
        return jnp.zeros(nests.array_shape(spec, outer, path), bounds.canonical(spec.dtype))

    return nests.map_named(zeros, specs)


def _keys(seed: Any, specs: PyTree) -> Iterator[jax.Array]:
    """One key for each spec."""
    if seed is None:
        fix = "JAX has no global generator: pass seed=jax.random.key(0), or an int."
        raise ValueError(mistake("seed", "a key or an int", None, fix))
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer | np.ndarray | jax.Array):
        fix = "For a NumPy generator, use specs.array_spec.sample_spec_nest."
        raise TypeError(mistake("seed", "a key or an int", type(seed).__name__, fix))
    if isinstance(seed, int) or (seed.shape == () and jnp.issubdtype(seed.dtype, jnp.integer)):
        seed = jax.random.key(seed)
    return iter(jax.random.split(as_key(seed, "seed"), len(nests.named_specs(specs))))


def _as_limit(limit: Any, name: str, default: float) -> Any:
    if limit is None:
        return default
    require_concrete(limit, name, "Pass a Python number, or clip the draw.")
    if np.shape(limit) != () or limit != limit:
        raise ValueError(mistake(name, "one number", limit, "Put array bounds in the spec."))
    return np.asarray(limit).item()


def _sample(
    structure: PyTree,
    outer_dims: OuterDims,
    dtype_for: Callable[[np.dtype], np.dtype],
    draw: Callable[..., Array],
    least: float = -np.inf,
    most: float = np.inf,
) -> PyTree:
    """Replaces each spec with `draw(low, high, shape, dtype)`. Both ends are finite."""
    outer = nests.as_outer_dims(outer_dims)

    def sample(path: str, spec: Any) -> Array:
        shape, dtype = nests.array_shape(spec, outer, path), dtype_for(spec.dtype)
        return draw(*_range(spec, dtype, least, most, path), shape, dtype)

    return nests.map_named(sample, structure)


def _range(spec: Any, dtype: np.dtype, least: Any, most: Any, path: str) -> tuple[Any, Any]:
    """The finite range to draw from: the spec's, narrowed by the two limits."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        dtype = jnp.finfo(dtype).dtype
    low, high = bounds.bounds_of(spec, dtype, path)
    if dtype == np.bool_:
        return low, high
    floor, ceiling = bounds.dtype_range(dtype)
    floor, ceiling = max(least, floor), min(most, ceiling)
    if floor <= ceiling and bounds.is_whole(dtype):
        floor, ceiling = math.ceil(floor), math.floor(ceiling)
    if floor <= ceiling:
        low = np.asarray(np.maximum(low, np.array(floor, dtype)))
        high = np.asarray(np.minimum(high, np.array(ceiling, dtype)))
    if floor > ceiling or bounds.any_above(low, high):
        fix = "Widen `minimum` and `maximum`."
        raise ValueError(mistake(path, f"a spec with values in [{least}, {most}]", spec, fix))
    return low, high


def _draw_with_numpy(rng: Generator, low: Any, high: Any, shape: Shape, dtype: Any) -> np.ndarray:
    """Uses `uniform` and `randint` as TF-Agents does, so one `RandomState` gives the same draws."""
    if jnp.issubdtype(dtype, jnp.complexfloating):
        real, imaginary = (_draw_with_numpy(rng, low, high, shape, low.dtype) for _ in range(2))
        return np.asarray(real + 1j * imaginary, dtype)
    if not bounds.is_whole(dtype):
        low, high = bounds.widen(low), bounds.widen(high)
        # Halving keeps the width of the range finite, and changes no draw.
        draw = rng.uniform(low / 2, high / 2, shape) * 2
        return np.asarray(np.clip(draw, low, high)).astype(dtype)
    native: Any = dtype if dtype.kind in "iu" else np.int8  # For booleans and 4-bit integers.
    low, high = low.astype(native), high.astype(native)
    if isinstance(rng, np.random.Generator):
        return np.asarray(rng.integers(low, high, shape, native, endpoint=True)).astype(dtype)
    # Python ints, since one past the maximum may not fit the dtype.
    return np.asarray(rng.randint(low, high.astype(object) + 1, shape, native)).astype(dtype)


def _draw_with_jax(
    keys: Iterator[jax.Array], low: Any, high: Any, shape: Shape, dtype: np.dtype
) -> jax.Array:
    low, high = bounds.with_rank(low, len(shape)), bounds.with_rank(high, len(shape))
    if not bounds.is_whole(dtype):
        return _floats(next(keys), low, high, shape, dtype)
    unsigned: Any = np.uint64 if dtype.itemsize == 8 else np.uint32
    spans = bounds.spans(low, high).astype(unsigned)
    first = bounds.widen(low).astype(unsigned)
    wide = bool(np.any(spans >= 2**16))
    return _integers(next(keys), first, spans, shape, wide).astype(dtype)


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def _floats(key: Any, low: Any, high: Any, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    if jnp.issubdtype(dtype, jnp.complexfloating):
        real, imaginary = _floats(key, low[None], high[None], (2, *shape), low.dtype)
        return jax.lax.complex(real, imaginary)
    work = jnp.float64 if dtype == np.float64 else jnp.float32
    share = jax.random.uniform(key, shape, work)
    # Weighting the ends avoids `high - low`, which overflows on wide ranges.
    draw = (low.astype(work) * (1 - share) + high.astype(work) * share).astype(dtype)
    # Selects, unlike a clip, keep a subnormal bound that the hardware would flush to zero.
    return jnp.where(draw > low, jnp.where(draw < high, draw, high), low)


@functools.partial(jax.jit, static_argnames=("shape", "wide"))
def _integers(key: Any, first: Any, spans: Any, shape: tuple[int, ...], wide: bool) -> jax.Array:
    """`first + uniform(0..spans)`, in unsigned integers so that no range overflows."""
    unsigned = spans.dtype
    counts = spans + 1  # Zero where the range covers the whole dtype.
    if not wide:
        return first + jax.random.randint(key, shape, 0, counts, unsigned)

    # On wide ranges `randint` favours some values twofold, as `bits % count` would.
    # Bits below `2**width % count` are drawn again, so that every value is equally likely.
    divisor = jnp.maximum(counts, 1)
    redraw_below = -counts % divisor

    def redraw(state: tuple[Any, Any]) -> tuple[Any, Any]:
        key, fresh = jax.random.split(state[0])
        bits = jax.random.bits(fresh, shape, unsigned)
        return key, jnp.where(state[1] < redraw_below, bits, state[1])

    key, fresh = jax.random.split(key)
    start = key, jax.random.bits(fresh, shape, unsigned)
    _, bits = jax.lax.while_loop(lambda state: jnp.any(state[1] < redraw_below), redraw, start)
    return first + jnp.where(counts == 0, bits, bits % divisor)
