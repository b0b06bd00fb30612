"""`Steps` as a Minari data set, in which episodes appear whole or not at all."""

from __future__ import annotations

import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from jaxagents._core.errors import mistake
from jaxagents._core.optional import import_optional
from jaxagents._core.types import PyTree
from jaxagents._core.uninterrupted import uninterrupted
from jaxagents.data.minari.draft import Draft
from jaxagents.data.minari.files import METADATA, PACKAGE, open_folder
from jaxagents.data.minari.options import DataFormat, check_appendable, settle
from jaxagents.data.minari.runs import Joiner, storable
from jaxagents.history.steps import Steps, fields_of, flags_of, with_flags

if TYPE_CHECKING:
    from minari import MinariDataset


class MinariWriter:
    """Records rollout after rollout as the episodes of a local Minari data set. Host only.

    Episodes that span rollouts are joined, and memory holds only those under way. Each goes to a
    hidden folder as it ends, and appears in the data set at `flush` or `close`. Leaving a `with`
    block closes the writer, even through an error or Ctrl-C. But an overwrite that fails before
    its first flush is thrown away, and the old data set stays.

    Threads and signals' handlers may call it at any time: the calls take turns. Ctrl-C waits for
    the call under way, so each is done whole or not at all.

    Values are stored exactly, in the dtypes of their spaces, with these changes:

    - Every `Discrete` is int64, and rewards that are not float32 become float64. In Arrow and
      Parquet, all rewards take the dtype of the first ones.
    - Lists and named tuples come back as tuples, and specs lose their names.
    - Minari keeps the reset's info before those of the steps, and gets zeros for it. An info's
      floats of under 32 bits become float32. In Arrow and Parquet, an info of shape `[1]` loads
      as a scalar.
    - Each episode's metadata gains Minari's usual statistics, such as `rewards_sum`.

    Args:
        dataset_id: Such as `"expert-v0"` or `"cartpole/expert-v0"`, under `MINARI_DATASETS_PATH`.
            A namespace has at least two characters.
        observation_spec: Specs of one observation, nested in dicts and tuples. Keys are strings
            without `/`.
        action_spec: The same for one action.
        env: One Gymnasium environment, its id or its spec, for Minari's `recover_environment`. It
            is made once as a check, and its spaces become the data set's.
        append: Adds to the data set that has this id, if there is one, and keeps its spaces.
            Several writers may append at once. Give the `info` that the data set has: Minari 0.5
            cannot loop over Arrow episodes whose infos differ.
        overwrite: Replaces that data set, at the first flush. The disk needs room for both.
        data_format: `"hdf5"`, `"arrow"` or `"parquet"`. The last two take no empty array, no
            episode of over 32,767 steps and, before Minari 0.6, no dict within the `info`. By
            default that of the data set that is added to, or else `"hdf5"`.
        jpeg_encoding: Stores uint8 images of 32 by 32 and up, `[H, W]` or `[H, W, 3]`, as JPEG,
            which changes their pixels. By default as in the data set that is added to, or else not.

    Raises:
        ValueError: The id is malformed or taken, the format cannot hold the specs, or the settings
            differ from those of the data set that is added to.
    """

    def __init__(
        self,
        dataset_id: str,
        *,
        observation_spec: PyTree,
        action_spec: PyTree,
        env: Any = None,
        append: bool = False,
        overwrite: bool = False,
        data_format: DataFormat | None = None,
        jpeg_encoding: bool | None = None,
    ) -> None:
        self._minari = import_optional("minari", "Writing a Minari data set", PACKAGE)
        self._locks = import_optional("filelock", "Writing a Minari data set")
        jpeg = False if jpeg_encoding is None else jpeg_encoding
        for name, flag in {"append": append, "overwrite": overwrite, "jpeg_encoding": jpeg}.items():
            if not isinstance(flag, bool):
                raise TypeError(mistake(name, "True or False", repr(flag)))
        if append and overwrite:
            raise ValueError(mistake("MinariWriter", "append or overwrite", "both"))
        self._root = self._minari.storage.get_dataset_path().absolute()
        _check_id(self._minari, self._root, dataset_id, may_exist=append or overwrite)
        self._id, self._appends, self._overwrites = dataset_id, append, overwrite
        specs, existing = (observation_spec, action_spec), self._existing()
        self._storing = settle(self._minari, specs, env, data_format, jpeg_encoding, existing)
        self._joiner = Joiner(self._storing)
        self._draft = Draft(self._minari, self._root, dataset_id, self._storing, append)
        self._is_closed, self._turn = False, threading.Lock()

    @property
    def num_episodes(self) -> int:
        """How many whole episodes this writer has been given."""
        return self._draft.written

    @property
    def num_dropped(self) -> int:
        """How many episodes it left out, because it did not see their start or their end.

        `close` adds those that are still under way.
        """
        return self._joiner.dropped

    def add(self, steps: Steps) -> None:
        """Takes the next rollout or, if it raises an error, none of it.

        Episodes are numbered by the call in which they end, and then lane after lane. One that is
        under way is dropped if the next call begins a new episode, or does not start from its last
        successor, up to the rounding that `ReplayBuffer.add` allows. One that an invalid row
        follows, or that `is_first` cuts off within a call, is stored as truncated, unless a later
        step goes on from it.

        h5py can crash the process after a failed write, at once or as Python exits. So the writer
        first checks for twice each episode's size in free space, with 4 MiB to spare. That cannot
        foresee a quota, or another program filling the disk. No data set is harmed, but if an HDF5
        write fails, save the steps since the last flush in another way at once.

        Args:
            steps: `[T]` or `[T, B]`, with the lanes and the `info` of the first call. They need a
                `next_observation` and one reward a step. They may have an `info` of nested dicts of
                real numbers, but no `extras`. Invalid rows are left out.

        Raises:
            ValueError: The steps are not as above, or do not fit the specs, though floats may
                exceed their bounds. Or a `next_observation` is not its run's next row: Minari
                stores each observation once.
            OSError: The disk has too little room.
        """
        self._alone(self._add, storable(steps, "MinariWriter.add"))

    def flush(self) -> None:
        """Puts the episodes that have ended into the data set, where a kill cannot lose them.

        It waits for the disk, opens the new files again, and compares their metadata and a checksum
        of every value. Then one rename makes all the new episodes appear. A kill may leave a
        `.writing-*` folder, which Minari ignores and you can delete, like an append's `.lock` file.
        A kill between the two renames of an overwrite leaves the old data set in `.replaced-*`.

        An append neither copies nor changes a stored episode. An HDF5 file cannot be changed safely
        in place, so each later flush adds a `part-*.hdf5`, and `main_data.hdf5` becomes a list of
        links to the parts. Copying that list is the only cost that grows with the data set. On a
        disk without hard links the new files are copied too, as is the old HDF5 file at the first
        append.

        Raises:
            OSError: The disk has too little room, or did not keep what was written. The episodes
                stay in their hidden folder, and you can try again.
        """
        self._alone(self._flush)

    def close(self) -> MinariDataset:
        """Flushes, drops the episodes under way, and returns the data set.

        Raises:
            OSError: As for `flush`. You can try again.
            ValueError: No episode ended, so there is no data set.
        """
        self._alone(self._close)
        if (dataset := self._existing()) is None:
            found = f"none, and {self.num_dropped} without a start or an end"
            fix = "Record for longer or, to store each run as it is, use to_minari."
            raise ValueError(mistake(f"data set {self._id!r}", "a whole episode", found, fix))
        return dataset

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: object) -> None:
        try:
            self._alone(self._close, error is not None)
        finally:
            if not self._is_closed:  # An interrupt came before the closing had begun.
                self._alone(self._close, error is not None)
        if error is None:
            self.close()

    def _alone(self, change: Callable[..., None], *args: Any) -> None:
        def in_turn() -> None:
            with self._turn:
                change(*args)

        uninterrupted(in_turn, "MinariWriter")

    def _add(self, steps: Steps) -> None:
        if self._is_closed:
            fix = "Open another with append=True."
            raise ValueError(mistake("MinariWriter.add", "an open writer", "a closed one", fix))
        self._joiner.add(fields_of(steps), self.num_episodes, self._draft.write)

    def _flush(self) -> None:
        if not self._draft.episodes:
            return
        try:
            if self._appends:
                self._append()
            else:
                self._draft.create(self._overwrites)
        finally:
            if self._draft.is_published:
                self._appends, self._overwrites = True, False
                self._draft.discard()

    def _append(self) -> None:
        with self._locks.FileLock(self._root / f".{self._id.replace('/', '.')}.lock"):
            if (existing := self._existing()) is None:
                self._draft.create(overwrite=False)
            else:
                check_appendable(self._storing, existing)  # Another writer may have made it.
                self._draft.append_to(existing.storage.data_path)

    def _close(self, has_failed: bool = False) -> None:
        self._is_closed = True
        if has_failed and self._overwrites and (self._root / self._id).exists():
            self._draft.discard()  # Half a recording must not replace a whole one.
            self._joiner.drop_held()
        try:
            if last := self._joiner.cut_off():
                self._draft.write(iter(last))
            self._joiner.drop_held(len(last))
            self._flush()
        except Exception as error:
            if self._draft.episodes:
                error.add_note(f"The new episodes are kept in {self._draft.data}.")
            raise
        self._draft.discard()

    def _existing(self) -> Any:
        """The data set that the next episodes are added to, or None."""
        data = self._root / self._id / "data"
        is_there = self._appends and data.exists()
        return open_folder(self._minari, data, self._id) if is_there else None


