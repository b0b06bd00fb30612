"""Finding the episodes in the flat columns of a log. All of it runs on the host."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxagents._core import runs
from jaxagents._core.checks import check_leading
from jaxagents._core.chunks import take
from jaxagents._core.errors import mistake, require_concrete, warn
from jaxagents._core.types import PyTree
from jaxagents.history.fields import TREES, Fields, as_columns, check_successors
from jaxagents.history.logs import grouping
from jaxagents.history.logs.cells import Column, as_vector
from jaxagents.history.logs.grouping import OTHER_COLUMNS, SHIFT, Grouping

_END_FLAGS = ("terminated", "truncated")


def from_columns(
    given: Fields,
    dividers: Fields,
    episode_terminated: Any,
    includes_final_observation: bool,
    reward_axes: int,
) -> Fields:
    """The work of `Steps.from_flat`. `dividers` are its lengths, episode starts and episode ids."""
    fix = "Under a trace, build ja.Steps from per-step flags."
    require_concrete((given, dividers, episode_terminated), "Steps.from_flat", fix)
    dividers = {name: x for name, x in dividers.items() if x is not None}
    _check_options(given, dividers, episode_terminated, includes_final_observation)
    if given["reward"] is None:
        if reward_axes:
            raise ValueError(mistake("reward", f"{reward_axes} further axes", None, "Pass zeros."))
        given = given | {"reward": np.zeros(_count_rows(given, dividers), np.float32)}
    columns = _columns(given, dividers, reward_axes)
    size = len(columns["reward"])
    observed = {len(column) for column in jax.tree.leaves(columns["observation"])}
    if includes_final_observation and observed == {size} and size:
        fields, episodes = _with_closing_rows(columns, dividers)
    else:
        fields, episodes = _with_a_step_a_row(columns, dividers, includes_final_observation)
    if not reward_axes:
        fields["reward"] = _one_a_step(fields["reward"])

    lengths = episodes.lengths
    last = np.zeros(len(fields["reward"]), bool)
    last[np.cumsum(lengths)[lengths > 0] - 1] = True
    if episode_terminated is not None:
        ended = grouping.episode_flags(episode_terminated, "episode_terminated", episodes.names)
        fields["terminated"] = last & np.repeat(ended, lengths)
    jumps = np.zeros_like(last)
    if given["next_observation"] is not None:
        check_successors(fields["observation"], fields["next_observation"])
        jumps = grouping.jumps(fields["observation"], fields["next_observation"], size) & ~last
    _check_ends(fields["terminated"] | fields["truncated"], last | jumps, episodes)
    if jumps.any():
        fields, last = _split_at(jumps, fields, last, episodes.order)
    elif episodes.order is not None and given["next_observation"] is None:
        numbers = np.repeat(np.arange(len(lengths)), lengths + includes_final_observation)
        grouping.warn_of_restarting_ids(numbers[np.argsort(episodes.order)])

    first = runs.preceding(last, True)
    lengths = np.diff(np.flatnonzero(first), append=len(first))
    grouping.warn_of_dummy_first_rows(fields, np.flatnonzero(first))
    if given["truncated"] is None:
        grouping.warn_of_time_limit(lengths[fields["terminated"][last]])
    interrupted = last & ~fields["terminated"]
    if given["terminated"] is not None and given["truncated"] is not None:
        # With both flags given and neither set, the log stopped in mid-episode. That can only be
        # its last episode or, where ids interleave, any of them.
        interrupted[-1 if episodes.order is None else 0 :] = False
    fields["truncated"] = fields["truncated"] | interrupted
    if "episode_starts" in dividers and size and episodes.lengths[0]:
        first[0] = columns["episode_starts"].flags()[0]  # The log may open in mid-episode.
    return fields | {"is_first": first}


def _check_ends(done: np.ndarray, last: np.ndarray, episodes: Grouping) -> None:
    if (early := np.flatnonzero(done & ~last)).size:
        lengths, ends = episodes.lengths, np.cumsum(episodes.lengths)
        episode = np.searchsorted(ends, early[0], side="right")
        found = f"one at step {early[0] - ends[episode] + lengths[episode]} of {lengths[episode]}"
        fix = "Keep only its last flag, or leave the marks out so that the flags divide episodes."
        expected = "terminated or truncated at its last step only"
        raise ValueError(mistake(f"episode {episodes.names[episode]!r}", expected, found, fix))


def _split_at(
    jumps: np.ndarray, fields: Fields, last: np.ndarray, order: np.ndarray | None
) -> tuple[Fields, np.ndarray]:
    """Ends an episode at each jump too. `order` gives the fields' rows in the log."""
    row = jumps.argmax() if order is None else order[jumps].min()
    found = f"{jumps.sum():,} such rows within episodes, from row {row} on"
    fix = (
        "Each now ends an episode. Mark those ends or, if the episodes do go on, add the "
        "successors afterwards with steps.replace(next_observation=...)."
    )
    warn(mistake("next_observation", "an end wherever it is not the next row", found, fix))
    last = last | jumps
    if order is None:
        return fields, last
    # Episodes that shared an id go back to their places, in order of first appearance.
    first = runs.preceding(last, True)
    rows = np.argsort(order[first][np.cumsum(first) - 1], kind="stable")
    return jax.tree.map(lambda x: take(x, rows), fields), last[rows]


