"""Finding the episodes in the flat columns of a log. All of it runs on the host."""

from typing import Any

import jax
import numpy as np

from jaxagents._core import runs
from jaxagents._core.arrays import as_array, as_flags, check_leading, check_shape
from jaxagents._core.errors import PyTree, mistake, named_leaves, require_concrete
from jaxagents.history.fields import Fields, as_columns


def from_columns(
    columns: Fields, marks: Fields, episode_terminated: Any, includes_final_observation: bool
) -> Fields:
    """The work of `Steps.from_flat`; `marks` holds its three ways to mark episodes."""
    fix = "Under a trace, build ja.Steps from per-step flags."
    require_concrete((columns, marks, episode_terminated), "Steps.from_flat", fix)
    reward = _vector(_column(columns["reward"], "reward"), "reward")
    size = len(reward)
    fields: Fields = {"reward": reward}
    for name in ("terminated", "truncated"):
        given = columns[name]
        fields[name] = np.zeros(size, bool) if given is None else _flags(given, name, size)
    for name in ("observation", "action", "next_observation", "extras"):
        fields[name] = as_columns(columns[name], name, (size,), _column)
        if name != "observation":
            check_leading(fields[name], name, (size,), "reward")

    marks = {name: mark for name, mark in marks.items() if mark is not None}
    if len(marks) > 1 or not (marks or any(columns[k] is not None for k in _END_FLAGS)):
        expected = "one of lengths, episode_starts and episode_ids, or the end flags alone"
        fix = "For a single episode, pass lengths=[len(reward)]."
        raise ValueError(mistake("from_flat", expected, " and ".join(marks) or "none", fix))
    done = fields["terminated"] | fields["truncated"]
    lengths, names, order = _episodes(marks, done)

    _check_observations(fields["observation"], lengths, names, includes_final_observation)
    if includes_final_observation:
        if order is not None or fields["next_observation"] is not None:
            found = "next_observation too" if order is None else "interleaved episode_ids"
            fix = "Pass one observation a step, with next_observation, and leave this off."
            expected = "episodes one after another, without next_observation"
            raise ValueError(mistake("includes_final_observation", expected, found, fix))
        rows = np.arange(size) + np.repeat(np.arange(len(lengths)), lengths)
        fields["next_observation"] = jax.tree.map(lambda x: x[rows + 1], fields["observation"])
        fields["observation"] = jax.tree.map(lambda x: x[rows], fields["observation"])
    if order is not None:
        fields, done = jax.tree.map(lambda x: x[order], (fields, done))

    ends = np.cumsum(lengths)
    last = np.zeros(size, bool)
    last[ends[lengths > 0] - 1] = True
    if (early := np.flatnonzero(done & ~last)).size:
        episode = np.searchsorted(ends, early[0], side="right")
        found = f"one at step {early[0] - ends[episode] + lengths[episode]} of {lengths[episode]}"
        fix = "Check the marks, or leave them out so that the flags alone divide the episodes."
        expected = "terminated or truncated at its last step only"
        raise ValueError(mistake(f"episode {names[episode]!r}", expected, found, fix))
    if episode_terminated is not None:
        if columns["terminated"] is not None:
            raise ValueError(mistake("from_flat", "terminated or episode_terminated", "both"))
        ended = _flags(episode_terminated, "episode_terminated", len(lengths), "the episodes")
        fields["terminated"] = last & np.repeat(ended, lengths)
    fields["truncated"] = fields["truncated"] | (last & ~fields["terminated"])
    fields["is_first"] = runs.preceding(last, True)
    if "episode_starts" in marks:  # The log may open in mid-episode.
        fields["is_first"] = _flags(marks["episode_starts"], "episode_starts", size)
    return fields


_END_FLAGS = ("terminated", "truncated")


