"""Joining rollouts into the episodes that Minari stores, refusing what those cannot hold."""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxagents._core.checks import check_like
from jaxagents._core.errors import mistake, require_concrete
from jaxagents._core.runs import Flags
from jaxagents._core.types import PyTree
from jaxagents.data.minari.files import ARROW_STEPS, Storing
from jaxagents.data.minari.spaces import cast_real, check_key, map_space
from jaxagents.history.fields import FLAGS, Fields, reward_shape_of
from jaxagents.history.steps import Steps, checked_steps, fields_of, from_fields
from jaxagents.replay.adding import nearly_equal
from jaxagents.specs.bounds import within
from jaxagents.specs.conversions import from_gymnasium


def storable(steps: Steps, purpose: str) -> Steps:
    """`[T]` or `[T, B]` steps in NumPy, if Minari has a place for all their fields."""
    require_concrete(steps, purpose, "Return the steps from compiled code, and write them.")
    fields = fields_of(checked_steps(steps, host=True))
    if further := reward_shape_of(fields):
        fix = "Minari stores no more. Pick or sum: steps.replace(reward=steps.reward[..., 0])."
        found = f"rewards of shape {further}"
        raise ValueError(mistake("steps.reward", "one number a step", found, fix))
    if fields["next_observation"] is None:
        fix = (
            "Minari stores each episode's final observation. If that is unknown, "
            "steps.with_successors() repeats a terminated row's own and drops other last rows."
        )
        raise ValueError(mistake("steps", "a next_observation", None, fix))
    if jax.tree.leaves(fields["extras"]):
        fix = "Move it into the info, or drop it: steps.replace(extras=None)."
        raise ValueError(mistake("steps.extras", None, "arrays that would be lost", fix))
    return from_fields(jax.device_get(fields | {"info": _info(fields["info"], "steps.info")}))


def _info(tree: PyTree, path: str) -> dict[str, Any]:
    """Nested dicts of arrays, which is all that Minari gives back as it was."""
    if not jax.tree.leaves(tree):
        return {}
    if not isinstance(tree, Mapping):
        fix = "Name its parts, as in {'success': x}, or drop it: steps.replace(info=None)."
        raise ValueError(mistake(path, "a dict", type(tree).__name__, fix))
    info: dict[str, Any] = {}
    for key, value in tree.items():
        check_key(key, path)
        name = f"{path}[{key!r}]"
        if not isinstance(value, jax.Array | np.ndarray):
            info |= {key: inner} if (inner := _info(value, name)) else {}
        elif 0 in value.shape[1:] or not _is_real(value.dtype):
            found = f"{value.dtype}{list(value.shape)}"
            raise ValueError(mistake(name, "real numbers", found, "Convert it, or leave it out."))
        else:  # Neither HDF5 nor Parquet has every narrow float.
            is_narrow = value.dtype.kind not in "biu" and value.itemsize < 4
            info[key] = np.asarray(value, np.float32 if is_narrow else None)
    return info


def _is_real(dtype: Any) -> bool:
    is_whole = isinstance(dtype, np.dtype) and dtype.kind in "biu"
    return is_whole or jax.dtypes.issubdtype(dtype, np.floating)


class _UnderWay(NamedTuple):
    """A lane's episode that has no end flag yet."""

    pieces: list[Fields]  # Empty if its start was not seen: it is then only counted, as dropped.
    # An invalid row or another episode's start followed its last step. Unless a later step goes on
    # from there, the episode is stored as truncated.
    is_cut_off: bool


