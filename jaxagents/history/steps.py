"""`Steps`: the one type for rollouts, data sets, windows and replayed episodes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import FrozenInstanceError
from operator import itemgetter
from typing import Any, Self, TypedDict, Unpack

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core import runs
from jaxagents._core.arrays import as_array, as_arrays, namespace, to_jax
from jaxagents._core.checks import check_leading, check_like
from jaxagents._core.chunks import build
from jaxagents._core.eager import as_given, compiled
from jaxagents._core.errors import is_traced, mistake, require_concrete, static_int
from jaxagents._core.pytrees import pytree
from jaxagents._core.rows import mask, spread, where
from jaxagents._core.runs import Flags
from jaxagents._core.types import ArrayLike, PyTree, Tree
from jaxagents.history import looking
from jaxagents.history.fields import FIELDS, Fields, checked, own, reward_shape_of, warn_of_lists
from jaxagents.history.logs.reading import from_columns

_ALL = slice(None)
_stored = itemgetter(*FIELDS)


class Changes(TypedDict, total=False):
    """What `Steps.replace` takes."""

    observation: PyTree
    action: PyTree
    reward: ArrayLike
    terminated: ArrayLike
    truncated: ArrayLike | None
    next_observation: PyTree
    valid: ArrayLike | None
    is_first: ArrayLike | None
    extras: PyTree
    info: PyTree
    reward_axes: int | None


class Ends(TypedDict):
    """What `Steps.ends` gives: the flags that every target takes."""

    terminated: jax.Array
    truncated: jax.Array
    valid: jax.Array


@pytree
class Steps:
    """Rows of experience: a rollout, a data set, a sampled window or a replayed episode.

    Row `t` is what was seen, what was done, the reward that the action earned, and whether the
    episode ended there. Every leaf leads with `[T]` or `[T, B]`, and each of the `B` columns is a
    *lane*. A *run* is a stretch of valid rows in one lane. It ends at a terminated or truncated
    row, before an invalid or `is_first` row, or at the last row.

    It is an immutable pytree, whose arguments are its attributes. NumPy arrays are copied to JAX
    arrays. A single row, with scalar or `[B]` flags, stacks correctly in a `scan`. `print` shows
    the shapes, and where the episodes of the first lanes start and end.

    `steps[a:b]` and `steps[a:b, lanes]` give `Steps` that keep their source's `is_first`. Time
    takes a slice with no stride. Lanes take a slice, an int, ints or flags; a traced number that is
    out of range gives an invalid lane.

    A flag may be given as the numbers 0 and 1. A trace cannot refuse another number, so it makes
    that row's reward NaN. Beside traced numbers as flags, the reward is therefore always a float.

    Args:
        observation: Any pytree.
        action: Any pytree.
        reward: One number a step, or an array with an entry for each agent or objective.
        terminated: The episode ended and has no future. It wins if both flags are set.
        truncated: The episode was cut short, as by a time limit. By default never.
        next_observation: Like `observation`. The true successor: at an episode's end, the final
            observation and never the reset one.
        valid: False marks padding and auto-reset filler. By default all rows are valid.
        is_first: The true start of an episode, so False at row 0 where one carries on. By default
            it is derived from the other flags.
        extras: Any pytree, from the policy.
        info: Any pytree, from the environment.
        reward_axes: How many more axes the reward has than the flags. Beside `[T, B]` flags it is
            needed only for a lone axis of size 1. It is checked, and not stored.

    Raises:
        ValueError: A leaf does not lead with the shape of `terminated`, or a concrete flag is
            neither 0 nor 1.

    Examples:
        >>> import jaxagents as ja
        >>> steps = ja.Steps([0, 1, 2], [0, 0, 0], [1.0, 1.0, 1.0], terminated=[True, False, False])
        >>> steps.position.tolist(), steps.interrupted.tolist()
        ([0, 0, 1], [False, False, True])
    """

    observation: PyTree
    action: PyTree
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array
    next_observation: PyTree
    valid: jax.Array
    extras: PyTree
    info: PyTree
    _child_names = FIELDS
    __iter__ = None  # Without this, Python would iterate by calling `__getitem__`.

    def __init__(
        self,
        observation: PyTree,
        action: PyTree,
        reward: ArrayLike | jax.ShapeDtypeStruct,
        terminated: ArrayLike | jax.ShapeDtypeStruct,
        truncated: ArrayLike | jax.ShapeDtypeStruct | None = None,
        *,
        next_observation: PyTree = None,
        valid: ArrayLike | jax.ShapeDtypeStruct | None = None,
        is_first: ArrayLike | jax.ShapeDtypeStruct | None = None,
        extras: PyTree = None,
        info: PyTree = None,
        reward_axes: int | None = None,
    ) -> None:
        given = [observation, action, reward, terminated, truncated]
        given += [next_observation, valid, is_first, extras, info]
        vars(self).update(checked(dict(zip(FIELDS, given, strict=True)), FIELDS, reward_axes))
        warn_of_lists(vars(self), self.shape)

    @staticmethod
    def from_episodes(episodes: Sequence[Steps], *, capacity: int | None = None) -> Steps:
        """Lays episodes end to end, as `[N]` steps.

        An episode that did not terminate is marked truncated. Outside a trace they are joined on
        the host, so episodes of many lengths compile nothing.

        Args:
            episodes: `[T_i]` steps of any lengths, with the same fields.
            capacity: Pads the result to this many rows, with invalid ones, so that the code that
                takes it compiles once. By default there is no padding.

        Raises:
            ValueError: An episode has lanes or differs from the first in a field, or the episodes
                do not fit `capacity`.

        Examples:
            >>> import jaxagents as ja
            >>> won, cut = ja.Steps([1, 2], None, [0, 1], [0, 1]), ja.Steps([7], None, [0], [0])
            >>> steps = ja.Steps.from_episodes([won, cut], capacity=4)
            >>> steps.observation.tolist(), steps.truncated.tolist()
            ([1, 2, 7, 0], [False, False, True, False])
        """
        episodes = list(episodes)
        for number, episode in enumerate(episodes):
            if not isinstance(episode, Steps):
                raise TypeError(mistake(f"episode {number}", "Steps", type(episode).__name__))
            if len(episode.shape) != 1:
                fix, found = "Call flatten() on a [T, B] rollout.", f"shape {episode.shape}"
                raise ValueError(mistake(f"episode {number}", "[T] steps", found, fix))
        # The episodes are checked once they are joined, which is far quicker than one by one.
        return checked_steps(_end_to_end(episodes, capacity))

    @staticmethod
    def from_flat(
        observation: PyTree,
        action: PyTree,
        reward: ArrayLike | Sequence[float | None] | None,
        *,
        lengths: ArrayLike | None = None,
        episode_starts: ArrayLike | None = None,
        episode_ids: ArrayLike | Sequence[Hashable] | None = None,
        terminated: ArrayLike | None = None,
        truncated: ArrayLike | None = None,
        episode_terminated: ArrayLike | Mapping[Any, bool] | None = None,
        next_observation: PyTree = None,
        extras: PyTree = None,
        includes_final_observation: bool = False,
        reward_axes: int = 0,
        info: PyTree = None,
        host: bool = False,
    ) -> Steps:
        """Builds `[N]` steps from the columns of a log. Host only.

        A column is an array, a list or a pandas column, whose cells may hold arrays of any rank.
        Any mapping counts as a dict, such as an HDF5 group. Stack a list of per-step dicts first:
        `jax.tree.map(lambda *x: np.stack(x), *rows)`. Flags may be booleans, or 0 and 1 of any
        dtype. Flags and rewards may be `[N, 1]`.

        Mark the episodes with one of `lengths`, `episode_starts` and `episode_ids`, or with the two
        flags alone. An episode that did not terminate is marked truncated. But if both flags are
        given and the log's last row has neither, that episode is left unfinished, and an
        `EpisodeTracker` does not report it. Where ids interleave, so is each that has neither.

        Args:
            observation: A pytree of `[N, ...]` columns.
            action: The same, for what was done on seeing each observation.
            reward: `[N]`. `None` gives zeros.
            lengths: The steps in each episode.
            episode_starts: `[N]`, set in each episode's first row.
            episode_ids: `[N]` values of any kind. They may interleave: rows keep their order within
                an episode, and episodes come in order of first appearance.
            terminated: `[N]`, set where an episode ended and no reward can follow.
            truncated: `[N]`, set where an episode was stopped from outside, as by a time limit.
            episode_terminated: One flag an episode, in place of `terminated`. A Series or a dict
                that is keyed by `episode_ids` is read by id.
            next_observation: Like `observation`. Wherever it differs from the next row by more than
                rounding, an episode ends, whatever else is given. D4RL's Q-learning layout shows
                its time limits in no other way. Add successors of another kind with `replace`.
            extras: A pytree of `[N, ...]` columns from the policy.
            includes_final_observation: Each episode has one more observation, which becomes its
                last successor. The other columns may have that row too, with a blank or zero
                reward, and an end flag in it moves to the step before. If only flags mark the
                episodes, such rows are those with a blank reward or, failing any, the flagged ones.
            reward_axes: How many further axes the reward has: 1 for `[N, agents]`.
            info: A pytree of `[N, ...]` columns from the environment.
            host: Keeps the leaves as NumPy arrays that share the columns' memory, so a memory map
                stays on its disk. Slices, `replace` and `with_successors` keep them so. A map's
                rows that must be moved or cast go to a scratch file under `TMPDIR`.

        Raises:
            ValueError: The columns or marks disagree in length, a cell is missing, an integer does
                not fit its dtype, an end flag lies within a marked episode, two ids differ only in
                spaces or case, or every episode opens with a blank action or reward. The error
                names the column and the row, where there is one.
            TypeError: A column of numbers holds text.

        Warns:
            UserWarning: The log was read, but may mean something else. The message gives the fix,
                and shares count from four episodes on.

                - A reward, observation or action is NaN.
                - A `next_observation` ended an episode that nothing else did.
                - There is no `truncated`, and 80% of the terminated episodes have the greatest
                  length, as if they ran out of time. A smaller share goes unnoticed.
                - Flags alone mark the episodes, and a second flag follows 80% of the ends.
                - Ids count up and start over, without successors to tell why.
                - Continuous actions are zero in every episode's first row, and nowhere else.
                - float32 rounds a float64 id or time stamp, while x64 is off.
                - A Series of `lengths` or `episode_terminated` is read by position, though its
                  index may be in another order.

        Examples:
            >>> import jaxagents as ja
            >>> steps = ja.Steps.from_flat(
            ...     [10, 11, 12], [0, 1], [1.0, 1.0], lengths=[2], includes_final_observation=True
            ... )
            >>> steps.next_observation.tolist(), steps.truncated.tolist()
            ([11, 12], [False, True])
        """
        columns = {"observation": observation, "action": action, "reward": reward}
        columns |= {"terminated": terminated, "truncated": truncated}
        columns |= {"next_observation": next_observation, "extras": extras, "info": info}
        dividers = dict(lengths=lengths, episode_starts=episode_starts, episode_ids=episode_ids)
        axes = static_int(reward_axes, "reward_axes")
        fields = from_columns(
            columns, dividers, episode_terminated, includes_final_observation, axes
        )
        fields = checked(fields | {"valid": None}, FIELDS, axes, host)
        warn_of_lists(fields, fields["terminated"].shape)
        return from_fields(fields)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the flags, which leads every leaf: `[T]` or `[T, B]`."""
        return np.shape(self.terminated)

    @property
    def is_first(self) -> jax.Array:
        """The true start of each episode.

        If it was not given, it is derived whenever it is read: a lane's first valid row, and the
        next valid row after each end. The library stores it before it moves rows.
        """
        given = vars(self)["is_first"]
        return jnp.asarray(_derived_is_first(flags_of(self))) if given is None else given

    @property
    @compiled(keeps_numpy=True)
    def interrupted(self) -> jax.Array:
        """The last row of each run that did not terminate, and so has a future to estimate."""
        return jnp.asarray(flags_of(self).interrupted)

    @property
    @compiled(keeps_numpy=True)
    def ends(self) -> Ends:
        """The flags that every target takes, to pass as `**steps.ends`.

        It is a dict of `terminated`, `valid`, and `interrupted` under the name `truncated`. For
        `[T]` steps, each is repeated along the reward's further axes.

        Examples:
            >>> import jaxagents as ja
            >>> steps = ja.Steps(None, None, [1, 2, 4], terminated=[0, 0, 1], is_first=[1, 0, 1])
            >>> ja.discounted_returns(steps.reward, discount=1.0, **steps.ends).tolist()
            [3.0, 2.0, 4.0]
        """
        # A target refuses [T] flags beside [T, agents] rewards, whose agents might be lanes.
        shape = self.reward.shape if len(self.shape) == 1 else self.shape
        terminated, truncated, valid = (
            spread(to_jax(x), shape) for x in (self.terminated, self.interrupted, self.valid)
        )
        return Ends(terminated=terminated, truncated=truncated, valid=valid)

    @property
    @compiled(keeps_numpy=True)
    def starts(self) -> jax.Array:
        """The first row of each run, even of one that begins in mid-episode, unlike `is_first`.

        Give it to `unroll` as `is_first=` to take each run alone.
        """
        return flags_of(self).starts

    @property
    @compiled(keeps_numpy=True)
    def position(self) -> jax.Array:
        """Each row's index within its run; zero for an invalid row."""
        return jnp.asarray(runs.positions(self.valid, flags_of(self).goes_on))

    @property
    @compiled(keeps_numpy=True)
    def episode_index(self) -> jax.Array:
        """Each row's run, numbered from 0 lane after lane; -1 for an invalid row.

        Examples:
            >>> import jaxagents as ja
            >>> steps = ja.Steps(None, None, [0, 0, 0, 0], [1, 0, 0, 0], valid=[1, 0, 1, 1])
            >>> steps.episode_index.tolist()
            [0, -1, 1, 1]
        """
        return jnp.asarray(runs.numbers(self.valid, self.starts))

    def replace(self, **fields: Unpack[Changes]) -> Self:
        """A changed copy, checked like a new one. The other leaves are shared, not copied.

        Args:
            **fields: Any of the constructor's arguments. A reward that keeps its further axes needs
                no `reward_axes`.
        """
        reward_axes = fields.pop("reward_axes", None)
        if unknown := fields.keys() - set(FIELDS):
            raise TypeError(mistake("replace", f"fields out of {FIELDS}", ", ".join(unknown)))
        changed: Fields = vars(self) | fields
        further = reward_shape_of(vars(self))
        if reward_axes is None and further and further == reward_shape_of(changed):
            reward_axes = len(further)
        changed = checked(changed, fields, reward_axes, _is_on_host(self))
        changed |= {name: jax.tree.map(own, changed[name]) for name in fields}
        warn_of_lists({name: changed[name] for name in fields}, changed["terminated"].shape)
        return self._unchecked(changed)

    def __getitem__(self, index: slice | tuple[slice, slice | ArrayLike]) -> Steps:
        """`steps[a:b]` or `steps[a:b, lanes]`. A slice of time keeps its source's `is_first`."""
        _require_time(self)
        time, lanes = _time_and_lanes(index, self.shape)
        steps = from_fields(fields_of(self))  # A slice of `Lanes` is plain steps.
        if time != _ALL:
            rows = range(self.shape[0])[time]
            steps = _take_time(steps, rows.start, len(rows))
        return steps if lanes is _ALL else _take_lanes(steps, lanes)

    @compiled()
    def flatten(self) -> Steps:
        """`[T, B]` steps as `[T * B]`, lane after lane.

        The last row of each interrupted run is marked truncated, so that runs stay apart.
        """
        steps, size = with_ends_marked(checked_steps(self)), math.prod(self.shape)
        if len(self.shape) == 1:
            return steps
        return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(size, *x.shape[2:]), steps)

    def with_successors(self) -> Steps:
        """A copy whose missing `next_observation` is filled from the next row.

        A terminated row gets its own observation. An interrupted row has no known successor, and
        turns invalid. Steps that have a `next_observation` come back as they are. NumPy steps stay
        NumPy, and a memory map's successors go to a scratch file.
        """
        if self.next_observation is not None:
            return self
        steps = checked_steps(self, _is_on_host(self))
        return self._unchecked(vars(self) | _successors(steps.observation, flags_of(steps)))

    def episode(self, index: int) -> Steps:
        """One run, as `[T]` steps. Host only.

        Args:
            index: The run's `episode_index`.

        Raises:
            ValueError: There is no such run.

        Examples:
            >>> import jaxagents as ja
            >>> ja.Steps([5, 6, 7], None, [0, 0, 0], [1, 0, 0]).episode(1).observation.tolist()
            [6, 7]
        """
        steps, flags = _in_view(self, "Steps.episode")
        numbers = runs.numbers(flags.valid, flags.starts)
        time, lane = np.nonzero(numbers == static_int(index, "index"))
        if not len(time):
            raise ValueError(mistake("index", f"one of the {flags.starts.sum()} runs", index))
        return jax.tree.map(lambda x: x[time[0] : time[-1] + 1, lane[0]], steps)

    def table(self) -> dict[str, np.ndarray]:
        """Columns for `pandas.DataFrame`, with a row for each valid step. Host only.

        Returns:
            A dict of `lane`, `time`, `episode` (the `episode_index`), and each leaf by its dotted
            path. A leaf with axes has an array in each cell. Rows go lane after lane.

        Examples:
            >>> import jaxagents as ja
            >>> table = ja.Steps({"place": [5, 6]}, None, [0, 1], [1, 0]).table()
            >>> table["episode"].tolist(), table["observation.place"].tolist()
            ([0, 1], [5, 6])
        """
        steps, flags = _in_view(self, "Steps.table")
        return looking.table(fields_of(steps), flags)

    @classmethod
    def _unchecked(cls, attributes: Fields | Iterable[tuple[str, Any]]) -> Self:
        steps = object.__new__(cls)
        vars(steps).update(attributes)
        return steps

    def _flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        return _stored(vars(self)), ()

    @classmethod
    def _unflatten(cls, static: Any, children: Iterable[Any]) -> Self:
        return cls._unchecked(zip(FIELDS, children, strict=True))

    def __setattr__(self, name: str, value: Any) -> None:
        raise FrozenInstanceError(f"Steps is immutable. Use steps.replace({name}=...).")

    def __repr__(self) -> str:
        return f"Steps({', '.join(_shapes(self))})"

    def __str__(self) -> str:
        """The shapes, and a line a lane that shows where episodes start and end."""
        flags = jax.tree.leaves([vars(self)[name] for name in Flags._fields])
        are_flags = all(hasattr(x, "__array__") and x.dtype == bool for x in flags)
        if is_traced(self) or not are_flags or len(self.shape) not in (1, 2):
            return repr(self)
        lanes = with_lane_axis(from_fields(jax.device_get(flags_of(self)._asdict())))
        picture = looking.picture(flags_of(lanes).with_is_first())
        return "\n  ".join([f"Steps {list(self.shape)}", *_shapes(self), *picture])


