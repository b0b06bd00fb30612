"""`ReplayBuffer`: recent steps on a device, in a state that is passed in and returned."""

from __future__ import annotations

import dataclasses
import math
import weakref
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp

from jaxagents._core.arrays import as_arrays, as_real
from jaxagents._core.errors import is_traced, mistake, require_concrete, static_int, warn
from jaxagents._core.moving import take_rows
from jaxagents._core.types import ArrayLike, PyTree
from jaxagents.history import Steps
from jaxagents.history.fields import Fields
from jaxagents.history.steps import checked_steps
from jaxagents.history.windows import Pad
from jaxagents.replay import edits, intake, shared, storage
from jaxagents.replay.goals import ReadGoals
from jaxagents.replay.index import Indices, ShiftedIndices, check_indices
from jaxagents.replay.ring import ReplayState
from jaxagents.replay.shared import SharedState
from jaxagents.replay.transitions import ReadTransitions, Transitions
from jaxagents.replay.windows import ReadAll, ReadWindows, ReplaySample

_COSTLY_COPY = 2**26  # In bytes.
_WARNED: weakref.WeakSet[ReplayBuffer] = weakref.WeakSet()


class Read(Protocol):
    """A verb that reads, with its arguments."""

    def plan(self, state: ReplayState) -> tuple[storage.Slots, Any]:
        """The slots to read of each field, and all else that the index has to say."""

    def finish(self, rows: Fields, planned: Any, /) -> Any:
        """The result, from those rows."""