class Joiner:
    """Divides each lane into episodes, and holds the pieces of those that have not ended.

    A piece is some consecutive steps of one episode, under the names of Minari's `EpisodeBuffer`.
    """

    def __init__(self, storing: Storing) -> None:
        self._storing = storing
        self._specs = [from_gymnasium(space) for space in storing.spaces]
        self._first: Fields | None = None  # Some fields of the first rollout, with no rows.
        self._held: dict[int, _UnderWay] = {}
        self.dropped = 0

    def add(self, fields: Fields, first_id: int, write: Callable[[Iterator[Fields]], None]) -> None:
        """Gives `write` the episodes that these rows end. If it fails, the rows are not taken."""
        has_lanes = fields["valid"].ndim == 2
        if not has_lanes:
            fields = jax.tree.map(lambda x: x[:, None], fields)
        first = self._like_first(fields)
        reward_dtype = self._reward_dtype(first["reward"].dtype, fields["reward"].dtype)
        held, dropped = dict(self._held), self.dropped

        def episodes() -> Iterator[Fields]:
            nonlocal dropped
            number = first_id
            for lane in range(fields["valid"].shape[1]):
                column = jax.tree.map(operator.itemgetter((slice(None), lane)), fields)
                flags = Flags(*(column[name] for name in FLAGS))
                if lane in held and not flags.valid[:1].all():
                    held[lane] = held[lane]._replace(is_cut_off=True)
                for rows in _runs(flags):
                    name = f"episode {number} (from row {rows[0]}{f' of lane {lane}' * has_lanes})"
                    piece = self._piece(column, rows, name, reward_dtype)
                    is_first = None if flags.is_first is None else bool(flags.is_first[rows[0]])
                    before = held.pop(lane, None)
                    if before and not is_first and _goes_on(before.pieces, piece):
                        pieces = [*before.pieces, piece] if before.pieces else []
                    else:
                        # Without `is_first`, a run that goes on from nothing counts as a start.
                        pieces = [] if is_first is False else [piece]
                        if before and before.pieces and before.is_cut_off:
                            yield _joined(before.pieces)
                            number += 1
                        elif before and pieces:
                            # A new episode replaces the held one. If the new run has no start, it
                            # is taken for the rest of the held one, and counted once, at its end.
                            dropped += 1
                    self._check_length(pieces, name)
                    if not (piece["terminations"][-1] or piece["truncations"][-1]):
                        held[lane] = _UnderWay(pieces, rows[-1] < len(flags.valid) - 1)
                    elif pieces:
                        yield _joined(pieces)
                        number += 1
                    else:
                        dropped += 1

        write(episodes())
        self._first, self._held, self.dropped = first, held, dropped

    def cut_off(self) -> list[Fields]:
        """The held episodes that are over, should no more steps come."""
        return [_joined(x.pieces) for x in self._held.values() if x.pieces and x.is_cut_off]

    def drop_held(self, stored: int = 0) -> None:
        """Forgets the held episodes, and counts all but the `stored` ones as dropped."""
        self._held, self.dropped = {}, self.dropped + len(self._held) - stored

    def _like_first(self, fields: Fields) -> Fields:
        kept = {name: fields[name] for name in ("valid", "reward", "info")}
        given = jax.tree.map(lambda x: x[:0].copy(), kept)
        first = self._first or given
        lanes, due = given["valid"].shape[1], first["valid"].shape[1]
        if lanes != due:
            fix = "Episodes are joined lane by lane. For other lanes, append with another writer."
            raise ValueError(mistake("steps", f"{due} lanes, like the first ones", lanes, fix))
        check_like(given["info"], "steps.info", first["info"], "the first steps'", outer_rank=2)
        return first

    def _reward_dtype(self, first: np.dtype, given: np.dtype) -> np.dtype:
        """Minari 0.5 cannot loop over Arrow episodes whose rewards differ in dtype."""
        if self._storing.data_format != "hdf5":
            if self._storing.reward_dtype is not None:
                return self._storing.reward_dtype
            given = first
        return given if given == np.float32 else np.dtype(np.float64)

    def _check_length(self, pieces: list[Fields], name: str) -> None:
        data_format = self._storing.data_format
        if data_format != "hdf5" and (size := sum(len(x["rewards"]) for x in pieces)) > ARROW_STEPS:
            fix = f"Minari 0.5 misreads longer {data_format} episodes: pass data_format='hdf5'."
            raise ValueError(mistake(name, f"at most {ARROW_STEPS:,} steps", size, fix))

    def _piece(self, column: Fields, rows: np.ndarray, name: str, reward_dtype: Any) -> Fields:
        """A checked copy of these rows, in the dtypes of the spaces."""
        run = jax.tree.map(lambda x: x[rows], column)
        observation_space, action_space = self._storing.spaces
        observations = self._specs[0], run["observation"], run["next_observation"]
        actions = self._specs[1], run["action"]
        fix = f"This data set stores rewards as {reward_dtype}: cast them to that."
        return {
            "observations": map_space(
                _with_final, observation_space, f"{name}: observation", *observations
            ),
            "actions": map_space(_in_space, action_space, f"{name}: action", *actions),
            "rewards": cast_real(run["reward"], reward_dtype, f"{name}: reward", fix),
            "terminations": run["terminated"],
            "truncations": run["truncated"],
            "infos": run["info"],
        }