def _episodes(marks: Fields, done: np.ndarray) -> tuple[np.ndarray, Any, np.ndarray | None]:
    """Each episode's length and name, and the order that groups the rows if they interleave."""
    size = len(done)
    if "episode_ids" in marks:
        return _group(marks["episode_ids"], size)
    if "lengths" in marks:
        lengths = _lengths(marks["lengths"], size)
    else:
        starts = runs.preceding(done)
        if marks:
            starts = _flags(marks["episode_starts"], "episode_starts", size)
        lengths = np.diff(np.flatnonzero(starts | (np.arange(size) == 0)), append=size)
    return lengths, range(len(lengths)), None


def _lengths(value: Any, size: int) -> np.ndarray:
    lengths = _vector(_column(value, "lengths"), "lengths")
    if (wrong := np.flatnonzero(~(lengths >= 0) | (lengths != np.floor(lengths)))).size:
        expected = "a whole number of steps"
        raise ValueError(mistake(f"lengths of episode {wrong[0]}", expected, lengths[wrong[0]]))
    lengths = lengths.astype(np.int64)
    if lengths.sum() != size:
        fix = "Count steps, not observations, and list every episode."
        if (over := np.flatnonzero(np.cumsum(lengths) > size)).size:
            fix = f"The rows run out in episode {over[0]}. {fix}"
        raise ValueError(mistake("lengths", f"a sum of {size}, like reward", lengths.sum(), fix))
    return lengths


def _group(value: Any, size: int) -> tuple[np.ndarray, list[Any], np.ndarray | None]:
    # As objects, so that 64-bit ids are not narrowed, nor 1 and "1" merged.
    ids = _vector(np.asarray(value, dtype=object), "episode_ids")
    check_shape(ids, "episode_ids", (size,), "reward")
    numbers: dict[Any, int] = {}
    episode = np.array([numbers.setdefault(name, len(numbers)) for name in ids], np.int64)
    for name, number in numbers.items():
        same = name == name  # NaN and pandas' NA are the values that do not equal themselves.
        if name is None or not (isinstance(same, bool | np.bool_) and same):
            found = f"{name} at row {np.argmax(episode == number)}"
            raise ValueError(mistake("episode_ids", "an id a row", found, "Fill or drop the row."))
    order = np.argsort(episode, kind="stable") if (np.diff(episode) < 0).any() else None
    return np.bincount(episode), list(numbers), order


def _check_observations(tree: PyTree, lengths: np.ndarray, names: Any, with_final: bool) -> None:
    due = np.cumsum(lengths + with_final)
    size, total = lengths.sum(), (lengths + with_final).sum()
    for path, leaf in named_leaves(tree, "observation"):
        rows = len(leaf) if leaf.ndim else 0
        if leaf.ndim and rows == total:
            continue
        fix = "Give each episode one observation a step" + ", and a final one." * with_final
        fix += "." * (not with_final)
        if rows == size + len(lengths) * (not with_final):
            fix = f"Pass includes_final_observation={not with_final}."
        if len(due):
            episode = min(int(np.searchsorted(due, rows, side="right")), len(due) - 1)
            verb = "run out in" if rows < total else "are left over after"
            fix = f"Rows {verb} episode {names[episode]!r}, of {lengths[episode]} steps. {fix}"
        raise ValueError(mistake(path, f"{total} rows", f"shape {leaf.shape}", fix))


def _column(value: Any, name: str) -> np.ndarray:
    array = np.asarray(value)
    if array.dtype == object:  # pandas keeps arrays, and mixed types, as one object a cell.
        try:
            array = np.array(array.tolist())
        except ValueError as error:
            raise ValueError(mistake(name, "cells of one shape", "several", "Pad them.")) from error
    return np.asarray(as_array(array, name))


def _vector(array: np.ndarray, name: str) -> np.ndarray:
    if array.ndim == 0 or array.shape[1:] not in ((), (1,)):
        raise ValueError(mistake(name, "shape [N] or [N, 1]", array.shape, "Pass one column."))
    return array.reshape(len(array))


def _flags(value: Any, name: str, size: int, like: str = "reward") -> np.ndarray:
    flags = _vector(_column(value, name), name)
    if len(flags) != size:
        fix = "Pass flags, not indices."
        raise ValueError(mistake(name, f"{size} flags, like {like}", len(flags), fix))
    return np.asarray(as_flags(flags, name))
