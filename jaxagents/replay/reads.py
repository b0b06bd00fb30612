"""Reading a replay: windows, n-step transitions and goals, as compiled functions of its state."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxagents._core.arrays import as_fraction
from jaxagents._core.checks import check_like, check_shape
from jaxagents._core.draws import uniform_below
from jaxagents._core.errors import mistake
from jaxagents._core.types import ArrayLike, PyTree
from jaxagents.history.fields import FLAGS
from jaxagents.history.steps import Steps, from_fields
from jaxagents.history.windows import Pad, finite_where_unused, n_step_sum
from jaxagents.replay import index
from jaxagents.replay.index import GONE, Handles, ReplayState, Rows, flag, get, same_run, take
from jaxagents.replay.priorities import fractions


class ReplaySample(NamedTuple):
    """Windows of steps, as a replay's `sample` and `windows` give them.

    Attributes:
        steps: `[before + length, num_windows]`. Row `before` holds the windows' starts.
        indices: An opaque pytree that names the rows, for `set_priorities`, `set_extras` and
            `sample_future` of the buffer that they came from.
        probabilities: `[num_windows]`, each start's chance of being drawn, or zero if it is
            invalid. With priorities and `cross_episodes`, that of a lane's first or last whole
            window includes the chances of the steps beyond its start.
    """

    steps: Steps
    indices: Handles
    probabilities: jax.Array

    def importance_weights(self, exponent: ArrayLike = 1.0) -> jax.Array:
        """`[num_windows]` weights for the loss, which undo the bias of drawing by priority.

            weight = (smallest probability of the valid windows / probability) ** exponent

        So the largest is 1. An invalid window gets 0.

        Args:
            exponent: A scalar from 0, for no correction, to 1, for a full one.
        """
        return _importance_weights(self.probabilities, exponent)


class Transitions(NamedTuple):
    """A batch whose targets are `reward + discount * value(next_observation)`.

    A replay's `sample_transitions` gives it. Every array leads with `[batch_size]`.

    Attributes:
        observation: The drawn step's, or the stack of frames that ends in it.
        action: The drawn step's.
        reward: The discounted sum over the steps that the transition spans.
        discount: What the successor's value counts for, shaped like `reward`. It is zero after a
            termination, but not at a time limit.
        next_observation: The successor of the last step spanned. Where `discount` is zero, each
            NaN or infinity in it is made zero, so that a simulation that ends by blowing up spoils
            no target.
        extras: The drawn step's.
        info: The drawn step's.
        valid: False where nothing could be drawn, or a stack's earlier frames are gone. Such a row
            holds zeros.
        indices: An opaque pytree that names the rows, for `set_priorities`, `set_extras` and
            `sample_future` of the buffer that they came from.
        probabilities: Each step's chance of being drawn, or zero if it is not `valid`.
    """

    observation: PyTree
    action: PyTree
    reward: jax.Array
    discount: jax.Array
    next_observation: PyTree
    extras: PyTree
    info: PyTree
    valid: jax.Array
    indices: Handles
    probabilities: jax.Array

    def importance_weights(self, exponent: ArrayLike = 1.0) -> jax.Array:
        """`[batch_size]` weights for the loss, which undo the bias of drawing by priority.

            weight = (smallest probability of the valid rows / probability) ** exponent

        So the largest is 1. A row that is not `valid` gets 0.

        Args:
            exponent: A scalar from 0, for no correction, to 1, for a full one.
        """
        return _importance_weights(self.probabilities, exponent)


def _importance_weights(probabilities: jax.Array, exponent: ArrayLike) -> jax.Array:
    check_shape(exponent, "exponent", (), "any one number")
    drawn = probabilities > 0
    safe = jnp.where(drawn, probabilities, 1)
    ratios = safe.min(-1, keepdims=True, initial=1) / safe
    return jnp.where(drawn, ratios ** as_fraction(exponent, "exponent"), 0)


@partial(jax.jit, static_argnums=(2, 3, 4, 5))
def sample(
    state: ReplayState, key: jax.Array, count: int, length: int, before: int, pad: Pad
) -> ReplaySample:
    return _in_runs(state, *_draw(state, key, count), length, before, pad)


@partial(jax.jit, static_argnums=(2, 3, 4))
def windows(state: ReplayState, rows: Any, length: int, before: int, pad: Pad) -> ReplaySample:
    ranks = rows.astype(jnp.uint32)
    ranks = jnp.where(ranks.astype(rows.dtype) == rows, ranks, GONE)  # 64 bits must not wrap.
    return _in_runs(state, *_ranked(state.heads.held, lambda _: ranks), length, before, pad)


@partial(jax.jit, static_argnums=(2, 3, 4))
def sample_across(
    state: ReplayState, key: jax.Array, count: int, length: int, before: int
) -> ReplaySample:
    """Windows that lie between a lane's oldest step and its newest, whatever runs those are in."""
    total, most = before + length, state.rows - state.is_shared
    if total > most:
        expected, fix = f"at most the {most} steps of a lane", "Raise the capacity."
        raise ValueError(mistake("before + length", expected, total, fix))
    # A start may have `choices` ages, from `youngest` up.
    youngest, choices = length - 1, jnp.maximum(state.heads.held - (total - 1), 0)
    if state.priorities is None:
        (lane, age), chances = _ranked(choices, partial(uniform_below, key, count=count))
        age = start = age + youngest
    else:
        # A drawn step near either end of its lane has no whole window, so its start moves inwards.
        # Otherwise the newest steps, which have the top priority, would waste most draws.
        (lane, age), chances = _draw(state, key, count)
        oldest = get(choices, lane).astype(jnp.uint32) + youngest - 1
        start = jnp.clip(age, youngest, oldest)
        # A start's chance is that of all the steps that lead to it, and those are in its window.
        ages = start[None] + before - jnp.arange(total, dtype=jnp.uint32)[:, None]
        leads = jnp.clip(ages, youngest, oldest[None]) == start[None]
        shares = state.priorities.chances(index.slots_of(state, Rows(lane[None], ages)))
        is_whole = (chances > 0) & (get(choices, lane) > 0)
        chances = jnp.where(is_whole, jnp.where(leads, shares, 0).sum(0), 0)
    age, start = (jnp.where(chances > 0, x, GONE) for x in (age, start))
    usable, shift = jnp.where(chances > 0, length, 0), (start - age).astype(jnp.int32)
    handles = index.handles_of(state, Rows(lane, age), usable, before, length, shift)
    return ReplaySample(_across_runs(state, Rows(lane, start), length, before), handles, chances)


