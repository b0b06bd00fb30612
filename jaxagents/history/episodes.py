"""Laying separate episodes end to end."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.arrays import as_arrays, namespace
from jaxagents._core.checks import check_like
from jaxagents._core.errors import is_traced, mistake, static_int
from jaxagents.history.fields import FIELDS, Fields, mark_interrupted_ends


def concatenate(episodes: list[Fields], capacity: int | None) -> Fields:
    """The work of `Steps.from_episodes`. Concrete episodes are joined on the host."""
    for number, episode in enumerate(episodes):
        if np.ndim(episode["terminated"]) != 1:
            fix = "Call flatten() on a [T, B] rollout."
            found = f"shape {np.shape(episode['terminated'])}"
            raise ValueError(mistake(f"episode {number}", "[T] steps", found, fix))
    traced = is_traced(episodes)

    def convert(x: Any) -> Any:
        on_device = traced or jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return jnp.asarray(x) if on_device else np.asarray(x)

    # Empty episodes are left out, since their dtypes mean little, unless there are no others.
    numbered = [(i, each) for i, each in enumerate(episodes) if len(each["reward"])]
    numbered = numbered or [(0, episodes[0] if episodes else _no_steps())]
    parts = [
        mark_interrupted_ends(jax.tree.map(convert, as_arrays(each, f"episode {i}")))
        for i, each in numbered
    ]
    reward_dtype = jnp.result_type(*{part["reward"].dtype for part in parts})
    for (number, _), part in zip(numbered, parts, strict=True):
        part["reward"] = part["reward"].astype(reward_dtype)
        check_like(part, f"episode {number}", parts[0], f"episode {numbered[0][0]}", outer_rank=1)

    total = sum(len(part["reward"]) for part in parts)
    capacity = total if capacity is None else static_int(capacity, "capacity")
    if capacity < total:
        ends = np.cumsum([len(part["reward"]) for part in parts])
        fix = f"Raise it: episode {numbered[np.argmax(ends > capacity)][0]} is the first left over."
        raise ValueError(mistake("capacity", f"room for {total} steps", capacity, fix))

    def join(*leaves: Any) -> Any:
        xp, first = namespace(*leaves), leaves[0]
        padding = xp.zeros_like(first, shape=(capacity - total, *first.shape[1:]))
        return xp.concatenate([*leaves, padding])

    return jax.tree.map(join, *parts)


def _no_steps() -> Fields:
    flags = dict.fromkeys(("terminated", "truncated", "valid"), np.zeros(0, bool))
    return dict.fromkeys(FIELDS) | flags | {"reward": np.zeros(0, np.float32)}