def _shapes(steps: Steps) -> list[str]:
    def short(x: Any) -> Any:
        return f"{x.dtype}{list(x.shape)}" if hasattr(x, "dtype") else x

    return [f"{k}={jax.tree.map(short, x)}" for k, x in fields_of(steps).items() if x is not None]


def _in_view(steps: Steps, subject: str) -> tuple[Steps, Flags]:
    """`[T, B]` steps that store their `is_first`, and their flags in NumPy."""
    require_concrete(steps, subject, "Return the steps from compiled code, or use episode_index.")
    steps = store_is_first(with_lane_axis(checked_steps(steps, host=True)))
    return steps, jax.device_get(flags_of(steps))


def fields_of(steps: Steps) -> Fields:
    """The fields as stored, so `is_first` is None unless it was given."""
    return {name: vars(steps)[name] for name in FIELDS}


def from_fields(fields: Fields) -> Steps:
    """Steps of fields that the library made, and so does not check. Those left out are None."""
    return Steps._unchecked(dict.fromkeys(FIELDS) | fields)


def flags_of(steps: Steps) -> Flags:
    """The flags as stored, so `is_first` is None unless it was given."""
    _require_time(steps)
    return Flags(steps.terminated, steps.truncated, steps.valid, vars(steps)["is_first"])


