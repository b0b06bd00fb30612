"""Steps on their way in: checked, joined to their lanes' runs, and written at the heads.

With shared observations, a run a-b-c followed by a run x-y is stored like this:

    observations    a  b  c  x  y      a ring of places
    steps           a  b  x            a ring of rows
    their places    0  1  3            each successor is in the next place
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core import runs
from jaxagents._core.arrays import as_array, namespace, sum_dtype
from jaxagents._core.checks import check_like
from jaxagents._core.draws import is_key
from jaxagents._core.errors import fail_if, is_traced, mistake
from jaxagents._core.rows import where
from jaxagents._core.runs import Flags
from jaxagents._core.types import ArrayLike, PyTree
from jaxagents.history.fields import FLAGS, Fields
from jaxagents.history.steps import Steps, checked_steps, fields_of, flags_of, with_lane_axis
from jaxagents.replay.index import BITS, Heads, ReplayState, as_bits, flag, put, select, take
from jaxagents.replay.priorities import assign


def shape_of(steps: Steps) -> tuple[int, ...]:
    """`[T]` or `[T, B]`. Anything else is refused, and steps that pass are not copied."""
    is_over_time = isinstance(steps, Steps) and len(steps.shape) in (1, 2)
    return (steps if is_over_time else checked_steps(steps)).shape


def split(steps: Steps) -> tuple[Fields, Flags]:
    """The data and the flags of checked steps, with an axis for lanes."""
    steps = with_lane_axis(steps)
    # None fields are left out, or Orbax would restore a missing field as None in silence.
    data = {name: x for name, x in fields_of(steps).items() if name not in FLAGS and x is not None}
    return data, flags_of(steps)


def stored_part(data: Fields, shared: bool) -> Fields:
    """The data that has arrays of its own in a buffer."""
    if not shared:
        return data
    if "next_observation" not in data:
        fix = "Collectors give one. For a log, see Steps.from_flat and steps.with_successors."
        expected = "a next_observation, for share_observations"
        raise ValueError(mistake("steps", expected, None, fix))
    check_like(data["next_observation"], "next_observation", data["observation"], "observation", 2)
    return {name: x for name, x in data.items() if name != "next_observation"}


def check_data(state: ReplayState, data: Fields) -> None:
    stored = stored_part(data, state.is_shared)
    check_like(stored, "steps", state.data, "the example given to init", outer_rank=2)


def as_lanes(lanes: ArrayLike | None, num_lanes: int, shape: tuple[int, ...]) -> Any:
    """The lane of each column in steps of this `shape`, or None for all lanes in their order."""
    columns = shape[1] if len(shape) > 1 else 1
    if lanes is None:
        if columns != num_lanes:
            fix = "Give a single row a time axis of 1. To add to some lanes only, pass lanes=."
            raise ValueError(mistake("steps", f"[T, {num_lanes}] rows", f"shape {shape}", fix))
        return None
    lanes = as_array(lanes, "lanes")
    if not jnp.issubdtype(lanes.dtype, jnp.integer):
        fix = "For a flag a lane, pass np.flatnonzero(flags)."
        raise TypeError(mistake("lanes", "the numbers of lanes", lanes.dtype, fix))
    if lanes.ndim > 1 or lanes.size != columns:
        expected = f"a lane for each of the {columns} columns of the steps"
        raise ValueError(mistake("lanes", expected, f"shape {lanes.shape}"))

    def describe(lanes: np.ndarray) -> str:
        expected, fix = f"distinct numbers from 0 to {num_lanes - 1}", "Give each column its own."
        return mistake("lanes", expected, lanes.tolist(), fix)

    lanes = lanes.ravel() if is_traced(lanes) else np.ravel(np.asarray(lanes))
    ranked = namespace(lanes).sort(lanes.astype(int))
    wrong = (ranked < 0).any() | (ranked >= num_lanes).any() | (ranked[1:] == ranked[:-1]).any()
    fail_if(wrong, describe, lanes)
    return lanes.astype(np.int32)


def append(
    state: ReplayState,
    data: Fields,
    flags: Flags,
    exponent: float | None,
    *,
    lanes: Any = None,
    priorities: Any = None,
    apart: Any = None,
) -> ReplayState:
    """The state after `[T, B]` more rows. It stores the fields that `state.data` has.

    `exponent` is the buffer's, since a tree from a pickle of format 1 does not know its own.
    `apart` marks the rows that do not go on from the row before, though no flag says so. By default
    that is a first row which does not start from its lane's last successor.
    """
    xp, rows, valid = namespace(state.marks), state.rows, flags.valid
    if not valid.size:
        return state
    heads = state.heads if lanes is None else select(state.heads, lanes)
    lane = xp.arange(len(state.marks), dtype=np.int32) if lanes is None else lanes
    rings = _Rings(lane, heads, rows, skipped=state.marks.size)

    same, starts_there, successor = _compared(data, heads.successor, valid)
    if apart is None:
        apart = xp.concatenate([~starts_there, xp.zeros_like(valid[1:])])
    marks, joined = marked(heads.mark, flags, same, apart)

    counts, stored = xp.cumsum(valid, 0, np.int32), dict(state.data)
    added = counts[-1]
    if state.is_shared:
        room = _shared_room(state, rings, data, valid, counts, reuses=joined & same)
    else:
        room = _plain_room(rings, valid, counts)
    for name in stored:
        is_shared = state.is_shared and name == "observation"
        stored[name] = room.observations if is_shared else put(stored[name], room.slots, data[name])

    tree = state.priorities
    if tree is not None and exponent is not None:
        new = tree.for_new_rows(priorities, valid.shape)
        # A slot that is both evicted and written gets the larger priority, which is the new one.
        changed = xp.concatenate([room.evicted, room.slots]).ravel()
        new = xp.concatenate([xp.zeros(room.evicted.shape, np.float32), new]).ravel()
        tree = tree.set(changed, new, changed < rings.skipped, exponent)

    # The step before this add is marked again, since it may now be cut.
    previous = rings.slots(heads.row[None] - 1, added[None] < rows)
    newest = xp.where(valid, xp.arange(1, len(marks), dtype=np.int32)[:, None], 0).max(0)
    heads = Heads(
        row=(heads.row + added) % rows,
        held=room.held,
        written=heads.written + added.astype(np.uint32),
        mark=xp.take_along_axis(marks, newest[None], 0)[0],
        successor=successor,
        place=room.next_place,
    )
    if lanes is not None:
        heads = jax.tree.map(lambda x, new: assign(x, lanes, new), state.heads, heads)
    marks = put(state.marks, xp.concatenate([previous, room.slots]), marks)
    return dataclasses.replace(
        state, data=stored, marks=marks, places=room.places, heads=heads, priorities=tree
    )


class _Rings(NamedTuple):
    """The `[B]` lanes that an add goes to, as they stand before it."""

    lane: Any
    heads: Heads
    rows: int
    skipped: int  # A slot past the end, which `put` skips.

    def slots(self, row: Any, wanted: Any) -> Any:
        """The slots of `[T, B]` rows, which wrap around."""
        slots = self.lane[None] * (self.rows + 1) + row % self.rows
        return namespace(self.lane, row, wanted).where(wanted, slots, self.skipped)


class _Room(NamedTuple):
    """Where an add's steps go. Of an add that is longer than the ring, only the newest are kept."""

    slots: Any  # [T, B]
    evicted: Any  # The slots of old steps that are lost, whether or not a new one lands there.
    held: Any  # How many steps each lane then holds.
    # With shared observations: their ring and `places` after the add, and each lane's next place.
    observations: PyTree = None
    places: Any = None
    next_place: Any = None


