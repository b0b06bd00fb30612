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
    """Records rollout after rollout as the episodes of a local data set. Host only.

    Episodes that span rollouts are joined, and each goes to a hidden folder as it ends. They
    appear in the data set at `flush` or `close`, once they have been read back and found equal.
    Leaving a `with` block closes the writer, even through an error.

    Threads and signals' handlers may call it at any time: the calls take turns. Ctrl-C waits for
    the call under way, so each is done whole or not at all.

    Args:
        dataset_id: Such as `"cartpole/expert-v0"`, under `MINARI_DATASETS_PATH`.
        observation_spec: Specs of one observation, nested in dicts and tuples.
        action_spec: The same for one action.
        env: A Gymnasium environment, its id or its spec, for Minari's `recover_environment`.
        append: Add to the data set that has this id, if there is one.
        overwrite: Replace it.
        data_format: `"hdf5"`, or `"arrow"` or `"parquet"` for episodes of up to 32,767 steps. By
            default that of the data set that is added to, or else `"hdf5"`.
        jpeg_encoding: Store uint8 images of 32 by 32 and up as JPEG, which changes their pixels.
            By default as in the data set that is added to, or else not.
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
        """The whole episodes that this writer has been given."""
        return self._draft.written

    @property
    def num_dropped(self) -> int:
        """The episodes whose start or end it did not see. `close` adds those still under way."""
        return self._joiner.dropped

    def add(self, steps: Steps) -> None:
        """Takes the next `[T]` or `[T, B]` steps or, if it raises an error, none of them.

        They need a `next_observation`, and may have an `info` of nested dicts, but no `extras`.
        """
        self._alone(self._add, storable(steps, "MinariWriter.add"))

    def flush(self) -> None:
        """Puts the episodes that have ended into the data set, where a kill cannot lose them."""
        self._alone(self._flush)

    def close(self) -> MinariDataset:
        """Flushes, drops the unfinished episodes, and returns the data set.

        Raises:
            OSError: The disk has too little room, or did not keep what was written. The episodes
                stay in their hidden folder, and `close` may be tried again.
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
    """Writes each run as an episode, with one use of a `MinariWriter`, whose options it takes.

    Runs go lane after lane, and one that did not terminate is marked truncated. A call that fails
    leaves no new data set, and any old one as it was. Ctrl-C waits once every episode is drafted.
    To append, pass the data set's own `data_format` and `jpeg_encoding`. Host only.

    Raises:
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
