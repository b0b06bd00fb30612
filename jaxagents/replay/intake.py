"""Steps on their way in: checked for `add`, and laid out in a buffer's lanes for `load`."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxagents._core.checks import check_like, check_shape
from jaxagents._core.errors import fail_if, mistake
from jaxagents.history.fields import FLAGS, Fields, interrupted, is_first_of
from jaxagents.history.steps import Steps, fields_of, in_lanes
from jaxagents.replay.ring import ReplayState
from jaxagents.replay.shared import SharedState


def split(steps: Steps) -> tuple[Fields, Fields]:
    """The data and the flags, with an axis for lanes."""
    data = fields_of(steps)
    if len(steps.shape) == 1:
        data = jax.tree.map(lambda x: x[:, None], data)
    flags = {name: data.pop(name) for name in FLAGS}
    # Orbax would restore a missing field as None without complaint.
    return {name: x for name, x in data.items() if x is not None}, flags


def stored_part(steps: Steps, num_lanes: int | None, shared: bool) -> Fields:
    """Checks the steps, and gives the data that has arrays of its own in a buffer."""
    data, _ = split(in_lanes(steps, num_lanes))
    if shared:
        if "next_observation" not in data:
            fix = "Collectors give one. For a log, see Steps.from_flat and steps.with_successors."
            expected = "a next_observation, for share_observations"
            raise ValueError(mistake("steps", expected, None, fix))
        successor = data.pop("next_observation")
        check_like(successor, "next_observation", data["observation"], "observation", 2)
    return data


def check_rows(
    state: ReplayState, steps: Steps, priorities: jax.Array | None, num_lanes: int | None
) -> None:
    """Checks that the steps are like those that the state holds."""
    data = stored_part(steps, num_lanes, isinstance(state, SharedState))
    check_like(data, "steps", state.data, "the example given to init", outer_rank=2)
    if priorities is not None:
        check_shape(priorities, "priorities", steps.shape, "the steps")


def lay_out(state: ReplayState, flags: Fields) -> tuple[jax.Array | None, Fields]:
    """For `load`: which flattened rows go where, or None if they stay as they are; and the flags.

    Valid rows are moved up to the end of their lane, so each boundary is written into the flags.
    """
    (length, given_lanes), lanes, rows = flags["valid"].shape, len(state.fresh), state.rows
    if given_lanes == lanes and (isinstance(state, SharedState) or length <= rows):
        return None, flags
    valid, ends = jnp.asarray(flags["valid"]), jnp.asarray(interrupted(flags))
    if given_lanes == lanes:
        counts = valid.sum(0, jnp.int32)
        ends = ends.at[-1].set(False)  # These runs carry on in the next add.
    else:
        each, odd = jnp.divmod(valid.sum(dtype=jnp.int32), lanes)
        counts = each + (jnp.arange(lanes, dtype=jnp.int32) < odd).astype(jnp.int32)
    flags = flags | {"truncated": flags["truncated"] | ends, "is_first": is_first_of(flags)}

    back = jnp.arange(min(-(-valid.size // lanes), rows), 0, -1, dtype=jnp.int32)[:, None]
    rank = jnp.maximum(jnp.cumsum(counts, dtype=jnp.int32)[None] - back, 0)
    by_lane = jnp.flatnonzero(valid.T, size=valid.size).astype(jnp.int32)[rank]
    lane, time = jnp.divmod(by_lane, max(length, 1))
    source = time * given_lanes + lane
    flags = {name: jnp.ravel(x)[source] & (back <= counts[None]) for name, x in flags.items()}
    if given_lanes != lanes:
        flags["truncated"] |= (back == 1) & flags["valid"] & ~flags["terminated"]
    return source, flags


def check_all_held(state: ReplayState, valid: Any) -> None:
    """Refuses a `load` that dropped a row. Where the shapes rule that out, it adds no callback."""
    places = 2 if isinstance(state, SharedState) else 1
    if places * -(-valid.size // len(state.fresh)) <= state.rows:
        return

    def describe(held: object, due: object) -> str:
        fix = "Raise it, or load the newest rows alone: steps[-k:]. Each lane has an equal share"
        fix += ", and a run's final observation takes a place too." if places == 2 else "."
        return mistake("capacity", f"room for all {due} steps", f"room for {held} of them", fix)

    held, due = state.size(), valid.sum(dtype=jnp.int32)
    fail_if(held < due, describe, held, due)