@jax.jit
def to_steps(state: ReplayState) -> Steps:
    """One window a lane, which ends at its newest step."""
    lane = jnp.arange(len(state.marks), dtype=jnp.uint32)
    return _across_runs(state, Rows(lane, jnp.zeros_like(lane)), 1, state.rows - 1)


@partial(jax.jit, static_argnums=(3, 4, 5, 6))
def transitions(
    state: ReplayState, key: jax.Array, discount: Any, count: int, n: int, stack: int, pad: Pad
) -> Transitions:
    _require_successors(state, "sample_transitions")
    starts, chances = _draw(state, key, count)
    frames, valid = _frames(state, starts, stack or 1, pad)
    slots, marks = index.around(state, starts, 0, min(n, state.rows))
    ahead = same_run(marks, marks[:1]) & valid[None]
    slots = _only(state, ahead, slots)
    rewards = _field(state, "reward", slots)
    reward, discount, taken = n_step_sum(rewards, flag(marks, "terminated"), ahead, discount)
    last = Rows(starts.lane, jnp.where(valid, starts.age + 1 - taken.astype(jnp.uint32), GONE))
    first = {name: take(state.data.get(name), slots[0]) for name in ("action", "extras", "info")}
    return Transitions(
        observation=_field(state, "observation", frames if stack else slots[0]),
        reward=reward,
        discount=discount,
        next_observation=finite_where_unused(_successors(state, last, stack, pad)[0], discount),
        valid=valid,
        indices=index.handles_of(state, starts, valid, 0, 1),
        probabilities=jnp.where(valid, chances, 0),
        **first,
    )