def with_flags(steps: Steps, flags: Flags) -> Steps:
    """The steps with other flags, which the library made."""
    return steps._unchecked(vars(steps) | flags._asdict())


def with_ends_marked(steps: Steps) -> Steps:
    """Marks each interrupted end truncated, so that runs stay apart wherever they are moved."""
    return with_flags(steps, flags_of(steps).with_ends_marked())


def store_is_first(tree: PyTree) -> PyTree:
    """Makes each `Steps` in `tree` store its `is_first`, which can't be derived once rows move."""

    def stored(node: Any) -> Any:
        is_over_time = isinstance(node, Steps) and len(node.shape) in (1, 2)
        return with_flags(node, flags_of(node).with_is_first()) if is_over_time else node

    return jax.tree.map(stored, tree, is_leaf=lambda node: isinstance(node, Steps))


def movable(tree: Tree, shape: tuple[int, ...], like: str) -> Tree:
    """A user's `tree` as arrays that lead with `shape`, ready for its rows to be moved."""
    tree = store_is_first(as_arrays(tree, "tree"))
    check_leading(tree, "tree", shape, like)
    return tree


def checked_steps(steps: Any, host: bool = False) -> Steps:
    """Checks `Steps` at a public entry, since `jax.tree.map` can put anything in them.

    With `host`, NumPy leaves stay where they are.
    """
    if not isinstance(steps, Steps):
        fix = (
            "Wrap the arrays: ja.Steps(observation, action, reward, terminated, truncated). For "
            "the steps that a replay holds, pass buffer.to_steps(state) or replay.to_steps()."
        )
        raise TypeError(mistake("steps", "Steps", type(steps).__name__, fix))
    _require_time(steps)
    return from_fields(checked(fields_of(steps), FIELDS, "any", host))


