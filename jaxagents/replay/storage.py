"""Moving rows in and out of `[lanes, rows + 1, ...]` arrays, on a device or in NumPy.

A plan names the slots of each field. A field that is not stored is a view of the observations.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents.history.fields import Fields

Slots = dict[str, Any]


def take(data: Fields, sources: Slots) -> Fields:
    """Each field's rows, `[*slots.shape, ...]`. NumPy slots read NumPy arrays."""
    return {
        name: jax.tree.map(lambda x, slots=slots: _take(x, slots), data[_stored(name, data)])
        for name, slots in sources.items()
    }


def put(data: Fields, rows: Fields, targets: Slots) -> Fields:
    """`data` with the last `len(slots)` of each field's `rows`. Slots past the end are skipped.

    NumPy slots change NumPy arrays in place.
    """
    data = dict(data)
    for name, slots in targets.items():
        stored = _stored(name, data)
        data[stored] = jax.tree.map(
            lambda x, new, slots=slots: put_rows(x, slots, new[len(new) - len(slots) :]),
            data[stored],
            rows[name],
        )
    return data


def get(x: Any, index: jax.Array) -> jax.Array:
    return x.at[index].get(mode="promise_in_bounds")


def put_rows(x: Any, slots: Any, new: Any) -> Any:
    rows = _flat(x)
    if not isinstance(slots, np.ndarray):
        if slots.size == 1:  # XLA would make this a slice update, and copy the array around it.
            slots, new = jnp.append(slots, len(rows)), jnp.concatenate([new, new])
            slots = slots.reshape(new.shape[: new.ndim - rows.ndim + 1])
        return rows.at[slots].set(new, mode="drop").reshape(x.shape)
    # Skipped rows pass through the spare one, since picking out the others would copy them.
    spare = x.shape[1] - 1
    rows[np.where(slots < len(rows), slots, spare)] = new
    rows[spare] = 0
    return x


def _take(x: Any, slots: Any) -> Any:
    rows = _flat(x)
    return rows.take(slots, 0) if isinstance(slots, np.ndarray) else get(rows, slots)


def _flat(x: Any) -> Any:
    return x.reshape(math.prod(x.shape[:2]), *x.shape[2:])


def _stored(name: str, data: Fields) -> str:
    return name if name in data else "observation"