@partial(jax.jit, static_argnums=(4, 5, 6, 7))
def goals(
    state: ReplayState,
    key: jax.Array,
    handles: Handles,
    discount: Any,
    horizon: int,
    clip: bool,
    stack: int | None,
    pad: Pad,
) -> tuple[PyTree, jax.Array]:
    """The goal at distance `d` is the successor of the step `d - 1` after the start."""
    _require_successors(state, "sample_future")
    if min(horizon, state.rows) > index.MOST_RUNS:
        fix = "The length of the longest episode is enough."
        raise ValueError(mistake("horizon", f"at most {index.MOST_RUNS}", horizon, fix))
    starts = index.start_rows(state, handles)
    reach = _reach(state, starts, min(horizon, state.rows))
    limit = jnp.full_like(reach, min(horizon, 2**31)) if clip else reach
    # The key that drew the starts would otherwise tie each distance to its start.
    key = jax.random.fold_in(key, 0x60A1)
    skipped = uniform_below(key, limit, len(limit))
    if discount is not None:
        discount = jax.lax.stop_gradient(jnp.asarray(discount, jnp.float32))
        skipped = jnp.where(discount < 1, _geometric(key, discount, limit), skipped)
    skipped = _once(jnp.minimum(skipped, jnp.maximum(reach, 1) - 1))
    last = Rows(starts.lane, jnp.where(reach > 0, starts.age - skipped, GONE))
    goal, found = _successors(state, last, stack, pad)
    distance = jnp.where(found, skipped + 1, 0).astype(jnp.int32)
    return jax.tree.map(lambda x: x.reshape(handles.lane.shape + x.shape[1:]), (goal, distance))


def _draw(state: ReplayState, key: jax.Array, count: int) -> tuple[Rows, jax.Array]:
    """Steps and their probabilities. If none can be drawn, steps that are gone and zeros."""
    if state.priorities is None:
        return _ranked(state.heads.held, partial(uniform_below, key, count=count))
    slots, chances = state.priorities.draw(key, count)
    lane, row = jnp.divmod(slots.astype(jnp.uint32), jnp.uint32(state.rows + 1))
    age = (get(state.heads.row, lane).astype(jnp.uint32) + (state.rows - 1) - row) % state.rows
    return Rows(lane, jnp.where(chances > 0, age, GONE)), chances


def _ranked(sizes: jax.Array, choose: Callable[[jax.Array], jax.Array]) -> tuple[Rows, jax.Array]:
    """Numbers the newest `sizes` steps of each lane, oldest first, and finds the chosen ones.

    `choose` is given how many there are. Each comes with a uniform draw's probability.
    """
    ends = jnp.cumsum(sizes, dtype=jnp.uint32)
    ranks = _once(jnp.minimum(choose(ends[-1]), GONE))

    def is_reached(lane: jax.Array) -> jax.Array:
        return get(ends, jnp.minimum(lane, len(ends)) - 1) <= ranks

    lane = _once(_last_passing(is_reached, len(ends), ranks))
    exists, chance = ranks < ends[-1], 1 / jnp.maximum(ends[-1], 1).astype(jnp.float32)
    age = jnp.where(exists, get(ends, lane) - 1 - ranks, GONE)
    return Rows(lane, _once(age)), jnp.where(exists, chance, 0)


def _last_passing(test: Callable[[jax.Array], jax.Array], limit: int, like: jax.Array) -> jax.Array:
    """A binary search for the largest `k < limit` that passes a test, as all smaller ones do."""
    found = jnp.zeros_like(like)
    for digit in reversed(range((limit - 1).bit_length())):
        found = jnp.where(test(found + 2**digit), found + 2**digit, found)
    return jnp.minimum(found, limit - 1)


def _in_runs(
    state: ReplayState, starts: Rows, chances: jax.Array, length: int, before: int, pad: Pad
) -> ReplaySample:
    slots, marks = index.around(state, starts, before, length)
    wanted = same_run(marks, marks[before][None])
    marks = jnp.where(wanted, marks, 0)
    valid = flag(marks, "valid")
    usable = valid[before:].sum(0, jnp.int32)
    if pad == "edge":
        time = jnp.arange(before + length, dtype=jnp.int32)[:, None]
        first = before - valid[:before].sum(0, jnp.int32)
        nearest = jnp.maximum(jnp.minimum(time, before + usable[None] - 1), first[None])
        slots, wanted = jnp.take_along_axis(slots, nearest, 0), usable[None] > 0
    steps = _steps(state, _only(state, wanted, slots), marks)
    return ReplaySample(steps, index.handles_of(state, starts, usable, before, length), chances)


def _across_runs(state: ReplayState, starts: Rows, length: int, before: int) -> Steps:
    slots, marks = index.around(state, starts, before, length)
    # The gap after a cut step is not stored, so that step is marked truncated.
    marks |= index.as_bits({"truncated": flag(marks, "cut") & ~flag(marks, "terminated")})
    return _steps(state, _only(state, flag(marks, "valid"), slots), marks)


