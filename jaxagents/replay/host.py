"""`HostReplay`: a buffer's rows in NumPy, updated in place.

NumPy does the writes, so they compile nothing. The reads are the buffer's own, compiled for the
CPU, where XLA reads the arrays where they lie.
"""

from __future__ import annotations

import dataclasses
import math
import os
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxagents._core.arrays import USE_X64, as_arrays, cast
from jaxagents._core.checks import check_like
from jaxagents._core.chunks import chunks, release
from jaxagents._core.errors import mistake, named_leaves, require_concrete
from jaxagents._core.flags import as_flags
from jaxagents._core.runs import Flags
from jaxagents._core.types import ArrayLike, PyTree
from jaxagents._core.uninterrupted import uninterrupted
from jaxagents.history import Steps
from jaxagents.history.fields import Fields, checked
from jaxagents.history.steps import fields_of, from_fields
from jaxagents.history.windows import Pad
from jaxagents.replay import adding, edits, host_memory, snapshots
from jaxagents.replay.buffer import ReplayBuffer
from jaxagents.replay.host_memory import allocate
from jaxagents.replay.index import Handles, ReplayState, select
from jaxagents.replay.reads import ReplaySample, Transitions

_TRACEABLE = "Call it outside jit and pass the batch in, or use the ReplayBuffer itself."