def _plain_room(rings: _Rings, valid: Any, counts: Any) -> _Room:
    """`counts` is the running count of the valid rows."""
    heads, added = rings.heads, counts[-1]
    slots = rings.slots(heads.row[None] + counts - 1, valid & (counts > added[None] - rings.rows))
    return _Room(slots, slots[:0], namespace(counts).minimum(heads.held + added, rings.rows))


def _shared_room(
    state: ReplayState, rings: _Rings, data: Fields, valid: Any, counts: Any, reuses: Any
) -> _Room:
    """Each step takes a place for its successor, and one more unless it `reuses` the last one."""
    xp, heads, rows = namespace(state.marks), rings.heads, rings.rows
    taken = xp.cumsum(xp.where(valid, 2 - reuses.astype(np.int32), 0), 0, np.int32)
    place = heads.place[None] + taken - 2
    # A step is kept only if this add's later steps overwrite neither of its two places.
    left = rows - (taken[-1:] - taken)
    kept = valid & (left >= 2)
    slots = rings.slots(heads.row[None] + counts - 1, kept)

    ring = state.data.get("observation")  # None in `HostReplay.load`'s trial, which has no data.
    if ring is not None:
        ring = put(ring, rings.slots(place, kept & ~reuses), data["observation"])
        ring = put(ring, rings.slots(place + 1, valid & (left >= 1)), data["next_observation"])
    places = put(state.places, slots, place % rows)

    # An old step is lost if this add took its row, or its observation's place. These are read from
    # the new `places`, since XLA would copy the old array to keep it readable.
    rank = xp.arange(min(2 * len(valid), rows), dtype=np.int32)[:, None]
    oldest = rings.slots((heads.row - heads.held)[None] + rank, rank < heads.held[None])
    ahead = (take(places, xp.minimum(oldest, rings.skipped - 1)) - heads.place[None]) % rows
    lost = (rank < (heads.held + counts[-1] - rows)[None]) | (ahead < taken[-1:])
    evicted = xp.where(lost, oldest, rings.skipped)
    held = heads.held + kept.sum(0, np.int32) - (evicted < rings.skipped).sum(0, np.int32)
    return _Room(slots, evicted, held, ring, places, (heads.place + taken[-1]) % rows)


