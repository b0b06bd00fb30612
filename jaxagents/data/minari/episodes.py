"""Reading a Minari data set's episodes into NumPy rows, and holding each to its metadata."""

import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxagents._core.checks import check_shape
from jaxagents._core.errors import mistake
from jaxagents.data.minari import files
from jaxagents.data.minari.spaces import ARROW_STEPS, cast, map_space
from jaxagents.history.fields import FIELDS, FLAGS, Fields

_TOO_WIDE = "If it needs 64 bits, turn them on: jax.config.update('jax_enable_x64', True)."


class Episodes:
    """The `ids` and `lengths` of a data set's episodes, and the means to read a range of them."""

    def __init__(self, dataset: Any, purpose: str) -> None:
        dataset = files.open_dataset(dataset, purpose)
        self.name: str = dataset.id
        self.ids = np.array(dataset.episode_indices, np.int64)
        self._storage = dataset.storage
        self._spaces = {"observations": dataset.observation_space, "actions": dataset.action_space}
        # Settled now, since a callback's thread may read under another setting.
        self._rounds = jax.dtypes.canonicalize_dtype(np.float64) == np.float32
        self._warned = False
        self._row = self._example_row()
        self.lengths = np.fromiter(files.read_lengths(self._storage, self.name, self.ids), np.int64)
        if self.lengths.sum() != dataset.total_steps:
            for number in range(len(self.ids)):  # Names the episode at fault, if there is one.
                self.read(number, number + 1, self.lengths[number])
            expected = f"{dataset.total_steps} steps, as its metadata says"
            found = f"{self.lengths.sum()} in {len(self.ids)} episodes"
            fix = files.damaged(self._storage.data_path / files.METADATA)
            raise ValueError(mistake(f"data set {self.name!r}", expected, found, fix))

    def subject(self, episode_id: int) -> str:
        """An episode as errors name it."""
        return files.episode_name(self.name, episode_id)

    def read(
        self, start: int, stop: int, capacity: int, tick: Callable[[], Any] = lambda: None
    ) -> Fields:
        """The episodes `ids[start:stop]` end to end, padded with zeros to `capacity` rows."""
        rows = jax.tree.map(lambda x: np.zeros((capacity, *x.shape), x.dtype), self._row)
        columns, end = jax.tree.leaves(rows), 0
        stored = self._fetch(self.ids[start:stop])
        for episode, length in zip(stored, self.lengths[start:stop], strict=True):
            steps = self._steps(episode, int(length))
            if not self._warned and (nans := np.flatnonzero(np.isnan(steps["reward"]))).size:
                message = (
                    f"{self.subject(episode['id'])}: the reward at step {nans[0]} is NaN, which "
                    "spreads to returns and losses. Later episodes may hold more. Replace them, "
                    "or leave such episodes out with dataset.filter_episodes."
                )
                warnings.warn(message, UserWarning, stacklevel=3)
                self._warned = True
            leaves = jax.tree.leaves(steps)
            for column, leaf in zip(columns, leaves, strict=True):
                column[end : end + length] = leaf
            end += length
            tick()
        return dict.fromkeys(FIELDS) | rows

    def _fetch(self, ids: np.ndarray) -> Iterator[Fields]:
        return files.read_episodes(self._storage, self.name, ids)

    def _example_row(self) -> Fields:
        """The shapes and dtypes of a row: the spaces', with floats as wide as they are stored."""

        def leaf(path: str, space: Any, *stored: Any) -> jax.ShapeDtypeStruct:
            dtypes = [space.dtype, *(np.asarray(each).dtype for each in stored)]
            widens = all(dtype.kind == "f" for dtype in dtypes)
            dtype = np.result_type(*dtypes) if widens else space.dtype
            return jax.ShapeDtypeStruct(space.shape, jax.dtypes.canonicalize_dtype(dtype))

        subject = self.subject(self.ids[0]) if len(self.ids) else f"data set {self.name!r}"
        for name, space in self._spaces.items():  # Refuses a space before Minari decodes it.
            map_space(leaf, space, f"{subject}: {name}")
        first = list(itertools.islice(self._fetch(self.ids[:1]), 1))
        observation, action = (
            map_space(leaf, space, f"{subject}: {name}", *(episode[name] for episode in first))
            for name, space in self._spaces.items()
        )
        # Whole rewards in one episode say nothing of the next one's.
        single = any(episode["rewards"].dtype == np.float32 for episode in first)
        reward = jax.ShapeDtypeStruct((), np.float32 if single or self._rounds else np.float64)
        row = {"observation": observation, "next_observation": observation, "action": action}
        return row | {"reward": reward} | dict.fromkeys(FLAGS, jax.ShapeDtypeStruct((), bool))

    def _steps(self, episode: Fields, length: int) -> Fields:
        """One stored episode as checked rows."""
        subject, found = self.subject(episode["id"]), np.size(episode["rewards"])
        if found != length:
            fix = files.damaged(files.length_file(self._storage, episode["id"]))
            if self._storage.FORMAT != "hdf5" and length > ARROW_STEPS:
                fix = (
                    f"Minari misreads {self._storage.FORMAT} episodes of over {ARROW_STEPS:,} "
                    "steps: record the data set with data_format='hdf5'."
                )
            raise ValueError(mistake(subject, f"{length} steps, as its metadata says", found, fix))

        def column(path: str, stored: Any, like: Any, count: int = length) -> np.ndarray:
            stored = np.asarray(stored)
            if stored.shape != (count, *like.shape):
                expected = f"shape {(count, *like.shape)} for {length} steps"
                fix = files.damaged(self._storage.data_path / files.METADATA)
                raise ValueError(mistake(path, expected, stored.shape, fix))
            return cast(stored, like.dtype, path, _TOO_WIDE * self._rounds, self._rounds)

        def nest(name: str, like: Any, count: int) -> Any:
            def leaf(path: str, _: Any, stored: Any, like: Any) -> np.ndarray:
                return column(path, stored, like, count)

            return map_space(leaf, self._spaces[name], f"{subject}: {name}", episode[name], like)

        seen = nest("observations", self._row["observation"], length + 1)
        last = np.arange(length) == length - 1
        terminated, truncated = (
            _end_flags(_flat(episode[name]), f"{subject}: {name}", last)
            for name in ("terminations", "truncations")
        )
        return {
            "observation": jax.tree.map(lambda x: x[:-1], seen),
            "next_observation": jax.tree.map(lambda x: x[1:], seen),
            "action": nest("actions", self._row["action"], length),
            "reward": column(f"{subject}: rewards", _flat(episode["rewards"]), self._row["reward"]),
            "terminated": terminated,
            "truncated": truncated | (last & ~terminated),
            "valid": True,
            "is_first": last[::-1],
        }


def _flat(stored: np.ndarray) -> np.ndarray:
    """Minari's standard gives rewards and flags as `[N, 1]`, though its collector writes `[N]`."""
    return stored[:, 0] if stored.shape[1:] == (1,) else stored


def _end_flags(stored: Any, path: str, last: np.ndarray) -> np.ndarray:
    check_shape(stored, path, last.shape, "rewards")
    flags = cast(np.asarray(stored), bool, path, "Flags are booleans, or 0 and 1.")
    if (early := np.flatnonzero(flags & ~last)).size:
        found = f"one at step {early[0]} of {len(last)}"
        fix = "Record each episode apart, or leave this one out with dataset.filter_episodes."
        raise ValueError(mistake(path, "a flag at the last step only", found, fix))
    return flags
