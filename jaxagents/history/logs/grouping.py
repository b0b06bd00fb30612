"""What a log says about its episodes, and the patterns which suggest that it was misread."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents._core.arrays import is_masked
from jaxagents._core.checks import check_shape
from jaxagents._core.chunks import chunks
from jaxagents._core.errors import mistake, warn
from jaxagents._core.types import PyTree
from jaxagents.history.fields import Fields
from jaxagents.history.logs.cells import Column, as_vector, is_missing

_SAMPLED_ROWS = 256  # Enough to tell how large a feature usually is.
# A suspicious pattern counts if it holds in this share of the episodes, and in at least this many.
_NEARLY_ALL, _SEVERAL = 0.8, 4

OTHER_COLUMNS = "the other columns"
SHIFT = (
    "If each episode's first row is the reset, and a row holds the action that led to it, drop "
    "the first rows from every column but the observation, and pass "
    "includes_final_observation=True."
)


class Grouping(NamedTuple):
    """A log's episodes, in order of first appearance."""

    lengths: np.ndarray
    names: Sequence[Any]
    order: np.ndarray | None = None  # The rows episode by episode, if the episodes interleave.


def by_starts(starts: np.ndarray) -> Grouping:
    """Divides the rows at each flag. Row 0 opens an episode, marked or not."""
    size = len(starts)
    lengths = np.diff(np.flatnonzero(starts | (np.arange(size) == 0)), append=size)
    return Grouping(lengths, range(len(lengths)))


def by_lengths(value: Any, size: int, with_closing_rows: bool = False) -> Grouping:
    """Divides `size` rows by lengths, which may count each episode's closing row or leave it out.

    A closing row holds only an episode's final observation.
    """
    lengths = as_vector(Column(value, "lengths").numbers(allow_nan=False), "lengths")
    if (wrong := np.flatnonzero((lengths < 0) | (lengths != np.floor(lengths)))).size:
        expected = "a whole number of steps"
        raise ValueError(mistake(f"lengths of episode {wrong[0]}", expected, lengths[wrong[0]]))
    lengths = lengths.astype(np.int64)
    if with_closing_rows and lengths.sum() + len(lengths) == size:
        lengths += 1
    if lengths.sum() != size:
        fix = "Count steps, not observations, and list every episode."
        if (over := np.flatnonzero(np.cumsum(lengths) > size)).size:
            fix = f"The rows run out in episode {over[0]}. {fix}"
        expected = f"a sum of {size}, like {OTHER_COLUMNS}"
        raise ValueError(mistake("lengths", expected, lengths.sum(), fix))
    labels = _labels(value)
    if labels is not None and not _counts_up(labels):
        _warn_of_position("lengths", "Mark the rows with episode_ids")
    return Grouping(lengths, labels or range(len(lengths)))


def by_ids(value: Any, size: int) -> Grouping:
    """Groups the rows by their ids, which may be any values, and may interleave."""
    if is_masked(value) or isinstance(value, Mapping):  # NumPy alone would misread either.
        value = Column(value, "episode_ids").cells
    # As objects, so that 64-bit ids are not narrowed, nor 1 and "1" merged.
    ids = as_vector(np.asarray(value, dtype=object), "episode_ids")
    check_shape(ids, "episode_ids", (size,), OTHER_COLUMNS)
    numbers: dict[Any, int] = {}
    episode = np.array([numbers.setdefault(name, len(numbers)) for name in ids], np.int64)
    _check_ids(list(numbers), episode)
    order = np.argsort(episode, kind="stable") if (np.diff(episode) < 0).any() else None
    return Grouping(np.bincount(episode), list(numbers), order)


def _check_ids(names: list[Any], episode: np.ndarray) -> None:
    """Refuses a blank id, and two that look like one id typed in two ways."""
    spellings: dict[Any, Any] = {}
    for number, name in enumerate(names):
        plain = " ".join(name.split()).casefold() if isinstance(name, str) else name
        if is_missing(name) or (isinstance(name, str) and not plain):
            found, fix = f"{name!r}, a missing one", "Fill or drop the row."
        elif (other := spellings.setdefault(plain, name)) is not name:
            found = f"{name!r}, which differs from {other!r} only in spaces or case"
            fix = "Spell them alike or, if they are two episodes, number the ids."
        else:
            continue
        subject = f"episode_ids at row {np.argmax(episode == number)}"
        raise ValueError(mistake(subject, "an id", found, fix))


def episode_flags(value: Any, name: str, names: Sequence[Any]) -> np.ndarray:
    """One flag for each of `names`. A Series or a dict that is keyed by them is read by key."""
    labels = _labels(value)
    flags = Column(list(value.values()) if isinstance(value, Mapping) else value, name).flags()
    if len(flags) != len(names):
        expected = f"{len(names)} flags, like the episodes"
        raise ValueError(mistake(name, expected, len(flags), "Pass flags, not indices."))
    if labels is not None and set(labels) == set(names):
        places = {label: place for place, label in enumerate(labels)}
        return flags[[places[each] for each in names]]
    if labels is not None and not (_counts_up(labels) and _counts_up(names)):
        _warn_of_position(name, "Index it by the values of episode_ids")
    return flags