def marked(last: Any, flags: Flags, same: Any, apart: Any) -> tuple[Any, Any]:
    """The marks of new rows, and which of those rows join the run of the row before.

    The marks are `[1 + T, B]`. Row 0 is each lane's `last` mark again, which may now be cut.
    `same` says which rows start from the very successor of the row before.
    """
    xp, valid, terminated = namespace(last), flags.valid, flags.terminated
    done, was_done = flags.done, flag(last, "terminated") | flag(last, "truncated")
    if flags.is_first is None:
        flags = flags.with_is_first(idle=(was_done | ~flag(last, "valid"))[None])
    is_first = flags.is_first
    is_open = flag(last, "valid") & ~flag(last, "cut")
    # Two valid rows with nothing missing between them, though an episode may end there.
    adjacent = valid & runs.preceding(valid, is_open) & (is_first | ~apart)
    joined = adjacent & ~is_first & ~runs.preceding(done, was_done)
    # A lost life terminates without a reset, so the frame stack goes on into the next run.
    lost_life = adjacent & ~is_first & runs.preceding(terminated, flag(last, "terminated")) & same

    run = (last >> len(BITS))[None] + xp.cumsum(valid & ~joined, 0, np.uint32)
    marks = run << len(BITS) | as_bits(flags._asdict() | {"follows": joined | lost_life})
    cut = xp.concatenate([~adjacent, xp.zeros_like(adjacent[:1])])
    return xp.concatenate([last[None], marks]) | as_bits({"cut": cut}), joined


def _compared(data: Fields, last: PyTree, valid: Any) -> tuple[Any, Any, PyTree]:
    """Compares each observation with the successor before it; that of row 0 is `last`.

    Gives which have the same bits, whether row 0 is equal up to rounding, and the new `last`.
    """
    xp = namespace(valid)
    if "next_observation" not in data:
        return xp.ones_like(valid), xp.ones_like(valid[:1]), None
    seen, later = data["observation"], data["next_observation"]
    earlier = jax.tree.map(lambda first, x: xp.concatenate([first[None], x[:-1]]), last, later)
    close = nearly_equal(*select((seen, earlier, valid), slice(1)))
    newest = where(valid[-1], select(later, -1), jax.tree.map(xp.zeros_like, last))
    return same_bits(seen, earlier, valid), close, newest


def same_bits(a: PyTree, b: PyTree, like: Any) -> Any:
    """Whether each pair of observations is equal bit for bit, in the shape of `like`."""
    return _all_leaves(_same_bits, a, b, like)


def nearly_equal(a: PyTree, b: PyTree, like: Any) -> Any:
    """The same, up to the rounding by which two compiled programs may differ."""
    return _all_leaves(_close, a, b, like)