def in_lanes(steps: Any, num_lanes: int | None = None) -> Steps:
    """Checked `[T, B]` steps, where `[T]` is one lane; `B` must be `num_lanes` if that is given."""
    steps = checked_steps(steps)
    shape = steps.shape
    if num_lanes not in (None, math.prod(shape[1:])):
        fix = "Keep the lanes as they were at init, and give a single row a time axis of 1."
        raise ValueError(mistake("steps", f"[T, {num_lanes}] rows", f"shape {shape}", fix))
    return with_lane_axis(steps)


def with_lane_axis(steps: Steps) -> Steps:
    """`[T]` steps as `[T, 1]`, and `[T, B]` steps as they are."""
    return steps if len(steps.shape) == 2 else jax.tree.map(lambda x: x[:, None], steps)


def _require_time(steps: Steps) -> None:
    if len(steps.shape) not in (1, 2):
        fix = "Stack single rows along time, and use jax.vmap for further axes."
        raise ValueError(mistake("steps", "[T] or [T, B] rows", steps.shape, fix))


def _is_on_host(steps: Steps) -> bool:
    """Whether the flags are NumPy arrays. `replace` and `with_successors` then keep NumPy."""
    return isinstance(steps.terminated, np.ndarray)


def _time_and_lanes(index: Any, shape: tuple[int, ...]) -> tuple[slice, Any]:
    """The two parts of an `index` into rows of this `shape`. By default, every lane."""
    parts = index if isinstance(index, tuple) else (index,)
    if not 1 <= len(parts) <= len(shape):
        expected = "[a:b] or [a:b, lanes]" if len(shape) == 2 else "[a:b], for steps of one lane"
        fix = "To index further axes, index that leaf."
        raise ValueError(mistake("index", expected, f"{len(parts)} indices", fix))
    time, lanes = (*parts, _ALL)[:2]
    if not isinstance(time, slice):
        fix = "For one row, write steps[t : t + 1]. To draw rows, use ja.sample_windows."
        raise TypeError(mistake("index", "a slice of time", type(time).__name__, fix))
    if is_traced(time.start, time.stop, time.step):
        fix = "They decide a shape, so make them static."
        raise TypeError(mistake("index", "Python ints as bounds", "traced ones", fix))
    if time.step not in (None, 1):
        fix = "A stride would skip rewards and episode ends. Slice the leaves that you need."
        raise ValueError(mistake("index", "consecutive rows", f"a stride of {time.step}", fix))
    return time, lanes