def _steps(state: ReplayState, slots: jax.Array, marks: jax.Array) -> Steps:
    names = (*state.data, "next_observation") if state.is_shared else state.data
    data = {name: _field(state, name, slots) for name in names}
    flags = {name: flag(marks, name) for name in FLAGS}
    return from_fields(data | flags)


def _reach(state: ReplayState, starts: Rows, most: int) -> jax.Array:
    """How many steps each run has from its start on, up to `most`."""

    def mark_after(steps: jax.Array) -> jax.Array:
        return take(state.marks, index.slots_of(state, Rows(starts.lane, starts.age - steps)))

    own = mark_after(jnp.zeros_like(starts.age))
    last = _last_passing(lambda steps: same_run(mark_after(steps), own), most, starts.age)
    return jnp.where(flag(own, "valid"), last + 1, 0)


def _geometric(key: jax.Array, discount: jax.Array, limit: jax.Array) -> jax.Array:
    """`k < limit` with a chance in proportion to `discount ** k`, by inverting their sum."""
    rate = jnp.log(jnp.clip(discount, 1e-30, 1 - 2**-24))
    most = jnp.maximum(limit, 1).astype(jnp.float32)
    share = fractions(key, len(limit)) * jnp.expm1(rate * most)
    return jnp.minimum((jnp.log1p(share) / rate).astype(jnp.uint32), jnp.maximum(limit, 1) - 1)


def _frames(state: ReplayState, rows: Rows, count: int, pad: Pad) -> tuple[jax.Array, jax.Array]:
    """The `[N, count]` slots of an actor's frames at these steps, and whether all are held."""
    slots, marks = index.around(state, rows, count - 1, 1)
    time = jnp.arange(count, dtype=jnp.int32)[:, None]
    # The frames go back to the newest step that does not follow the one before it.
    first = jnp.where(flag(marks, "follows"), 0, time).max(0, keepdims=True)
    enough = flag(marks, "is_first") | (flag(marks, "valid") & (time == 0))
    whole = (enough & (time == first)).any(0)
    padding = jnp.take_along_axis(slots, first, 0) if pad == "edge" else state.spare
    return _only(state, whole[None], jnp.where(time >= first, slots, padding)).T, whole


def _successors(state: ReplayState, rows: Rows, stack: int | None, pad: Pad) -> tuple[PyTree, Any]:
    """The steps' `next_observation`, or the stacks that end in it; and which of them are held."""
    frames, whole = _frames(state, rows, max((stack or 1) - 1, 1), pad)
    if stack is None or stack == 1:
        return _field(state, "next_observation", frames if stack else frames[:, 0]), whole
    if state.is_shared:  # Frames and successors are in one array, so one gather takes both.
        newest = _place_of(state, frames[:, -1:], 1)
        places = jnp.hstack([_place_of(state, frames, 0), newest])
        return take(state.data["observation"], places), whole
    earlier = take(state.data["observation"], frames)
    newest = take(state.data["next_observation"], frames[:, -1:])
    check_like(newest, "next_observation", earlier, "observation", 2)
    return jax.tree.map(lambda *x: jnp.concatenate(x, 1), earlier, newest), whole


def _field(state: ReplayState, name: str, slots: jax.Array) -> PyTree:
    if state.is_shared and name in ("observation", "next_observation"):
        return take(state.data["observation"], _place_of(state, slots, int(name != "observation")))
    return take(state.data[name], slots)


def _place_of(state: ReplayState, slots: jax.Array, later: int) -> jax.Array:
    """Where the steps' shared observations are kept, or with `later=1` their successors."""
    place = (take(state.places, slots).astype(jnp.uint32) + later) % state.rows
    return _only(state, slots != state.spare, slots - slots % (state.rows + 1) + place)


def _only(state: ReplayState, wanted: jax.Array, slots: jax.Array) -> jax.Array:
    """The `wanted` slots, and the spare one in place of the others."""
    return _once(jnp.where(wanted, slots, state.spare))


def _once(x: jax.Array) -> jax.Array:
    """Returns `x`, a uint32 below 2**32 - 1, unchanged.

    XLA repeats cheap arithmetic in each kernel that reads its result, but never a division. So
    this remainder has it work out `x` once.
    """
    return jax.lax.rem(x, jnp.uint32(2**32 - 1))


def _require_successors(state: ReplayState, verb: str) -> None:
    if not state.is_shared and "next_observation" not in state.data:
        fix = "Add steps that have one. With share_observations=True it costs almost no memory."
        raise ValueError(mistake(verb, "a buffer that holds next_observation", "none in it", fix))