@dataclasses.dataclass(frozen=True)
class ReplayBuffer:
    """Keeps the newest `capacity // num_lanes` rows of each lane. All its state is passed in.

    To add in place, donate the state: `jax.jit(buffer.add, donate_argnums=0)`.

    Args:
        capacity: In steps, over all lanes.
        num_lanes: The `B` of the `[T, B]` steps that are added.
        priority_exponent: Draws starts in proportion to `priority ** priority_exponent`. By
            default they are drawn uniformly.
        share_observations: Stores a `next_observation` only where it is not the next step's
            observation. Each of those takes one place out of `capacity`; invalid rows take none.

    >>> steps = Steps(jnp.arange(6), None, jnp.ones(6), jnp.zeros(6, bool))
    >>> buffer = ReplayBuffer(capacity=4, num_lanes=1)
    >>> state = buffer.add(buffer.init(steps), steps)
    >>> pairs = buffer.sample(state, jax.random.key(0), num_windows=50, length=2).steps
    >>> sorted(set(map(tuple, pairs.observation.T[pairs.valid[1]].tolist())))
    [(2, 3), (3, 4), (4, 5)]
    """

    capacity: int
    num_lanes: int
    _: dataclasses.KW_ONLY
    priority_exponent: float | None = None
    share_observations: bool = False

    def __post_init__(self) -> None:
        lanes = static_int(self.num_lanes, "num_lanes", 1)
        if not lanes <= static_int(self.capacity, "capacity") < 2**30:
            expected, fix = f"from num_lanes={lanes} to 2**30", "It counts steps over all lanes."
            raise ValueError(mistake("capacity", expected, self.capacity, fix))
        exponent = self.priority_exponent
        require_concrete(exponent, "priority_exponent", "Pass a Python number.")
        if exponent is not None and (jnp.ndim(exponent) or not 0 <= exponent < math.inf):
            raise ValueError(mistake("priority_exponent", "a number from 0 up", exponent))
        # Plain numbers, which hash and take the dtype of whatever they meet.
        exponent = None if exponent is None else float(exponent)
        vars(self).update(capacity=int(self.capacity), num_lanes=lanes, priority_exponent=exponent)
        vars(self).update(share_observations=bool(self.share_observations))
        if self.share_observations and self._rows < 2:
            expected, fix = f"at least {2 * lanes}", "Each lane holds a step and its successor."
            raise ValueError(mistake("capacity", expected, self.capacity, fix))

    def init(self, steps: Steps) -> ReplayState:
        """An empty buffer for steps like these `[T, B]` arrays or `ShapeDtypeStruct`s."""
        return self._empty(steps, self.num_lanes)

    def add(
        self, state: ReplayState, steps: Steps, *, priorities: ArrayLike | None = None
    ) -> ReplayState:
        """Appends `[T, B]` steps, over the oldest. Runs carry on from one call to the next.

        A step gets the largest priority so far, unless `priorities`, `[T, B]`, gives it one.
        """
        self._check(state)
        steps = as_arrays(steps, "steps")
        if priorities is not None:
            priorities = self._as_priorities(priorities, "priorities")
        added = _add(self, state, steps, priorities)
        if self not in _WARNED and not is_traced(added):
            _warn_if_costly(self, state, steps)
        return added

    def size(self, state: ReplayState) -> jax.Array:
        """How many valid steps it holds."""
        self._check(state)
        return state.size()

    def can_sample(self, state: ReplayState, minimum: int | jax.Array = 1) -> jax.Array:
        """Whether it holds `minimum` valid steps, and has one that can be drawn."""
        enough = self.size(state) >= minimum
        return enough if state.priorities is None else enough & (state.priorities.total > 0)

    def sample(
        self,
        state: ReplayState,
        key: jax.Array,
        *,
        num_windows: int,
        length: int,
        before: int = 0,
        cross_episodes: bool = False,
    ) -> ReplaySample:
        """Draws windows as `sample_windows` does. They also stop at the write head.

        With `cross_episodes` they have their full length instead: they run on over episode ends,
        which `is_first` marks, and are wholly invalid until a lane holds enough.
        """
        read = ReadWindows.checked(key, num_windows, length, before, cross_episodes)
        return self._read(state, read)

    def sample_transitions(
        self,
        state: ReplayState,
        key: jax.Array,
        batch_size: int,
        *,
        discount: ArrayLike,
        n: int = 1,
        stack: int | None = None,
        pad: Pad = "zeros",
    ) -> Transitions:
        """Draws steps whose targets are `reward + discount * value(next_observation)`.

        Args:
            discount: A scalar in [0, 1].
            n: How many steps a target spans, or as many as its run has left.
            stack: Makes both observations `[batch_size, stack, ...]`, oldest frame first. A step
                whose earlier frames are gone is not `valid`.
            pad: What precedes an episode's first frame: `"zeros"`, or copies of it (`"edge"`).

        >>> steps = Steps([0, 1], None, [1.0, 2.0], [False, False], next_observation=[1, 2])
        >>> buffer = ReplayBuffer(8, 1, share_observations=True)
        >>> state, key = buffer.load(steps), jax.random.key(0)
        >>> batch = buffer.sample_transitions(state, key, 20, discount=0.5, n=2)
        >>> sorted(set(zip(batch.reward.tolist(), batch.discount.tolist())))
        [(2.0, 0.25), (2.0, 0.5)]
        """
        return self._read(state, ReadTransitions.checked(key, batch_size, discount, n, stack, pad))

    def sample_future(
        self,
        state: ReplayState,
        key: jax.Array,
        indices: Indices | ShiftedIndices,
        *,
        horizon: int,
        discount: ArrayLike | None = None,
    ) -> tuple[PyTree, jax.Array]:
        """`(goal, distance)`: the observation from 1 to `horizon` steps after each drawn start.

        It stays in the run, whose final observation counts. Each distance in reach is equally
        likely, or in proportion to `discount ** distance`. A start that is gone gives zeros.

        >>> steps = Steps([0, 1], None, [0.0, 0.0], [False, True], next_observation=[1, 2])
        >>> buffer, key = ReplayBuffer(8, 1), jax.random.key(0)
        >>> state = buffer.load(steps)
        >>> batch = buffer.sample_transitions(state, key, 50, discount=0.9)
        >>> goal, distance = buffer.sample_future(state, key, batch.indices, horizon=5)
        >>> sorted(set(zip(batch.observation.tolist(), goal.tolist(), distance.tolist())))
        [(0, 1, 1), (0, 2, 2), (1, 2, 1)]
        """
        return self._read(state, ReadGoals.checked(key, indices, horizon, discount))

    def set_priorities(
        self, state: ReplayState, indices: Indices | ShiftedIndices, priorities: ArrayLike
    ) -> ReplayState:
        """Sets the priorities of sampled starts; among duplicates the largest wins.

        It skips rows overwritten since, and priorities that are negative, infinite or NaN. A
        transition that lacked its earlier frames gets zero, whatever is passed.
        """
        priorities = self._as_priorities(priorities, "set_priorities")
        check_indices(indices)
        self._check(state)
        tree = _new_priorities(state, indices, priorities, self.priority_exponent)
        return dataclasses.replace(state, priorities=tree)

    def set_extras(
        self,
        state: ReplayState,
        indices: Indices | ShiftedIndices,
        extras: PyTree,
        *,
        before: int = 0,
        cross_episodes: bool = False,
    ) -> ReplayState:
        """Writes `[before + length, num_windows]` extras back over the windows of a sample.

        It skips padding, and rows overwritten since. Some of a dict's keys will do. Where windows
        overlap, the last wins.
        """
        self._check(state)
        stored, extras = state.data.get("extras"), as_arrays(extras, "extras")
        before = static_int(before, "before")
        length = edits.extras_length(stored, indices, extras, before, bool(cross_episodes))
        part = _new_extras(state, indices, extras, before, length)
        data = state.data | {"extras": edits.with_part(stored, part)}
        return dataclasses.replace(state, data=data)

    def to_steps(self, state: ReplayState) -> Steps:
        """What it holds, as `[capacity // num_lanes, num_lanes]`: oldest first, padded in front."""
        return self._read(state, ReadAll())

    def load(self, steps: Steps) -> ReplayState:
        """A fresh state that holds all these steps, or else a `ValueError`.

        Lanes that match the buffer's are kept. Otherwise the rows are cut into equal lanes, and
        each cut is marked truncated.
        """
        steps = checked_steps(steps)
        state = _load(self, steps)
        intake.check_all_held(state, steps.valid)
        return state

    @property
    def _rows(self) -> int:
        return self.capacity // self.num_lanes

    def _index(self) -> ReplayState:
        layout = SharedState if self.share_observations else ReplayState
        return layout.empty(self.num_lanes, self._rows, self.priority_exponent)

    def _empty(self, steps: Steps, num_lanes: int | None) -> ReplayState:
        part = partial(intake.stored_part, num_lanes=num_lanes, shared=self.share_observations)
        shape, row = (self.num_lanes, self._rows + 1), jax.eval_shape(part, steps)
        data = jax.tree.map(lambda x: jnp.zeros(shape + x.shape[2:], x.dtype), row)
        return dataclasses.replace(self._index(), data=data)

    def _read(self, state: ReplayState, read: Read) -> Any:
        self._check(state)
        return run_read(state, read)

    def _as_priorities(self, priorities: ArrayLike, subject: str) -> Any:
        if self.priority_exponent is None:
            fix = "Pass one to ReplayBuffer to sample by priority."
            raise ValueError(mistake(subject, "a priority_exponent", None, fix))
        return as_real(priorities, "priorities")

    def _check(self, state: ReplayState) -> None:
        if not isinstance(state, ReplayState):
            found = type(state).__name__
            raise TypeError(mistake("state", "one from init", found, "It goes first."))
        fix = "To move its steps to this buffer, call buffer.load(old_buffer.to_steps(state))."
        if state.flags.ndim != 2:
            expected, found = "one buffer's", f"a batch of shape {state.flags.shape[:-2]}"
            raise ValueError(mistake("state", expected, found, "Map over it with jax.vmap."))
        lanes, tree = len(state.flags), state.priorities
        if (lanes, state.rows) != (self.num_lanes, self._rows):
            found = f"one with capacity={lanes * state.rows} and num_lanes={lanes}"
        elif isinstance(state, SharedState) != self.share_observations:
            found = f"one with share_observations={not self.share_observations}"
        elif (tree is None) != (self.priority_exponent is None):
            found = "one without priorities" if tree is None else "one with priorities"
        elif tree is not None and tree.exponent != self.priority_exponent:
            found = f"one with priority_exponent={tree.exponent}"
        else:
            return
        raise ValueError(mistake("state", f"one from {self}", found, fix))


