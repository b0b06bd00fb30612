"""`ReplayBuffer`: recent steps on a device, in a state that is passed in and returned."""

from __future__ import annotations

import dataclasses
import math
import weakref
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxagents._core.arrays import as_array, as_arrays
from jaxagents._core.draws import as_key
from jaxagents._core.eager import jit
from jaxagents._core.errors import is_traced, mistake, require_concrete, static_int, warn
from jaxagents._core.runs import Flags
from jaxagents._core.types import ArrayLike, PyTree
from jaxagents.history import Steps
from jaxagents.history.fields import Fields
from jaxagents.history.steps import checked_steps
from jaxagents.history.windows import Pad, as_discount, check_pad, window_sizes
from jaxagents.replay import adding, edits, reads
from jaxagents.replay.index import Handles, Heads, ReplayState, check_handles, select
from jaxagents.replay.priorities import Priorities
from jaxagents.replay.reads import ReplaySample, Transitions

_COSTLY_COPY = 2**26  # In bytes.
_WARNED: weakref.WeakSet[ReplayBuffer] = weakref.WeakSet()


@dataclasses.dataclass(frozen=True)
class ReplayBuffer:
    """Keeps the newest steps of each lane on the device, and draws batches from them.

    The buffer holds only settings, which are also its attributes. The steps are in a state that you
    pass in and get back, so every method works under `jit`, `vmap` and `scan`. Invalid rows are
    never stored, and no draw crosses the end of a run unless you ask. For data that does not fit on
    the device, see `HostReplay`.

    Beyond its data, a step takes 4 bytes. Priorities add about 4, and shared observations 4. One
    key draws other rows on a CPU than on an accelerator, as each has the generator that suits it.

    Args:
        capacity: In steps, over all lanes, and below `2**30`. Each lane keeps
            `capacity // num_lanes`.
        num_lanes: How many streams of steps it keeps: one for each environment.
        priority_exponent: Draws a step in proportion to `priority ** priority_exponent`. By default
            steps are drawn uniformly. A checkpoint records it, and a buffer with another refuses
            that checkpoint.
        share_observations: Stores a `next_observation` only where it is not, bit for bit, the
            observation of the run's next step. Each one that is stored, such as a run's last, takes
            a place out of `capacity`. This changes how many steps fit, and nothing else.

    Raises:
        ValueError: A lane would have no room for a step, the capacity is too large, or the exponent
            is negative. Each method also refuses the state of a buffer with other settings.

    Examples:
        >>> import jax
        >>> import jaxagents as ja
        >>> steps = ja.Steps([0, 1, 2, 3, 4, 5], None, [1.0] * 6, terminated=[False] * 6)
        >>> buffer = ja.ReplayBuffer(capacity=4, num_lanes=1)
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
        """An empty state, with room for steps like these.

        Args:
            steps: `[T]` or `[T, B]` arrays, or a collector's `steps_spec`. Only their fields, their
                dtypes and the shape of one row count, so they may have any number of lanes.

        Raises:
            ValueError: Observations are shared, and the steps have no `next_observation`.
        """
        return self._empty(jax.eval_shape(_split, steps)[0])

    def _empty(self, data: Fields) -> ReplayState:
        lanes, shared, exponent = self.num_lanes, self.share_observations, self.priority_exponent
        ring = lanes, self._rows + 1

        def zeros(tree: PyTree, shape: tuple[int, ...]) -> PyTree:
            return jax.tree.map(lambda x: jnp.zeros(shape + x.shape[2:], x.dtype), tree)

        heads = Heads(
            row=jnp.zeros(lanes, jnp.int32),
            held=jnp.zeros(lanes, jnp.int32),
            written=jnp.zeros(lanes, jnp.uint32),
            mark=jnp.zeros(lanes, jnp.uint32),
            successor=zeros(data.get("next_observation"), (lanes,)),
            place=jnp.zeros(lanes, jnp.int32) if shared else None,
        )
        return ReplayState(
            data=zeros(adding.stored_part(data, shared), ring),
            marks=jnp.zeros(ring, jnp.uint32),
            places=jnp.zeros(ring, jnp.int32) if shared else None,
            heads=heads,
            priorities=None if exponent is None else Priorities.init(math.prod(ring), exponent),
        )

    def add(
        self,
        state: ReplayState,
        steps: Steps,
        *,
        priorities: ArrayLike | None = None,
        lanes: ArrayLike | None = None,
    ) -> ReplayState:
        """Appends the valid rows of these steps over the oldest, and returns the new state.

        To add in place, donate the state: `jax.jit(buffer.add, donate_argnums=0)`. An eager call
        copies the buffer, and warns once if that is costly.

        A lane's run goes on from one call to the next, unless the flags end it. If the steps have a
        `next_observation`, the new rows must also start from the last one, up to rounding: a float
        may be off by its last digit, plus 16 roundings of the largest number in its array that is
        off (2 parts in a million in float32). Otherwise the run is *cut* there, as it is by an
        invalid row. Targets bootstrap at a cut. So store raw observations, and normalise each
        batch: statistics that change between calls would cut every run.

        Args:
            state: The buffer's state.
            steps: `[T, B]`, or `[T]` for one lane, with the fields of those given to `init`.
            priorities: Shaped like the steps. By default a step gets the largest priority so far,
                at first 1. So does one whose priority is negative, infinite or NaN.
            lanes: `[B]`, the distinct lanes that the columns go to. By default all, in order.

        Raises:
            ValueError: The steps differ from `init`'s in a field, shape or dtype, their columns do
                not match the lanes, or there are priorities but no `priority_exponent`.
        """
        self._check(state)
        shape = adding.shape_of(steps)
        steps, lanes = as_arrays(steps, "steps"), adding.as_lanes(lanes, self.num_lanes, shape)
        if priorities is not None:
            priorities = edits.as_priorities(state, priorities, shape, "the steps")
        added = _add(self, state, steps, priorities, lanes)
        if self not in _WARNED and not is_traced(added):
            _warn_if_costly(self, state, steps)
        return added

    def size(self, state: ReplayState) -> jax.Array:
        """How many steps the state holds, over all lanes, as an int32 scalar."""
        self._check(state)
        return jnp.asarray(state.size())

    def can_sample(self, state: ReplayState, minimum: int | jax.Array = 1) -> jax.Array:
        """Whether the state holds `minimum` steps, and one that can be drawn, as a boolean scalar.

        Nothing can be drawn while it is empty, or while every priority is zero. A draw then raises
        no error, but is wholly invalid.

        Args:
            state: The buffer's state.
            minimum: How many steps to wait for.
        """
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
        pad: Pad = "zeros",
    ) -> ReplaySample:
        """Draws windows of consecutive steps, with replacement.

        Row `before` of a window is its *start*, which is drawn uniformly or by priority. Where the
        run begins later or ends sooner than the window, the other rows are padding, whose flags are
        all false. A run also ends at its lane's newest step.

        Args:
            state: The buffer's state.
            key: A random key.
            num_windows: How many windows to draw.
            length: The rows from the start on.
            before: The rows before the start, such as those to burn in a recurrent network on.
            cross_episodes: Gives windows without padding, which run on over episode ends.
                `is_first` marks the new episodes, and a step before a cut is marked truncated.
                Windows are wholly invalid until a lane holds enough steps. With priorities, a
                drawn step too near an end of its lane gives the nearest whole window.
            pad: What padding holds: `"zeros"`, or the data of the nearest valid row (`"edge"`).

        Returns:
            A `ReplaySample` of `[before + length, num_windows]` steps.

        Raises:
            ValueError: With `cross_episodes`, a window is longer than a lane can be.
        """
        self._check(state, pad)
        key, sizes = as_key(key, "key"), window_sizes(num_windows, length, before)
        if cross_episodes:
            return reads.sample_across(state, key, *sizes)
        return reads.sample(state, key, *sizes, pad)

    def windows(
        self,
        state: ReplayState,
        rows: ArrayLike,
        *,
        length: int,
        before: int = 0,
        pad: Pad = "zeros",
    ) -> ReplaySample:
        """Takes the windows that start at the given rows, as for a pass over a fixed data set.

        Args:
            state: The buffer's state.
            rows: `[N]` ints. Row `i` is the `i`-th valid step of `to_steps(state).flatten()`. One
                that is out of range gives an invalid window.
            length: The rows from the start on.
            before: The rows before the start.
            pad: As for `sample`.

        Returns:
            A `ReplaySample` of `[before + length, N]` steps, with a uniform draw's probabilities.

        Raises:
            TypeError: `rows` is not a vector of ints.

        Examples:
            >>> import jaxagents as ja
            >>> steps = ja.Steps(None, [1, 2, 3], [1.0, 1.0, 1.0], terminated=[False, True, False])
            >>> buffer = ja.ReplayBuffer(8, 1)
            >>> chunks = buffer.windows(buffer.load(steps), [0, 2, 3], length=3, pad="edge").steps
            >>> chunks.action.T.tolist(), chunks.valid.sum(0).tolist()
            ([[1, 2, 2], [3, 3, 3], [0, 0, 0]], [2, 1, 0])
        """
        self._check(state, pad)
        rows = as_array(rows, "rows")
        if rows.ndim != 1 or not jnp.issubdtype(rows.dtype, jnp.integer):
            fix = "Number the steps from 0 to size - 1."
            found = f"{rows.dtype}{list(rows.shape)}"
            raise TypeError(mistake("rows", "a vector of ints", found, fix))
        return reads.windows(state, rows, *window_sizes(len(rows), length, before)[1:], pad)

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
        """Draws n-step transitions, with replacement.

        The target of each is `batch.reward + batch.discount * value(batch.next_observation)`. For a
        drawn step `t`, let `k` be `n`, or as many steps as its run has left:

            batch.reward = sum(discount ** i * reward[t + i] for i in range(k))
            batch.discount = 0 if terminated[t + k - 1] else discount ** k
            batch.next_observation = next_observation[t + k - 1]

        A stack of frames goes back through its run, as an actor's `FrameStack` does. It also goes
        over a lost life: a terminated step whose `next_observation` is exactly the observation of
        a next step that is not `is_first`. A step whose earlier frames were overwritten, or lie
        beyond a cut, is not `valid`.

        Args:
            state: The buffer's state.
            key: A random key.
            batch_size: How many transitions to draw.
            discount: A scalar in [0, 1].
            n: The most steps that a transition spans.
            stack: Makes both observations `[batch_size, stack, ...]`, oldest frame first.
            pad: What precedes an episode's first frame in a stack: `"zeros"`, as in ALE, or copies
                of that frame (`"edge"`), as in Gymnasium's `FrameStackObservation`.

        Returns:
            `Transitions`, whose arrays lead with `[batch_size]`.

        Raises:
            ValueError: The buffer holds no `next_observation`.

        Examples:
            >>> import jax
            >>> import jaxagents as ja
            >>> steps = ja.Steps([0, 1], None, [1.0, 2.0], [False, False], next_observation=[1, 2])
            >>> buffer = ja.ReplayBuffer(8, 1, share_observations=True)
            >>> state, key = buffer.load(steps), jax.random.key(0)
            >>> batch = buffer.sample_transitions(state, key, 20, discount=0.5, n=2)
            >>> sorted(set(zip(batch.reward.tolist(), batch.discount.tolist())))
            [(2.0, 0.25), (2.0, 0.5)]
        """
        self._check(state, pad)
        sizes = static_int(batch_size, "batch_size"), static_int(n, "n", 1), _as_stack(stack)
        return reads.transitions(state, as_key(key, "key"), as_discount(discount), *sizes, pad)

    def sample_future(
        self,
        state: ReplayState,
        key: jax.Array,
        indices: Handles,
        *,
        horizon: int,
        discount: ArrayLike | None = None,
        clip: bool = False,
        stack: int | None = None,
        pad: Pad = "zeros",
    ) -> tuple[PyTree, jax.Array]:
        """Draws a later observation of each drawn step's own run, to serve as its goal.

        The goal at distance 1 is the step's `next_observation`, and the furthest in reach is the
        run's final observation. The cost grows with the logarithm of `horizon`.

        Args:
            state: The buffer's state.
            key: A random key.
            indices: Those of transitions, or of windows, whose starts then get the goals.
            horizon: The greatest distance. It may exceed `2**26` only if a lane's room does not.
            discount: Draws a distance in proportion to `discount ** distance`. By default all are
                equally likely.
            clip: Draws from all distances up to `horizon`, and not only from those in reach. One
                beyond the run's end becomes that of its final observation, as in OGBench.
            stack: As for `sample_transitions`.
            pad: As for `sample_transitions`.

        Returns:
            `(goal, distance)`, with a row for each start. Both are zero where the start has been
            overwritten, or a frame of the goal's stack is gone.

        Raises:
            ValueError: The buffer holds no `next_observation`, or the horizon is too large.

        Examples:
            >>> import jax
            >>> import jaxagents as ja
            >>> steps = ja.Steps([0, 1], None, [0.0, 0.0], [False, True], next_observation=[1, 2])
            >>> buffer, key = ja.ReplayBuffer(8, 1), jax.random.key(0)
            >>> state = buffer.load(steps)
            >>> batch = buffer.sample_transitions(state, key, 50, discount=0.9)
            >>> goal, distance = buffer.sample_future(state, key, batch.indices, horizon=5)
            >>> sorted(set(zip(batch.observation.tolist(), goal.tolist(), distance.tolist())))
            [(0, 1, 1), (0, 2, 2), (1, 2, 1)]
        """
        self._check(state, pad)
        check_handles(indices)
        discount = None if discount is None else as_discount(discount)
        horizon = static_int(horizon, "horizon", 1, any_size=True)
        options = horizon, bool(clip), _as_stack(stack), pad
        return reads.goals(state, as_key(key, "key"), indices, discount, *options)

    def set_priorities(
        self, state: ReplayState, indices: Handles, priorities: ArrayLike
    ) -> ReplayState:
        """Sets the priorities of drawn steps, and returns the new state.

        It skips steps that were overwritten since the draw. If a step was drawn twice, the larger
        priority wins. A transition that lacked its earlier frames gets zero, whatever is passed.

        Args:
            state: The buffer's state.
            indices: Those of a draw from this buffer.
            priorities: One for each transition or window. A step with zero is never drawn. A
                priority that is negative, infinite or NaN is skipped.

        Raises:
            ValueError: The buffer has no `priority_exponent`, or the priorities have another shape.
        """
        self._check(state)
        priorities = edits.priorities_for(state, indices, priorities)
        tree = _new_priorities(state, indices, priorities, self.priority_exponent)
        return dataclasses.replace(state, priorities=tree)

    def set_extras(
        self,
        state: ReplayState,
        indices: Handles,
        extras: PyTree,
        *,
        before: int | None = None,
        cross_episodes: bool | None = None,
    ) -> ReplayState:
        """Writes new extras over the windows that were drawn, and returns the new state.

        It keeps stored carries or latents fresh. It skips padding, and steps that were overwritten
        since the draw. Where windows overlap, the last wins.

        Args:
            state: The buffer's state.
            indices: Those of a draw from this buffer.
            extras: `[before + length, num_windows, ...]`, nested like the stored ones. Some of a
                dict's keys will do. For transitions, pass `x[None]`.
            before: How many rows of `extras` come before the starts. By default, all that were
                drawn. Pass 0 to leave those as they are.
            cross_episodes: If given, it is checked against how the windows were drawn.

        Raises:
            ValueError: The buffer holds no extras, or these fit neither the stored ones nor the
                windows.
        """
        self._check(state)
        extras = as_arrays(extras, "extras")
        before = edits.check_extras(state, indices, extras, before, cross_episodes)
        part = _new_extras(state, indices, extras, before)
        data = state.data | {"extras": edits.with_part(state.data["extras"], part)}
        return dataclasses.replace(state, data=data)

    def to_steps(self, state: ReplayState) -> Steps:
        """All that the state holds, as `[capacity // num_lanes, num_lanes]` steps.

        Each lane goes from its oldest step to its newest, and is padded in front. A step before a
        cut is marked truncated.
        """
        self._check(state)
        return reads.to_steps(state)

    def load(self, steps: Steps) -> ReplayState:
        """A fresh state that holds all the valid rows of these steps, each with a priority of 1.

        Args:
            steps: `[T]` or `[T, B]`. If they have `num_lanes` lanes, those are kept. Otherwise the
                rows are divided into equal lanes, and a run that this divides is marked truncated.

        Raises:
            ValueError: A step does not fit. To keep only the newest, use `init` and `add`.
        """
        steps = checked_steps(steps)
        state = _load(self, steps)
        if not adding.surely_fits(state, steps.shape):  # The check costs a host callback.
            adding.check_all_held(state, steps.valid)
        return state

    @property
    def _rows(self) -> int:
        return self.capacity // self.num_lanes

    def _check(self, state: ReplayState, pad: Pad = "zeros") -> None:
        check_pad(pad)
        if not isinstance(state, ReplayState):
            found = type(state).__name__
            raise TypeError(mistake("state", "one from init", found, "It goes first."))
        fix = "To move its steps to this buffer, call buffer.load(old_buffer.to_steps(state))."
        if state.marks.ndim != 2:
            expected, found = "one buffer's", f"a batch of shape {state.marks.shape[:-2]}"
            raise ValueError(mistake("state", expected, found, "Map over it with jax.vmap."))
        lanes, tree = len(state.marks), state.priorities
        if (lanes, state.rows) != (self.num_lanes, self._rows):
            found = f"one with capacity={lanes * state.rows} and num_lanes={lanes}"
        elif state.is_shared != self.share_observations:
            found = f"one with share_observations={not self.share_observations}"
        elif (tree is None) != (self.priority_exponent is None):
            found = "one without priorities" if tree is None else "one with priorities"
        elif tree is not None and tree.exponent != self.priority_exponent:
            found = f"one with priority_exponent={tree.exponent}"
        else:
            return
        raise ValueError(mistake("state", f"one from {self}", found, fix))


def _as_stack(stack: int | None) -> int | None:
    return None if stack is None else static_int(stack, "stack", 1)


def _warn_if_costly(buffer: ReplayBuffer, state: ReplayState, steps: Steps) -> None:
    held, new = (sum(x.nbytes for x in jax.tree.leaves(tree)) for tree in (state.data, steps))
    if held >= max(_COSTLY_COPY, 16 * new):  # An add that is itself large is worth the copy.
        _WARNED.add(buffer)
        warn(
            f"An eager add copies the whole buffer, {held / 1e6:,.0f} MB here. To add in place, "
            "donate the state, with jax.jit(buffer.add, donate_argnums=0), or use ja.HostReplay."
        )


def _split(steps: Steps) -> tuple[Fields, Flags]:
    return adding.split(checked_steps(steps))


def _on_device(state: ReplayState) -> ReplayState:
    """Under `disable_jit`, a state's NumPy arrays would be changed in place."""
    return jax.tree.map(jnp.asarray, state)