def _check_options(
    given: Fields, dividers: Fields, episode_terminated: Any, with_final: bool
) -> None:
    if len(dividers) > 1 or not (dividers or any(given[name] is not None for name in _END_FLAGS)):
        expected = "one of lengths, episode_starts and episode_ids, or the end flags alone"
        fix = "For a single episode, pass lengths=[len(reward)]."
        raise ValueError(mistake("from_flat", expected, " and ".join(dividers) or "none", fix))
    if episode_terminated is not None and given["terminated"] is not None:
        raise ValueError(mistake("from_flat", "terminated or episode_terminated", "both"))
    if with_final and given["next_observation"] is not None:
        expected = "includes_final_observation or next_observation"
        raise ValueError(mistake("from_flat", expected, "both", "Leave the first off."))


def _one_a_step(reward: np.ndarray) -> np.ndarray:
    if reward.shape[1:] not in ((), (1,)):
        fix = f"Pass one column or, for agents or objectives, reward_axes={reward.ndim - 1}."
        raise ValueError(mistake("reward", "shape [N] or [N, 1]", reward.shape, fix))
    return as_vector(reward, "reward")


def _as_columns(tree: PyTree, name: str, size: int, convert: Any) -> PyTree:
    """`as_columns`, where any mapping counts as a dict: an HDF5 group, or an .npz file."""

    def leaf(value: Any, path: str) -> PyTree:
        if isinstance(value, Mapping):
            return _as_columns(dict(value), path, size, convert)
        return convert(value, path)

    return as_columns(tree, name, (size,), leaf)


def _count_rows(given: Fields, dividers: Fields) -> int:
    """Counts the rows of a log with no rewards. It ignores observations, which may be more."""

    def length(value: Any, _: str) -> int:
        is_column: bool = np.iterable(value)  # A scalar is refused later, by name.
        return len(value) if is_column else 0

    for name in (*_END_FLAGS, "episode_starts", "episode_ids"):
        if (column := (given | dividers).get(name)) is not None:
            return length(column, name)
    for name in ("action", "next_observation", "extras", "info"):
        if lengths := jax.tree.leaves(_as_columns(given[name], name, 0, length)):
            return lengths[0]
    return max(int(Column(dividers["lengths"], "lengths").numbers(allow_nan=False).sum()), 0)


def _columns(given: Fields, dividers: Fields, reward_axes: int) -> Fields:
    """A `Column` in place of each leaf. All but the observation are as long as the reward."""
    columns: Fields = {"reward": Column(given["reward"], "reward")}
    size = len(columns["reward"] if reward_axes else _one_a_step(columns["reward"].cells))
    flags = {name: given[name] for name in _END_FLAGS}
    for name, value in (flags | {"episode_starts": dividers.get("episode_starts")}).items():
        columns[name] = Column(np.zeros(size, bool) if value is None else value, name)
        if (found := len(as_vector(columns[name].cells, name))) != size:
            fix = "Pass flags, not indices."
            raise ValueError(mistake(name, f"{size} flags, like {OTHER_COLUMNS}", found, fix))
    for name in TREES:
        columns[name] = _as_columns(given[name], name, size, Column)
        if name != "observation":
            cells = jax.tree.map(lambda column: column.cells, columns[name])
            check_leading(cells, name, (size,), OTHER_COLUMNS)
    return columns


def _divided(columns: Fields, dividers: Fields, with_closing_rows: bool = False) -> Grouping:
    size = len(columns["reward"])
    if "episode_ids" in dividers:
        return grouping.by_ids(dividers["episode_ids"], size)
    if "lengths" in dividers:
        return grouping.by_lengths(dividers["lengths"], size, with_closing_rows)
    return grouping.by_starts(columns["episode_starts"].flags())


def _with_a_step_a_row(
    columns: Fields, dividers: Fields, with_final: bool
) -> tuple[Fields, Grouping]:
    """Reads a log whose observations alone may have a row more for each episode."""
    if dividers:
        episodes = _divided(columns, dividers)
    else:
        done = columns["terminated"].flags() | columns["truncated"].flags()
        episodes = grouping.by_starts(runs.preceding(done))
        grouping.warn_of_repeated_flags(episodes.lengths)
    _check_observations(columns["observation"], episodes, with_final)
    grouping.refuse_blank_first_rows(columns, _first_rows(episodes))
    if with_final:
        if episodes.order is not None:
            fix = "Give every column a row for the final observation, or pass next_observation."
            due = "episodes one after another"
            raise ValueError(mistake("includes_final_observation", due, "interleaved ids", fix))
        lengths = episodes.lengths
        rows = np.arange(lengths.sum()) + np.repeat(np.arange(len(lengths)), lengths)
        return _read(columns, None, rows, rows + 1), episodes
    return _read(columns, episodes.order, episodes.order, None), episodes


