"""Reading a Minari data set's episodes into NumPy rows, checking each against its metadata."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxagents._core.checks import check_shape
from jaxagents._core.errors import mistake, named_leaves, warn
from jaxagents.data.minari.files import ARROW_STEPS, EpisodeFiles, damaged, open_dataset
from jaxagents.data.minari.spaces import cast_real, map_space
from jaxagents.history.fields import FIELDS, FLAGS, Fields
from jaxagents.history.logs.cells import first_rounded_id, rounding_mistake

_TOO_WIDE = "If it needs 64 bits, turn them on: jax.config.update('jax_enable_x64', True)."


class EpisodeReader:
    """The `ids` and `lengths` of a data set's episodes, and the means to read a range of them."""

    _rounded: tuple[Any, ...] = ()  # The paths of the infos whose rounding was warned of.

    def __init__(
        self,
        dataset: Any,
        purpose: str,
        info: bool | Sequence[str],
        observation_keys: Sequence[str] | None,
    ) -> None:
        dataset = open_dataset(dataset, purpose)
        self.files = EpisodeFiles(dataset.storage, dataset.id)
        self.ids = np.array(dataset.episode_indices, np.int64)
        self._spaces = {"observations": dataset.observation_space, "actions": dataset.action_space}
        if observation_keys is not None:
            space = dataset.observation_space
            keyed = dict(space) if isinstance(space, Mapping) else {}
            kept = _pick(keyed, observation_keys, "observation_keys")
            self._spaces["observations"] = type(dataset.observation_space)(kept)
        # The setting is read now, since a callback's thread may see another x64 setting.
        self._x64_off = jax.dtypes.canonicalize_dtype(np.float64) == np.float32
        self._warned = False
        self._row = self._example_row()
        if info is not False:
            self._row["info"] = self._example_info(info)
        self.lengths = np.fromiter(self.files.lengths(self.ids), np.int64)
        if self.lengths.sum() != dataset.total_steps:
            for number in range(len(self.ids)):  # Names the episode at fault, if there is one.
                self.read(number, number + 1, self.lengths[number])
            expected = f"{dataset.total_steps} steps, as its metadata says"
            found = f"{self.lengths.sum()} in {len(self.ids)} episodes"
            fix = damaged(self.files.metadata_path)
            raise ValueError(mistake(f"data set {dataset.id!r}", expected, found, fix))

    def read(
        self, start: int, stop: int, capacity: int, on_episode: Callable[[], Any] = lambda: None
    ) -> Fields:
        """The episodes `ids[start:stop]` end to end, padded with zeros to `capacity` rows."""
        rows = jax.tree.map(lambda x: np.zeros((capacity, *x.shape), x.dtype), self._row)
        columns, end = jax.tree.leaves(rows), 0
        stored = self._episodes(self.ids[start:stop])
        for episode, length in zip(stored, self.lengths[start:stop], strict=True):
            steps = self._steps(episode, int(length))
            if not self._warned and (nans := np.flatnonzero(np.isnan(steps["reward"]))).size:
                warn(
                    f"{self.files.subject(episode['id'])}: the reward at step {nans[0]} is NaN, "
                    "which spreads to returns and losses. Later episodes may hold more. Replace "
                    "them, or leave such episodes out with dataset.filter_episodes."
                )
                self._warned = True
            for column, leaf in zip(columns, jax.tree.leaves(steps), strict=True):
                column[end : end + length] = leaf
            end += length
            on_episode()
        return dict.fromkeys(FIELDS) | rows

    def _episodes(self, ids: np.ndarray) -> Iterator[Fields]:
        """The stored episodes, with only those keys of an observation that were asked for."""
        space = self._spaces["observations"]
        for episode in self.files.episodes(ids):
            if isinstance(space, Mapping) and isinstance(seen := episode["observations"], Mapping):
                episode["observations"] = {key: seen[key] for key in space if key in seen}
            yield episode

    def _example_info(self, keys: bool | Sequence[str]) -> Fields:
        """The shapes and dtypes of one step's info, as the first episode has them."""
        if not len(self.ids):
            return {}
        infos = next(self._episodes(self.ids[:1]))["infos"] or {}
        infos = infos if keys is True else _pick(infos, keys, "info")
        for path, leaf in named_leaves(infos, f"{self.files.subject(self.ids[0])}: infos"):
            if np.asarray(leaf).dtype.kind not in "biuf" or not np.ndim(leaf):
                found = f"{np.asarray(leaf).dtype} of shape {np.shape(leaf)}"
                fix = "List the keys to load, as in info=['success']."
                raise ValueError(mistake(path, "numbers for each step", found, fix))

        def like(stored: np.ndarray) -> jax.ShapeDtypeStruct:
            dtype = jax.dtypes.canonicalize_dtype(stored.dtype)
            return jax.ShapeDtypeStruct(self._info_rows(stored).shape[1:], dtype)

        return jax.tree.map(like, infos)

    def _info_rows(self, stored: Any) -> np.ndarray:
        """In Arrow, an info of one number a step is written as a column."""
        return np.asarray(stored) if self.files.is_hdf5 else _flat(np.asarray(stored))

    def _example_row(self) -> Fields:
        """The shapes and dtypes of a row: the spaces', with floats as wide as they are stored."""

        def leaf(path: str, space: Any, *stored: Any) -> jax.ShapeDtypeStruct:
            dtypes = [space.dtype, *(np.asarray(each).dtype for each in stored)]
            widens = all(dtype.kind == "f" for dtype in dtypes)
            dtype = np.result_type(*dtypes) if widens else space.dtype
            return jax.ShapeDtypeStruct(space.shape, jax.dtypes.canonicalize_dtype(dtype))

        subject = next(map(self.files.subject, self.ids), f"data set {self.files.name!r}")
        for name, space in self._spaces.items():  # Refuses a space before Minari decodes it.
            map_space(leaf, space, f"{subject}: {name}")
        first = list(self._episodes(self.ids[:1]))  # Empty if the data set is.
        observation, action = (
            map_space(leaf, space, f"{subject}: {name}", *(episode[name] for episode in first))
            for name, space in self._spaces.items()
        )
        # Rewards are floats even if the first episode's are integers, since later ones may not be.
        narrow = any(episode["rewards"].dtype == np.float32 for episode in first)
        reward = jax.ShapeDtypeStruct((), np.float32 if narrow or self._x64_off else np.float64)
        row = {"observation": observation, "next_observation": observation, "action": action}
        return row | {"reward": reward} | dict.fromkeys(FLAGS, jax.ShapeDtypeStruct((), bool))

    def _steps(self, episode: Fields, length: int) -> Fields:
        """One stored episode as checked rows."""
        subject, found = self.files.subject(episode["id"]), np.size(episode["rewards"])
        too_long = not self.files.is_hdf5 and length > ARROW_STEPS
        if too_long and (found != length or self.files.written_before_0_6()):
            raise ValueError(
                f"{subject} has {length} steps. Before version 0.6, Minari misreads "
                f"{self.files.storage.FORMAT} episodes of over {ARROW_STEPS:,} steps, and may "
                "write them out of order: record the data set with data_format='hdf5'."
            )
        if found != length:
            fix = damaged(self.files.length_path(episode["id"]))
            raise ValueError(mistake(subject, f"{length} steps, as its metadata says", found, fix))

        def column(count: int, path: str, _: Any, stored: Any, like: Any) -> np.ndarray:
            stored = np.asarray(stored)
            if stored.shape != (count, *like.shape):
                expected = f"shape {(count, *like.shape)} for {length} steps"
                fix = damaged(self.files.metadata_path)
                raise ValueError(mistake(path, expected, stored.shape, fix))
            # Only a float may lose digits, and only on its way to JAX's float32.
            rounds = self._x64_off and stored.dtype.kind == "f" and like.dtype == np.float32
            return cast_real(stored, like.dtype, path, _TOO_WIDE if self._x64_off else "", rounds)

        def columns(name: str, like: Any, count: int) -> Any:
            check, path = functools.partial(column, count), f"{subject}: {name}"
            return map_space(check, self._spaces[name], path, episode[name], like)

        def info(keys: tuple[Any, ...], like: Any) -> np.ndarray:
            path, stored = f"{subject}: infos{jax.tree_util.keystr(keys)}", episode["infos"]
            for key in keys:
                if not isinstance(stored, Mapping) or key.key not in stored:
                    fix = "List the keys that all episodes have, as in info=['success']."
                    raise ValueError(mistake(path, "values, as in the first episode", "none", fix))
                stored = stored[key.key]
            rows = self._info_rows(stored)
            # Minari's collector keeps the reset's info first, which belongs to no step.
            rows = rows[1:] if rows.shape[:1] == (length + 1,) else rows
            narrow = column(length, path, None, rows, like)
            is_rounded = (rows.dtype, narrow.dtype) == (np.float64, np.float32)
            if is_rounded and keys not in self._rounded and (at := first_rounded_id(rows, narrow)):
                self._rounded = (*self._rounded, keys)
                warn(rounding_mistake(path, rows[at]))
            return narrow

        observations = columns("observations", self._row["observation"], length + 1)
        last = np.arange(length) == length - 1
        terminated, truncated = (
            _end_flags(_flat(episode[name]), f"{subject}: {name}", last)
            for name in ("terminations", "truncations")
        )
        rewards = _flat(episode["rewards"])
        if rewards.dtype.kind == "f":  # An appended episode's may be wider than the first one's.
            path = f"{subject}: rewards"
            rewards = cast_real(rewards, self._row["reward"].dtype, path, _TOO_WIDE, rounds=True)
        return {
            "observation": jax.tree.map(lambda x: x[:-1], observations),
            "next_observation": jax.tree.map(lambda x: x[1:], observations),
            "action": columns("actions", self._row["action"], length),
            "reward": column(length, f"{subject}: rewards", None, rewards, self._row["reward"]),
            "terminated": terminated,
            "truncated": truncated | (last & ~terminated),
            "valid": True,
            "is_first": last[::-1],
            "info": jax.tree.map_with_path(info, self._row.get("info")),
        }


def _pick(nest: Mapping[str, Any], keys: Any, name: str) -> dict[str, Any]:
    if not isinstance(keys, list | tuple) or not keys:
        raise TypeError(mistake(name, "a list of keys", repr(keys)))
    for key in keys:
        if key not in nest:
            raise ValueError(mistake(name, f"keys out of {list(nest)}", repr(key)))
    return {key: nest[key] for key in keys}


def _flat(stored: np.ndarray) -> np.ndarray:
    """Minari's standard gives rewards and flags as `[N, 1]`, though its collector writes `[N]`."""
    return stored[:, 0] if stored.shape[1:] == (1,) else stored


def _end_flags(stored: Any, path: str, last: np.ndarray) -> np.ndarray:
    check_shape(stored, path, last.shape, "rewards")
    flags = cast_real(np.asarray(stored), bool, path, "Flags are booleans, or 0 and 1.")
    if (early := np.flatnonzero(flags & ~last)).size:
        found = f"one at step {early[0]} of {len(last)}"
        fix = "Record each episode apart, or leave this one out with dataset.filter_episodes."
        raise ValueError(mistake(path, "a flag at the last step only", found, fix))
    return flags