@partial(jit, static_argnums=0)
def _add(
    buffer: ReplayBuffer, state: ReplayState, steps: Steps, priorities: Any, lanes: Any
) -> ReplayState:
    (data, flags), exponent = _split(steps), buffer.priority_exponent
    adding.check_data(state, data)
    state = _on_device(state)
    return adding.append(state, data, flags, exponent, lanes=lanes, priorities=priorities)


@partial(jax.jit, static_argnums=0)
def _load(buffer: ReplayBuffer, steps: Steps) -> ReplayState:
    (data, flags), apart = adding.split(steps), None
    if flags.valid.shape[1] != buffer.num_lanes:
        source, flags, apart = adding.lay_out(flags, buffer.num_lanes)
        data = select(data, source)
    return adding.append(buffer._empty(data), data, flags, buffer.priority_exponent, apart=apart)


# These two return only what changes, since an eager call copies whatever it returns.
@partial(jit, static_argnums=3)
def _new_priorities(state: ReplayState, handles: Handles, priorities: Any, exponent: Any) -> Any:
    return edits.new_priorities(_on_device(state), handles, priorities, exponent)


@partial(jit, static_argnums=3)
def _new_extras(state: ReplayState, handles: Handles, extras: PyTree, before: int) -> PyTree:
    return edits.new_extras(_on_device(state), handles, extras, before)