class HostReplay:
    """A replay in host memory or on disk, for data that is too large for the device. Host only.

    It has the methods of a `ReplayBuffer` without the state, and changes its NumPy arrays in place.
    Batches arrive on the default device, and nothing else goes there. Threads may add, sample and
    save at once. Ctrl-C waits for a write to end, so what is stored stays whole.

    Args:
        buffer: The settings.
        example: Steps like those that it will hold, as for `buffer.init`.
        directory: Keeps the rows in memory-mapped scratch files there, which vanish with the
            process. Their space is reserved at once, so that a disk cannot fill up in mid-run.

    Raises:
        OSError: The directory's disk has too little room.
        TypeError: The steps hold typed random keys, which NumPy cannot. Store
            `jax.random.key_data(key)`.

    Examples:
        >>> import jax
        >>> import jaxagents as ja
        >>> steps = ja.Steps([0, 1], None, [1.0, 2.0], [False, True], next_observation=[1, 2])
        >>> replay = ja.HostReplay(ja.ReplayBuffer(8, 1, share_observations=True), steps)
        >>> replay.add(steps)
        >>> batch = replay.sample_transitions(jax.random.key(0), 20, discount=0.5)
        >>> replay.size(), sorted(set(batch.next_observation.tolist()))
        (2, [1, 2])
    """

    def __init__(
        self,
        buffer: ReplayBuffer,
        example: Steps,
        *,
        directory: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(buffer, ReplayBuffer):
            fix = "Pass ja.ReplayBuffer(capacity, num_lanes)."
            raise TypeError(mistake("buffer", "a ReplayBuffer", type(buffer).__name__, fix))
        require_concrete(example, "HostReplay", _TRACEABLE)
        shapes = jax.eval_shape(buffer.init, example)
        _refuse_keys(example)
        self._buffer, self._directory = buffer, directory
        # Beside an accelerator the reads are pinned to the CPU. Otherwise nothing need move.
        self._cpu = None if jax.default_backend() == "cpu" else jax.local_devices(backend="cpu")[0]
        self._state = self._allocate(shapes)
        self._view = host_memory.seen_by_jax(self._state, self._cpu)
        # A read holds the first lock, a save the second, and a write both. They are re-entrant, so
        # that a signal's handler may read or save. Each is taken by a bare `with`, since Ctrl-C
        # could strike inside a wrapper and leave the lock held.
        self._reading, self._saving = threading.RLock(), threading.RLock()
        self._is_intact = True

    def add(
        self, steps: Steps, *, priorities: ArrayLike | None = None, lanes: ArrayLike | None = None
    ) -> None:
        """Appends the valid rows of `[T, B]` steps over the oldest, as `ReplayBuffer.add` does.

        It reads them 8 MiB at a time and compiles nothing, so they may be long memory maps.
        """
        require_concrete((priorities, lanes), "HostReplay", _TRACEABLE)
        data, flags = self._checked(steps)
        lanes = adding.as_lanes(lanes, self._buffer.num_lanes, steps.shape)
        if priorities is not None:
            given = edits.as_priorities(self._state, priorities, steps.shape, "the steps")
            priorities = np.asarray(given)
        self._write(partial(self._append, self._state, data, flags, lanes, priorities))

    def size(self) -> int:
        """How many steps it holds, over all lanes."""
        with self._reading:
            return int(self._whole().size())

    def can_sample(self, minimum: int = 1) -> bool:
        """Whether it holds `minimum` steps, and one that can be drawn."""
        minimum = _to_numpy(as_arrays(minimum, "minimum"))
        with self._reading:
            tree = self._whole().priorities
            return bool(self.size() >= minimum and (tree is None or tree.total > 0))

    def sample(
        self,
        key: jax.Array,
        *,
        num_windows: int,
        length: int,
        before: int = 0,
        cross_episodes: bool = False,
        pad: Pad = "zeros",
    ) -> ReplaySample:
        """Draws `[before + length, num_windows]` steps, as `ReplayBuffer.sample` does."""
        sizes = {"num_windows": num_windows, "length": length, "before": before}
        return self._read(self._buffer.sample, key, **sizes, cross_episodes=cross_episodes, pad=pad)

    def windows(
        self, rows: ArrayLike, *, length: int, before: int = 0, pad: Pad = "zeros"
    ) -> ReplaySample:
        """Takes the windows that start at the given rows, as `ReplayBuffer.windows` does."""
        return self._read(self._buffer.windows, rows, length=length, before=before, pad=pad)

    def sample_transitions(
        self,
        key: jax.Array,
        batch_size: int,
        *,
        discount: ArrayLike,
        n: int = 1,
        stack: int | None = None,
        pad: Pad = "zeros",
    ) -> Transitions:
        """Draws n-step transitions, as `ReplayBuffer.sample_transitions` does."""
        verb = self._buffer.sample_transitions
        return self._read(verb, key, batch_size, discount=discount, n=n, stack=stack, pad=pad)

    def sample_future(
        self,
        key: jax.Array,
        indices: Handles,
        *,
        horizon: int,
        discount: ArrayLike | None = None,
        clip: bool = False,
        stack: int | None = None,
        pad: Pad = "zeros",
    ) -> tuple[PyTree, jax.Array]:
        """Draws `(goal, distance)` for each drawn step, as `ReplayBuffer.sample_future` does."""
        options = {"horizon": horizon, "discount": discount, "clip": clip, "stack": stack}
        return self._read(self._buffer.sample_future, key, indices, **options, pad=pad)

    def set_priorities(self, indices: Handles, priorities: ArrayLike) -> None:
        """Sets the priorities of drawn steps, as `ReplayBuffer.set_priorities` does."""
        state, exponent = self._state, self._buffer.priority_exponent
        indices, given = _to_numpy((indices, edits.priorities_for(state, indices, priorities)))
        assert exponent is not None  # For mypy.
        self._write(
            lambda: _update(state.priorities, edits.new_priorities(state, indices, given, exponent))
        )

    def set_extras(
        self,
        indices: Handles,
        extras: PyTree,
        *,
        before: int | None = None,
        cross_episodes: bool | None = None,
    ) -> None:
        """Writes new extras over the windows that were drawn, as `ReplayBuffer.set_extras` does."""
        extras = as_arrays(extras, "extras")
        before = edits.check_extras(self._state, indices, extras, before, cross_episodes)
        indices, extras = _to_numpy((indices, extras))
        self._write(partial(edits.new_extras, self._state, indices, extras, before))

    def to_steps(self) -> Steps:
        """A copy of all that it holds, as from `ReplayBuffer.to_steps` but with NumPy leaves."""
        return _to_numpy(self._run(self._buffer.to_steps))

    def load(self, steps: Steps) -> None:
        """Replaces what it holds with these steps, laid out as by `ReplayBuffer.load`.

        It reads them a piece at a time, as `add` does. The indices of earlier draws then name steps
        that are gone.

        Raises:
            ValueError: A step does not fit. The replay is unchanged.
        """
        data, flags = self._checked(steps)
        state, valid, source, apart = self._state, flags.valid, None, None
        if valid.shape[1] != self._buffer.num_lanes:
            source, flags, apart = adding.lay_out(flags, self._buffer.num_lanes)
        append = partial(self._append, data=data, flags=flags, source=source, apart=apart)
        empty = allocate(dataclasses.replace(state, data={}), None)
        if not adding.surely_fits(state, steps.shape):
            trial = allocate(dataclasses.replace(empty, priorities=None), None)  # An index alone.
            append(trial)
            adding.check_all_held(trial, valid)

        def replace() -> None:
            # `written` is kept, so that the indices of earlier samples name rows that are gone.
            heads = empty.heads._replace(written=state.heads.written)
            _update(state, dataclasses.replace(_started(empty), data=state.data, heads=heads))
            append(state)

        self._write(replace, replaces=True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a snapshot to one file, with little memory however large the replay is.

        It replaces an older snapshot only once all of it is on the disk. So a kill or a full disk
        leaves the last one whole, and the disk needs room for two. Other threads go on sampling,
        and their writes wait while the rows are copied. A signal's handler may call it.

        A snapshot is an uncompressed ZIP archive. Its `contents.json` has the settings and each
        array's dtype and shape, and the other members hold the arrays' bytes.

        Args:
            path: The file. A killed `save` leaves a hidden `.partial` file beside it, which the
                next process to save there removes. So give each process its own path.

        Raises:
            OSError: The path is a folder, or the file could not be written.
        """
        with snapshots.created(path) as file, self._saving:
            snapshots.write(file, self._buffer, self._whole())

    def restore(self, path: str | os.PathLike[str]) -> None:
        """Replaces what it holds with a snapshot.

        It reads the file twice, first to check it. Afterwards, use only indices that were drawn
        from the saved steps or since, because others may name the wrong ones.

        Args:
            path: A file that `save` wrote.

        Raises:
            ValueError: The file is damaged, or is from a replay with other settings or fields. The
                replay is unchanged.
        """
        with snapshots.opened(path, self._buffer, self._state) as snapshot:
            self._write(partial(snapshots.read, snapshot, self._state), replaces=True)

    @property
    def state(self) -> ReplayState:
        """A copy of the state as its `ReplayBuffer` would have it, with NumPy leaves.

        It moves the steps to the device or into an Orbax checkpoint. With a `directory`, the copy
        is in scratch files there. Setting it copies a state in, with the same effect as `restore`.
        """
        copy = self._allocate(self._state)
        with self._saving:
            _update(copy, self._whole())
        return copy

    @state.setter
    def state(self, state: ReplayState) -> None:
        self._buffer._check(state)
        check_like(state, "state", self._state, "this replay's")
        self._write(partial(_update, self._state, _to_numpy(state)), replaces=True)

    def __reduce__(self) -> Any:
        raise TypeError("A HostReplay cannot be pickled or copied. Call replay.save(path) instead.")

    def _allocate(self, like: ReplayState) -> ReplayState:
        index = _started(allocate(dataclasses.replace(like, data={}), None))
        return dataclasses.replace(index, data=allocate(like.data, self._directory))

    def _checked(self, steps: Steps) -> tuple[Fields, Flags]:
        """The data as NumPy arrays, uncopied and so perhaps still in 64 bits, and the flags."""
        adding.shape_of(steps)
        _refuse_keys(steps)
        data, flags = adding.split(from_fields(_to_numpy(checked(fields_of(steps), (), "any"))))
        no_rows = as_arrays(select(data, slice(0)), "steps")
        adding.check_data(self._state, no_rows)
        models = jax.tree.leaves(no_rows)
        for (name, x), due in zip(named_leaves(data, "steps"), models, strict=True):
            if x.dtype != due.dtype:  # The cast is tried now, so that no write stops half way.
                for rows in chunks(x, len(x)):
                    cast(x[rows], due.dtype, name, USE_X64)
        given = {name: as_flags(x, name) for name, x in flags._asdict().items() if x is not None}
        return data, Flags(**given)

    def _append(
        self,
        state: ReplayState,
        data: Fields,
        flags: Flags,
        lanes: Any = None,
        priorities: Any = None,
        source: Any = None,
        apart: Any = None,
    ) -> None:
        """`adding.append`, a piece at a time. With a `source`, it takes those rows of the data."""
        like = self._state.data | {"next_observation": self._state.heads.successor}
        like, exponent = {name: like[name] for name in data}, self._buffer.priority_exponent
        spans = list(_spans(data, flags.valid.shape))
        for rows in spans:
            its_flags, given, breaks, origin = select((flags, priorities, apart, source), rows)
            piece = select(data, rows if source is None else origin)
            piece = jax.tree.map(lambda x, due: x.astype(due.dtype, copy=False), piece, like)
            if apart is None and rows.start:  # Later pieces always go on from the one before.
                breaks = np.False_
            options = {"lanes": lanes, "priorities": given, "apart": breaks}
            _update(state, adding.append(state, piece, its_flags, exponent, **options))
            if len(spans) > 1:
                release((data, state.data))

    def _run(self, verb: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if self._cpu:
            args, options = jax.tree.map(self._on_cpu, (args, options))
        with self._reading:
            self._whole()
            result = verb(self._view, *args, **options)
            require_concrete(result, "HostReplay", _TRACEABLE)
            return jax.block_until_ready(result)  # Before any write may begin.

    def _read(self, verb: Callable[..., Any], *args: Any, **options: Any) -> Any:
        batch = self._run(verb, *args, **options)
        return jax.device_put(_to_numpy(batch)) if self._cpu else batch

    def _on_cpu(self, x: Any) -> Any:
        return jax.device_put(x, self._cpu) if isinstance(x, jax.Array) else x

    def _write(self, change: Callable[[], object], replaces: bool = False) -> None:
        """Runs `change` alone. One that `replaces` all that is held also mends a failed write."""
        locks: Any = self._reading, self._saving
        if any(lock._is_owned() for lock in locks):
            fix = "In a signal's handler, set a flag, and write once that call has returned."
            raise RuntimeError(f"This thread is in the middle of a read or a save. {fix}")

        def when_free() -> None:
            # It waits for a save without holding `_reading`, so that reads go on meanwhile.
            while not self._try_write(change, replaces):
                with self._saving:
                    pass

        uninterrupted(when_free, "HostReplay")

    def _try_write(self, change: Callable[[], object], replaces: bool) -> bool:
        with self._reading:
            if not self._saving.acquire(blocking=False):
                return False
            try:
                if not replaces:
                    self._whole()
                self._is_intact = False  # Should the change fail, what is left is never sampled.
                with np.errstate(all="ignore"):  # As in XLA. Weights that overflow are clipped.
                    change()
                self._is_intact = True
            finally:
                self._saving.release()
        return True

    def _whole(self) -> ReplayState:
        if not self._is_intact:
            fix = "Restore it from a checkpoint, or load steps into it."
            raise RuntimeError(f"A write to this HostReplay failed half way. {fix}")
        return self._state


def _started(zeros: ReplayState) -> ReplayState:
    """An empty index is all zeros, but for the largest priority so far."""
    if zeros.priorities is not None:
        np.copyto(zeros.priorities.largest, 1)
    return zeros


def _update(arrays: PyTree, new: PyTree) -> None:
    """Copies in the leaves that were not already changed in place."""
    for x, value in zip(jax.tree.leaves(arrays), jax.tree.leaves(new), strict=True):
        if x is not value:
            np.copyto(x, value)


def _spans(data: PyTree, shape: tuple[int, ...]) -> Iterator[slice]:
    """Stretches of time that cut `[T, B]` rows like those of `data` into pieces."""
    row = sum(x.itemsize * math.prod(x.shape[2:]) for x in jax.tree.leaves(data))
    index = 128  # About the bytes that working out a row's slot and priority takes.
    step = max(host_memory.PIECE // ((row + index) * max(shape[1], 1)), 1)
    return (slice(start, start + step) for start in range(0, shape[0], step))


def _refuse_keys(steps: Steps) -> None:
    if any(map(_holds_keys, jax.tree.leaves(steps))):
        name = next(name for name, x in named_leaves(steps, "steps") if _holds_keys(x))
        fix = "Store jax.random.key_data(key), and call jax.random.wrap_key_data on the batch."
        raise TypeError(mistake(name, "numbers that NumPy can hold", "random keys", fix))


def _holds_keys(x: Any) -> bool:
    return not isinstance(getattr(x, "dtype", np.dtype(bool)), np.dtype)


def _to_numpy(tree: PyTree) -> PyTree:
    require_concrete(tree, "HostReplay", _TRACEABLE)
    return jax.tree.map(np.asarray, tree)