def _runs(flags: Flags) -> list[np.ndarray]:
    """The rows of each of one lane's runs."""
    rows = np.flatnonzero(flags.valid)
    return np.split(rows, np.flatnonzero(flags.starts[rows]))[1:]


def _goes_on(pieces: list[Fields], later: Fields) -> bool:
    """Whether `later` starts from where the pieces led. It does not if a rollout was skipped."""
    if not pieces:
        return True
    end = jax.tree.map(lambda x: x[-1:], pieces[-1]["observations"])
    start = jax.tree.map(lambda x: x[:1], later["observations"])
    return nearly_equal(start, end, np.ones(1, bool)).item()


def _joined(pieces: list[Fields]) -> Fields:
    # Each piece but the last ends with the observation that the next one begins with.
    earlier = [
        piece | {"observations": jax.tree.map(lambda x: x[:-1], piece["observations"])}
        for piece in pieces[:-1]
    ]
    episode = jax.tree.map(lambda *x: np.concatenate(x), *earlier, pieces[-1])
    episode["truncations"][-1] |= not episode["terminations"][-1]
    # Minari keeps the reset's info before those of the steps. `Steps` have none.
    episode["infos"] = jax.tree.map(lambda x: np.insert(x, 0, 0, axis=0), episode["infos"])
    return episode


def _in_space(path: str, space: Any, spec: Any, rows: Any) -> np.ndarray:
    fix = "Pass the spec that describes these steps."
    if not isinstance(rows, np.ndarray) or rows.shape[1:] != space.shape:
        found = rows.shape[1:] if isinstance(rows, np.ndarray) else type(rows).__name__
        raise ValueError(mistake(path, f"rows of shape {space.shape}", found, fix))
    rows = cast_real(rows, space.dtype, path, fix)
    # Floats are not held to their bounds, which unclipped actions and many environments exceed.
    if rows.dtype.kind in "iu" and not (inside := within(spec, rows, path)).all():
        raise ValueError(mistake(path, f"values in {space}", rows[~inside][0], fix))
    return rows


def _with_final(path: str, space: Any, spec: Any, observation: Any, successor: Any) -> np.ndarray:
    """A run's `T` observations and its final one. Every other successor must be the next row."""
    observation, successor = (_in_space(path, space, spec, x) for x in (observation, successor))
    due, given = observation[1:], successor[:-1]
    differs = (due != given) & ((due == due) | (given == given))  # Two NaNs agree.
    if differs.any():
        expected = f"step {np.nonzero(differs)[0][0]}'s next_observation to be the next row"
        found = f"{given[differs][0]} against {due[differs][0]}"
        fix = "Minari stores each observation once. If an episode ends there, mark it truncated."
        raise ValueError(mistake(path, expected, found, fix))
    return np.concatenate([observation, successor[-1:]])
