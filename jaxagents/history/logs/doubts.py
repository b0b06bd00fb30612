"""Patterns that suggest a log means something other than its columns were passed as."""

import jax
import numpy as np

from jaxagents._core.errors import mistake, warn
from jaxagents.history.fields import Fields
from jaxagents.history.logs.cells import Column

# A pattern counts if it holds in this share of the episodes, and in at least this many.
_NEARLY_ALL, _SEVERAL = 0.8, 4

SHIFT = (
    "If each episode's first row is the reset, and a row holds the action that led to it, drop "
    "the first rows from every column but the observation, and pass "
    "includes_final_observation=True."
)


def _is_usual(holds: np.ndarray) -> bool:
    return bool(holds.sum() >= max(_SEVERAL, _NEARLY_ALL * len(holds)))


def refuse_blank_first_rows(columns: Fields, first: np.ndarray) -> None:
    """Refuses a log whose episodes all open with a blank action or reward: it is a row out."""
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
    """For episodes that the flags alone divide, where a repeated flag makes one of one step."""
    repeats = (lengths[1:] == 1)[lengths[:-1] > 1]
    if _is_usual(repeats):
        found = (
            f"flags on consecutive rows at {repeats.sum():,} of {len(repeats):,} ends, which "
            f"makes {(lengths == 1).sum():,} episodes of one step"
        )
        fix = "Keep only each episode's last flag. If those are episodes, say so with lengths."
        warn(mistake("terminated and truncated", "one flag at each end", found, fix))


def warn_of_time_limit(lengths: np.ndarray) -> None:
    """`lengths` are those of the terminated episodes, in a log that has no flag for time-outs."""
    longest = lengths.max(initial=0)
    if longest > 1 and _is_usual(at_limit := lengths == longest):
        found = f"{at_limit.sum():,} of {len(lengths):,} that last exactly {longest} steps"
        fix = (
            "If that is a time limit, pass those ends as truncated, or a critic learns that "
            "nothing follows them. If the task does end there, pass a truncated that is all False."
        )
        warn(mistake("terminated", "episodes that end of themselves", found, fix))


def warn_of_restarting_ids(ids: np.ndarray) -> None:
    """`ids` are numbered by first appearance. In joined logs they count up, and then start over."""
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