def to_minari(
    steps: Steps,
    dataset_id: str,
    *,
    observation_spec: PyTree,
    action_spec: PyTree,
    data_format: DataFormat = "hdf5",
    jpeg_encoding: bool = False,
    overwrite: bool = False,
    env: Any = None,
    append: bool = False,
) -> MinariDataset:
    """Writes steps as a local Minari data set, with one use of a `MinariWriter`. Host only.

    Each run becomes an episode, lane after lane, and one that did not terminate is marked
    truncated. Minari cannot mark an episode as carried on, so a run that opens in mid-episode comes
    back with `is_first` set. To join consecutive rollouts, use a writer.

    A call that fails leaves no new data set, and any old one as it was. Once every episode is
    written, Ctrl-C waits for the flush.

    Args:
        steps: `[T]` or `[T, B]`, as for `MinariWriter.add`.
        dataset_id: Such as `"cartpole/expert-v0"`, under `MINARI_DATASETS_PATH`.
        observation_spec: Specs of one observation, nested in dicts and tuples.
        action_spec: The same for one action.
        data_format: `"hdf5"`, `"arrow"` or `"parquet"`. To append, pass the data set's own.
        jpeg_encoding: Stores images as JPEG, which changes their pixels. To append, pass the data
            set's own.
        overwrite: Replaces the data set that has this id, if there is one.
        env: One Gymnasium environment, its id or its spec, for Minari's `recover_environment`.
        append: Adds to the data set that has this id, if there is one.

    Returns:
        The `MinariDataset`.

    Raises:
        ValueError: No row is valid, or a `MinariWriter` refuses the settings or the steps.
        OSError: The disk has too little room, or did not keep what was written.
    """
    writer = MinariWriter(
        dataset_id,
        observation_spec=observation_spec,
        action_spec=action_spec,
        env=env,
        append=append,
        overwrite=overwrite,
        data_format=data_format,
        jpeg_encoding=jpeg_encoding,
    )
    steps = storable(steps, "to_minari")
    flags = flags_of(steps)
    if not flags.valid.any():
        raise ValueError(mistake("steps", "at least one valid row", "none"))
    try:
        # Ctrl-C may stop this long step at once, since the draft is then discarded.
        writer._add(with_flags(steps, flags.with_ends_marked()._replace(is_first=flags.starts)))
        writer.flush()
    finally:
        writer._alone(writer._draft.discard)  # The caller still has the steps.
    return writer.close()


def _check_id(minari: Any, root: Path, dataset_id: str, may_exist: bool) -> None:
    if not isinstance(dataset_id, str):
        raise TypeError(mistake("dataset_id", "a string", type(dataset_id).__name__))
    match = minari.dataset.minari_dataset.DATASET_ID_RE.fullmatch(dataset_id)
    if not match or match["version"] is None or "//" in dataset_id:
        expected = "an id such as 'expert-v0' or 'cartpole/expert-v0'"
        raise ValueError(mistake("dataset_id", expected, repr(dataset_id)))
    target = root / dataset_id
    if target.exists() and not (target / "data" / METADATA).exists():
        found = f"{target}, which is not a data set"
        raise ValueError(mistake("dataset_id", "a free id", found, "Choose another."))
    if target.exists() and not may_exist:
        fix = "Choose another, or pass append=True or overwrite=True."
        found = f"{dataset_id!r}, which already exists"
        raise ValueError(mistake("dataset_id", "a free id", found, fix))