@compiled(keeps_numpy=True)
def _derived_is_first(flags: Flags) -> Any:
    return flags.with_is_first().is_first


@compiled("size", keeps_numpy=True, start=as_given)
def _take_time(steps: Steps, start: Any, size: int) -> Steps:
    """A `start` that is traced lets one program serve every slice of this size."""

    def take(x: Any) -> Any:
        is_known = isinstance(start, int)
        return x[start : start + size] if is_known else jax.lax.dynamic_slice_in_dim(x, start, size)

    # Derived from the slice alone, `is_first` would mark its first row as a true start.
    return jax.tree.map(take, store_is_first(steps))


@compiled(keeps_numpy=True)
def _columns(steps: Steps, lanes: Any) -> Steps:
    return jax.tree.map(lambda x: x[:, lanes], steps)


def _take_lanes(steps: Steps, lanes: Any) -> Steps:
    """`x[:, lanes]` for each leaf."""
    if isinstance(lanes, slice):
        return _columns(steps, lanes)
    expected = "a slice, an int, a vector of ints, or a flag a lane"
    if lanes is None or lanes is Ellipsis:
        raise TypeError(mistake("lanes", expected, lanes))
    lanes, num_lanes = as_array(lanes, "lanes"), steps.shape[1]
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
        return mask(exists, jax.tree.map(lambda x: jnp.asarray(x)[:, lanes], steps))
    lanes = np.asarray(lanes, np.int64)
    if (outside := lanes[(lanes < -num_lanes) | (lanes >= num_lanes)]).size:
        raise ValueError(mistake("lanes", f"numbers of the {num_lanes} lanes", outside[0]))
    return _columns(steps, lanes if _is_on_host(steps) else jax.device_put(lanes))