def _warn_if_costly(buffer: ReplayBuffer, state: ReplayState, steps: Steps) -> None:
    held, new = (sum(x.nbytes for x in jax.tree.leaves(tree)) for tree in (state.data, steps))
    if held >= max(_COSTLY_COPY, 16 * new):  # Beside an add of its own order, a copy is no waste.
        _WARNED.add(buffer)
        warn(
            f"An eager add copies the whole buffer, {held / 1e6:,.0f} MB here. To add in place, "
            "donate the state, with jax.jit(buffer.add, donate_argnums=0), or use ja.HostReplay."
        )


def _append(
    buffer: ReplayBuffer, state: ReplayState, rows: Fields, flags: Fields, priorities: Any
) -> ReplayState:
    repeats = None
    if isinstance(state, SharedState):
        repeats = shared.repeats(state.data, state.place_head, rows)
    state, targets = state.append(flags, repeats, priorities, buffer.priority_exponent)
    return dataclasses.replace(state, data=storage.put(state.data, rows, targets))


@partial(jax.jit, static_argnums=0)
def _add(buffer: ReplayBuffer, state: ReplayState, steps: Steps, priorities: Any) -> ReplayState:
    intake.check_rows(state, steps, priorities, buffer.num_lanes)
    return _append(buffer, state, *intake.split(checked_steps(steps)), priorities)


@partial(jax.jit, static_argnums=0)
def _load(buffer: ReplayBuffer, steps: Steps) -> ReplayState:
    state, (rows, flags) = buffer._empty(steps, None), intake.split(steps)
    source, laid_out = intake.lay_out(state, flags)
    if source is not None:
        rows = take_rows(rows, flags["valid"].shape, source, laid_out["valid"])
    return _append(buffer, state, rows, laid_out, None)


@jax.jit
def run_read(state: ReplayState, read: Read) -> Any:
    sources, planned = read.plan(state)
    return read.finish(storage.take(state.data, sources), planned)


# These two return only what changes, since an eager call copies whatever it returns.
_new_priorities = jax.jit(edits.new_priorities, static_argnums=3)


@partial(jax.jit, static_argnums=(3, 4))
def _new_extras(state: ReplayState, indices: Any, extras: PyTree, before: int, length: int) -> Any:
    targets = edits.extras_targets(state, indices, before, length)
    return edits.put_extras(edits.part_like(state.data["extras"], extras), extras, targets)
