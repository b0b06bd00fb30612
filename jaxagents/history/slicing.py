"""`steps[a:b]` and `steps[:, lanes]`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.arrays import as_array
from jaxagents._core.errors import is_traced, mistake
from jaxagents._core.rows import mask
from jaxagents._core.types import Tree

ALL = slice(None)


def time_and_lanes(index: Any, shape: tuple[int, ...]) -> tuple[slice, Any]:
    """The two parts of an `index` into rows of this `shape`. By default the lanes are `ALL`."""
    parts = index if isinstance(index, tuple) else (index,)
    if not 1 <= len(parts) <= len(shape):
        expected = "[a:b] or [a:b, lanes]" if len(shape) == 2 else "[a:b], for steps of one lane"
        fix = "To index further axes, index that leaf."
        raise ValueError(mistake("index", expected, f"{len(parts)} indices", fix))
    time, lanes = (*parts, ALL)[:2]
    _check_time(time)
    return time, lanes


def _check_time(time: Any) -> None:
    if not isinstance(time, slice):
        fix = "For one row, write steps[t : t + 1]. To draw rows, use ja.sample_windows."
        raise TypeError(mistake("index", "a slice of time", type(time).__name__, fix))
    if is_traced(time.start, time.stop, time.step):
        fix = "They decide a shape, so make them static."
        raise TypeError(mistake("index", "Python ints as bounds", "traced ones", fix))
    if time.step not in (None, 1):
        fix = "A stride would skip rewards and episode ends. Slice the leaves that you need."
        raise ValueError(mistake("index", "consecutive rows", f"a stride of {time.step}", fix))


def take_lanes(rows: Tree, lanes: Any, num_lanes: int) -> Tree:
    """`x[:, lanes]` for each leaf."""
    if isinstance(lanes, slice):
        return jax.tree.map(lambda x: x[:, lanes], rows)
    expected = "a slice, an int, a vector of ints, or a flag a lane"
    if lanes is None or lanes is Ellipsis:
        raise TypeError(mistake("lanes", expected, lanes))
    lanes = as_array(lanes, "lanes")
    if lanes.dtype == bool and lanes.shape == (num_lanes,):
        if is_traced(lanes):
            fix = "They would decide a shape. Mask with `valid`, or pass the lanes' numbers."
            raise TypeError(mistake("lanes", "concrete flags", "traced ones", fix))
        lanes = np.flatnonzero(lanes)
    if lanes.ndim > 1 or not jnp.issubdtype(lanes.dtype, jnp.integer):
        raise TypeError(mistake("lanes", expected, f"{lanes.dtype}{list(lanes.shape)}"))
    if is_traced(lanes):
        # A lane that does not exist cannot be refused here, so it comes back as padding.
        lanes = lanes.astype(int)
        exists = ((-num_lanes <= lanes) & (lanes < num_lanes))[None]
        taken = jax.tree.map(lambda x: jnp.asarray(x)[:, lanes], rows)
        return mask(exists, taken)
    lanes = np.asarray(lanes, np.int64)
    if (outside := lanes[(lanes < -num_lanes) | (lanes >= num_lanes)]).size:
        raise ValueError(mistake("lanes", f"numbers of the {num_lanes} lanes", outside[0]))
    return jax.tree.map(lambda x: x[:, lanes], rows)