def _first_rows(episodes: Grouping) -> np.ndarray:
    """Where in the log each episode of two rows or more begins."""
    places = (np.cumsum(episodes.lengths) - episodes.lengths)[episodes.lengths > 1]
    return places if episodes.order is None else episodes.order[places]


def _closing_rows(columns: Fields, blank: np.ndarray, done: np.ndarray) -> np.ndarray:
    """Marks the closing rows: those with a blank reward or, if none is blank, an end flag."""
    if blank[0] and not blank[-1]:
        grouping.refuse_blank_first_rows(columns, np.zeros(1, int))
    # Of two flagged rows together, the first is the last step and the second its closing row.
    closing = blank if blank.any() else done & ~runs.following(done)
    if not closing[-1]:
        expected = "a blank reward, like the other closing rows" if blank.any() else "an end flag"
        fix = "Mark the episodes with episode_ids, episode_starts or lengths."
        subject = f"row {len(blank) - 1}, the log's last"
        raise ValueError(mistake(subject, expected, "none", _NO_CLOSING + fix))
    return closing


def _with_closing_rows(columns: Fields, dividers: Fields) -> tuple[Fields, Grouping]:
    """Reads a log in which each episode closes with a row that holds only its final observation."""
    blank = columns["reward"].missing()
    flags = {name: columns[name].flags_or_blanks() for name in _END_FLAGS}
    if dividers:
        episodes = _divided(columns, dividers, True)
    else:
        done = flags["terminated"] | flags["truncated"]
        episodes = grouping.by_starts(runs.preceding(_closing_rows(columns, blank, done)))
    grouping.refuse_blank_first_rows(columns, _first_rows(episodes))
    order = np.arange(len(blank)) if episodes.order is None else episodes.order
    places = np.cumsum(episodes.lengths)[episodes.lengths > 0] - 1
    closing = order[places]
    # Many logs give a closing row a reward of zero. Any other reward shows that the row is really
    # a step, which would be lost.
    filled = closing[~blank[closing]]
    if (paid := filled[np.nonzero(columns["reward"].numbers(filled))[0]]).size:
        episode = np.flatnonzero(episodes.lengths)[np.argmax(closing == paid[0])]
        subject = f"reward at row {paid[0]}, the last of episode {episodes.names[episode]!r}"
        fix = f"If the row is a step, add a closing row or leave that option off. {SHIFT}"
        found = columns["reward"].cells[paid[0]]
        raise ValueError(mistake(subject, "none, or 0", found, _NO_CLOSING + fix))

    steps = np.delete(np.arange(len(order)), places)
    fields = _read(columns, order[steps], order[steps], order[steps + 1])
    for name in _END_FLAGS:  # Some logs put the end flag beside the final observation.
        flagged = np.zeros(len(order), bool)
        flagged[closing] = flags[name][closing]
        fields[name] = fields[name] | flagged[order[steps + 1]]
    return fields, episodes._replace(lengths=np.maximum(episodes.lengths - 1, 0))


_NO_CLOSING = (
    "With includes_final_observation and columns of one length, each episode's last row holds "
    "only its final observation, and is dropped. "
)


def _read(columns: Fields, rows: Any, observed: Any, successors: Any) -> Fields:
    """The fields from these rows; None stands for all. `successors` index the observations."""

    def read(tree: PyTree, rows: Any, warns: bool) -> PyTree:
        def leaf(column: Column) -> np.ndarray:
            numbers = column.numbers(rows)
            if warns:
                column.warn_of_nan(numbers, rows)
            return numbers

        return jax.tree.map(leaf, tree)

    fields = {name: columns[name].flags(rows) for name in _END_FLAGS}
    fields["reward"] = read(columns["reward"], rows, True)
    fields["observation"] = read(columns["observation"], observed, True)
    fields["action"] = read(columns["action"], rows, True)
    # The rest get no warning of NaN, which logs often put where a value means nothing.
    fields |= {name: read(columns[name], rows, False) for name in ("extras", "info")}
    if successors is None:
        return fields | {"next_observation": read(columns["next_observation"], rows, False)}
    return fields | {"next_observation": read(columns["observation"], successors, False)}


def _check_observations(tree: PyTree, episodes: Grouping, with_final: bool) -> None:
    lengths = episodes.lengths
    due = np.cumsum(lengths + with_final)
    size, total = lengths.sum(), (lengths + with_final).sum()
    for column in jax.tree.leaves(tree):
        rows = len(column)
        if column.cells.ndim and rows == total:
            continue
        final = ", and a final one" if with_final else ""
        fix = f"Give each episode one observation a step{final}."
        if rows == size + len(lengths) and not with_final:
            fix = "Pass includes_final_observation=True."
        if len(due):
            episode = min(int(np.searchsorted(due, rows, side="right")), len(due) - 1)
            verb = "run out in" if rows < total else "are left over after"
            name = episodes.names[episode]
            fix = f"Rows {verb} episode {name!r}, of {lengths[episode]} steps. {fix}"
        raise ValueError(mistake(column.name, f"{total} rows", f"shape {column.cells.shape}", fix))