def _labels(value: Any) -> list[Any] | None:
    if hasattr(value, "iloc"):
        return list(value.index)
    return list(value) if isinstance(value, Mapping) else None


def _counts_up(labels: Sequence[Any]) -> bool:
    """Whether the labels are ascending ints, which pandas' groupby leaves in their order."""
    return all(isinstance(x, int | np.integer) for x in labels) and list(labels) == sorted(labels)


def _warn_of_position(name: str, better: str) -> None:
    fix = f"{better}, or pass .to_numpy() if it is in the order of the rows."
    found = "an index that may be in another order, so it is read by position"
    warn(mistake(name, "one value an episode, in order", found, fix))


def jumps(observation: PyTree, successor: PyTree, size: int) -> np.ndarray:
    """`[size]`: the rows whose successor is not the next row's observation, beyond rounding."""
    found = np.zeros(size, bool)
    for now, then in zip(jax.tree.leaves(observation), jax.tree.leaves(successor), strict=True):
        features = tuple(range(1, now.ndim))
        precisions = [
            jnp.finfo(x.dtype).eps for x in (now, then) if jnp.issubdtype(x.dtype, jnp.inexact)
        ]
        usual = None
        for part in chunks(now, size - 1, then):
            rows = part.start + np.flatnonzero((now[1:][part] != then[part]).any(features))
            if precisions and rows.size:
                # A value near zero may be a difference of larger ones, and have their rounding
                # error. So the absolute tolerance goes by the feature's usual size.
                if usual is None:
                    usual = np.median(np.abs(np.nan_to_num(now[:: size // _SAMPLED_ROWS + 1])), 0)
                tolerance = max(1e-6, *map(float, precisions))
                close = np.isclose(now[rows + 1], then[rows], tolerance, tolerance * usual, True)
                rows = rows[~close.all(features)]
            found[rows] = True
    return found


def _is_usual(holds: np.ndarray) -> bool:
    return bool(holds.sum() >= max(_SEVERAL, _NEARLY_ALL * len(holds)))


def refuse_blank_first_rows(columns: Fields, first: np.ndarray) -> None:
    """Refuses a log whose episodes all open with a blank action or reward.

    Each of its rows holds the action that led to the observation, not the one that followed it.
    """
    column: Column
    for column in jax.tree.leaves((columns["action"], columns["reward"])):
        blank = column.missing()
        if first.size and blank[first].all() and not blank.all():
            found = "a missing one, as in the first row of every episode"
            raise ValueError(mistake(f"{column.name} at row {first[0]}", "a value", found, SHIFT))


def warn_of_dummy_first_rows(fields: Fields, first: np.ndarray) -> None:
    """Warns if only the episodes' first rows have all-zero float actions, and no reward."""
    actions = jax.tree.leaves(fields["action"])
    if not actions or any(x.dtype.kind != "f" or x[first].any() for x in actions):
        return
    if sum(x[first].size for x in actions) < _SEVERAL or fields["reward"][first].any():
        return
    acts = np.any([x.any(tuple(range(1, x.ndim))) for x in actions], 0)
    if len(acts) > len(first) and np.delete(acts, first).all():
        found = "zeros with no reward in the first row of every episode, and in no other"
        warn(mistake("action", "what was done in each row", found, SHIFT))


def warn_of_repeated_flags(lengths: np.ndarray) -> None:
    """Warns if most end flags come twice. Where flags alone divide, the second ends an episode."""
    repeats = (lengths[1:] == 1)[lengths[:-1] > 1]
    if _is_usual(repeats):
        found = (
            f"flags on consecutive rows at {repeats.sum():,} of {len(repeats):,} ends, which "
            f"makes {(lengths == 1).sum():,} episodes of one step"
        )
        fix = "Keep only each episode's last flag. If those are episodes, say so with lengths."
        warn(mistake("terminated and truncated", "one flag at each end", found, fix))


def warn_of_time_limit(lengths: np.ndarray) -> None:
    """Warns if most terminated episodes, of these `lengths`, look as if they ran out of time."""
    longest = lengths.max(initial=0)
    if longest > 1 and _is_usual(at_limit := lengths == longest):
        found = f"{at_limit.sum():,} of {len(lengths):,} that last exactly {longest} steps"
        fix = (
            "If that is a time limit, pass those ends as truncated, or a critic learns that "
            "nothing follows them. If the task does end there, pass a truncated that is all False."
        )
        warn(mistake("terminated", "episodes that end of themselves", found, fix))


def warn_of_restarting_ids(ids: np.ndarray) -> None:
    """Warns if `ids`, numbered by first appearance, count up and start over, as in joined logs."""
    starts = np.flatnonzero(np.diff(ids, prepend=-1))
    blocks, lengths = ids[starts], np.diff(starts, append=len(ids))
    restarts = blocks[1:] == 0
    # Environments that run side by side count up and start over too, but a row at a time.
    in_turns = np.median(lengths) == 1
    if (restarts | (np.diff(blocks) == 1)).all() and not in_turns:
        found = f"ids that start over at row {starts[1:][restarts][0]}"
        fix = (
            "Rows with one id were joined. If these are several logs, give each its own ids. If "
            "the episodes do go on, pass next_observation, or sort the rows by id."
        )
        warn(mistake("episode_ids", "an id for each episode", found, fix))