@compiled(keeps_numpy=True)
def _successors(observation: PyTree, flags: Flags) -> Fields:
    """The fields that `with_successors` changes."""
    goes_on, ended = flags.goes_on, flags.valid & flags.terminated

    def leaf(x: Any) -> Any:
        def stretch(rows: slice) -> Any:
            following = np.minimum(np.arange(rows.start, rows.stop) + 1, len(x) - 1)
            return where(goes_on[rows], x[following], mask(ended[rows], x[rows]))

        if namespace(x, goes_on) is np:
            return build(x, len(x), stretch)
        return where(goes_on, jnp.roll(x, -1, axis=0), mask(ended, x))

    changes = {"is_first": _derived_is_first(flags), "valid": flags.valid & ~flags.interrupted}
    return changes | {"next_observation": jax.tree.map(leaf, observation)}


def _end_to_end(episodes: list[Steps], capacity: int | None) -> Steps:
    """The work of `Steps.from_episodes`. Concrete episodes are joined on the host."""
    episodes = episodes or [Steps(None, None, np.zeros(0, np.float32), np.zeros(0, bool))]
    traced = is_traced(episodes)

    def convert(x: Any) -> Any:
        on_device = traced or jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return jnp.asarray(x) if on_device else np.asarray(x)

    # Empty episodes are left out, since their dtypes mean little, unless there are no others.
    numbered = [(i, each) for i, each in enumerate(episodes) if len(each.reward)]
    numbered = numbered or [(0, episodes[0])]
    parts = [
        with_ends_marked(jax.tree.map(convert, as_arrays(each, f"episode {i}")))
        for i, each in numbered
    ]
    reward_dtype = jnp.result_type(*{part.reward.dtype for part in parts})
    parts = [from_fields(vars(x) | {"reward": x.reward.astype(reward_dtype)}) for x in parts]
    for (number, _), part in zip(numbered, parts, strict=True):
        check_like(part, f"episode {number}", parts[0], f"episode {numbered[0][0]}", outer_rank=1)

    total = sum(len(part.reward) for part in parts)
    capacity = total if capacity is None else static_int(capacity, "capacity")
    if capacity < total:
        ends = np.cumsum([len(part.reward) for part in parts])
        fix = f"Raise it: episode {numbered[np.argmax(ends > capacity)][0]} is the first left over."
        raise ValueError(mistake("capacity", f"room for {total} steps", capacity, fix))

    def join(*leaves: Any) -> Any:
        xp, first = namespace(*leaves), leaves[0]
        padding = xp.zeros_like(first, shape=(capacity - total, *first.shape[1:]))
        return xp.concatenate([*leaves, padding])

    return jax.tree.map(join, *parts)