def _all_leaves(test: Any, a: PyTree, b: PyTree, like: Any) -> Any:
    passed = namespace(like).ones_like(like)
    for pair in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        x, y = (jax.random.key_data(x) if is_key(x) else x for x in pair)
        axes = tuple(range(like.ndim, x.ndim))
        passed = passed & test(x.real, y.real, axes)
        if np.iscomplexobj(x):
            passed = passed & test(x.imag, y.imag, axes)
    return passed


def _same_bits(a: Any, b: Any, axes: tuple[int, ...]) -> Any:
    """Compared as floats, a NaN would differ from itself and -0.0 would equal 0.0."""
    b = b.astype(a.dtype, copy=False)
    if jnp.issubdtype(a.dtype, jnp.floating):
        a, b = (x.view(f"uint{8 * x.dtype.itemsize}") for x in (a, b))
    return (a == b).all(axes)


def _close(a: Any, b: Any, axes: tuple[int, ...]) -> Any:
    """A number may be off by its last digit, and by 16 roundings of the largest that is off.

    Numbers that are equal add no slack, or one that is large and constant would hide the rest.
    """
    digits = [jnp.finfo(x.dtype).eps for x in (a, b) if jnp.issubdtype(x.dtype, jnp.floating)]
    if not digits:
        return _same_bits(a, b, axes)
    xp, wide = namespace(a, b), sum_dtype(a, b)
    a, b = a.astype(wide), b.astype(wide)
    equal = (a == b) | (xp.isnan(a) & xp.isnan(b))
    size = xp.where(xp.isfinite(a) & ~equal, abs(a), 0)
    with np.errstate(all="ignore"):
        excess = abs(a - b) - max(map(float, digits)) * size
    excess = xp.where(equal, 0, xp.where(xp.isnan(excess), np.inf, excess))
    return excess.max(axes, initial=0) <= 16 * float(np.finfo(wide).eps) * size.max(axes, initial=0)


def lay_out(flags: Flags, lanes: int) -> tuple[tuple[Any, Any], Flags, Any]:
    """For `load`: deals the valid rows, in order, into `lanes` equal lanes, padded in front.

    Gives the `(time, lane)` that each row comes from, the flags, and which rows are `apart`.
    """
    xp, valid = namespace(flags.valid), flags.valid
    each, odd = xp.divmod(valid.sum(dtype=np.int32), lanes)
    counts = each + (xp.arange(lanes, dtype=np.int32) < odd).astype(np.int32)
    back = xp.arange(-(-valid.size // lanes), 0, -1, dtype=np.int32)[:, None]
    rank = xp.maximum(xp.cumsum(counts, dtype=np.int32)[None] - back, 0)
    by_lane, numbers = valid.T.ravel(), xp.arange(valid.size + 1, dtype=np.int32)
    ranks = xp.where(by_lane, xp.cumsum(by_lane, dtype=np.int32) - 1, valid.size)
    row_of_rank = assign(xp.zeros_like(numbers), ranks, numbers[:-1])
    lane, time = xp.divmod(row_of_rank[rank], max(len(valid), 1))

    flags = jax.tree.map(lambda x: x[time, lane] & (back <= counts[None]), flags.with_ends_marked())
    is_divided = (back == 1) & flags.valid & ~flags.terminated
    flags = flags._replace(truncated=flags.truncated | is_divided)
    return (time, lane), flags, ~runs.preceding(valid, False)[time, lane]


def surely_fits(state: ReplayState, shape: tuple[int, ...]) -> bool:
    """Whether `load` has room for steps of this shape, whatever they hold."""
    return (1 + state.is_shared) * -(-math.prod(shape) // len(state.marks)) <= state.rows


def check_all_held(state: ReplayState, valid: Any) -> None:
    """Refuses a `load` that dropped a row."""

    def describe(held: object, due: object) -> str:
        fix = "Raise it, or load the newest rows alone: steps[-k:]. Each lane has an equal share"
        fix += ", and a run's final observation takes a place too." if state.is_shared else "."
        return mistake("capacity", f"room for all {due} steps", f"room for {held} of them", fix)

    held, due = state.size(), valid.sum(dtype=np.int32)
    fail_if(held < due, describe, held, due)
