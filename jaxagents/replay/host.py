"""`HostReplay`: a buffer's rows in NumPy, updated in place.

It runs `ReplayBuffer`'s compiled code on the CPU. NumPy writes the rows, and XLA reads them where
they lie.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxagents._core.arrays import as_arrays
from jaxagents._core.checks import check_like
from jaxagents._core.errors import mistake, require_concrete, static_int
from jaxagents._core.types import ArrayLike, PyTree
from jaxagents.history import Steps
from jaxagents.history.fields import Fields
from jaxagents.history.windows import Pad
from jaxagents.replay import edits, intake, shared, storage
from jaxagents.replay.buffer import Read, ReplayBuffer, run_read
from jaxagents.replay.goals import ReadGoals
from jaxagents.replay.host_memory import allocate, uninterrupted
from jaxagents.replay.index import Indices, ShiftedIndices, check_indices
from jaxagents.replay.ring import ReplayState
from jaxagents.replay.shared import SharedState
from jaxagents.replay.transitions import ReadTransitions, Transitions
from jaxagents.replay.windows import ReadAll, ReadWindows, ReplaySample

_TRACEABLE = "Call it outside jit and pass the batch in, or use the ReplayBuffer itself."


class HostReplay:
    """The verbs of a `ReplayBuffer` without the state, for data that lives on the host. Host only.

    One thread may add while another samples. Batches arrive on the default device.

    Args:
        buffer: The settings.
        example: As for `buffer.init`.
        directory: Keeps the rows in memory-mapped scratch files there, in place of memory.

    >>> steps = Steps([0, 1], None, [1.0, 2.0], [False, True], next_observation=[1, 2])
    >>> replay = HostReplay(ReplayBuffer(8, 1, share_observations=True), steps)
    >>> replay.add(steps)
    >>> batch = replay.sample_transitions(jax.random.key(0), 20, discount=0.5)
    >>> replay.size(), sorted(set(batch.next_observation.tolist()))
    (2, [1, 2])
    """

    _steps_from = "For the steps that it holds, pass replay.to_steps()."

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
        self._buffer, self._shapes = buffer, jax.eval_shape(buffer.init, example)
        # Beside an accelerator the index is pinned to the CPU. Otherwise nothing need move.
        self._cpu = None if jax.default_backend() == "cpu" else jax.local_devices(backend="cpu")[0]
        self._data = allocate(self._shapes.data, directory)
        self._index = self._empty_index()
        # Only ever taken by a bare `with`: Ctrl-C can strike inside a wrapper, and leave it held.
        self._lock, self._is_whole = threading.Lock(), True
        self._check_rows = jax.jit(intake.check_rows, static_argnums=3).eval_shape

    def add(self, steps: Steps, *, priorities: ArrayLike | None = None) -> None:
        """As `ReplayBuffer.add`."""
        if priorities is not None:
            priorities = self._buffer._as_priorities(priorities, "priorities")
        steps, priorities = _to_numpy((as_arrays(steps, "steps"), priorities))
        self._check_rows(self._shapes, steps, priorities, self._buffer.num_lanes)
        rows, flags = intake.split(steps)
        with self._lock:
            repeats = self._repeats(self._whole_index(), rows)
            with uninterrupted():
                exponent = self._buffer.priority_exponent
                self._write(rows, *_append(self._index, flags, repeats, priorities, exponent))

    def size(self) -> int:
        """As `ReplayBuffer.size`."""
        with self._lock:
            return int(_size(self._buffer, self._whole_index()))

    def can_sample(self, minimum: int = 1) -> bool:
        """As `ReplayBuffer.can_sample`."""
        minimum = self._on_cpu(as_arrays(minimum, "minimum"))
        with self._lock:
            return bool(_can_sample(self._buffer, self._whole_index(), minimum))

    def sample(
        self,
        key: jax.Array,
        *,
        num_windows: int,
        length: int,
        before: int = 0,
        cross_episodes: bool = False,
    ) -> ReplaySample:
        """As `ReplayBuffer.sample`."""
        read = ReadWindows.checked(key, num_windows, length, before, cross_episodes)
        return self._to_device(self._read(read))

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
        """As `ReplayBuffer.sample_transitions`."""
        read = ReadTransitions.checked(key, batch_size, discount, n, stack, pad)
        return self._to_device(self._read(read))

    def sample_future(
        self,
        key: jax.Array,
        indices: Indices | ShiftedIndices,
        *,
        horizon: int,
        discount: ArrayLike | None = None,
    ) -> tuple[PyTree, jax.Array]:
        """As `ReplayBuffer.sample_future`."""
        return self._to_device(self._read(ReadGoals.checked(key, indices, horizon, discount)))

    def set_priorities(self, indices: Indices | ShiftedIndices, priorities: ArrayLike) -> None:
        """As `ReplayBuffer.set_priorities`."""
        priorities = self._buffer._as_priorities(priorities, "set_priorities")
        check_indices(indices)
        given = _to_numpy((indices, priorities))
        with self._lock, uninterrupted():
            self._index = _set_priorities(self._buffer, self._whole_index(), *given)

    def set_extras(
        self,
        indices: Indices | ShiftedIndices,
        extras: PyTree,
        *,
        before: int = 0,
        cross_episodes: bool = False,
    ) -> None:
        """As `ReplayBuffer.set_extras`."""
        stored, extras = self._data.get("extras"), as_arrays(extras, "extras")
        before = static_int(before, "before")
        length = edits.extras_length(stored, indices, extras, before, bool(cross_episodes))
        indices, extras = _to_numpy((indices, extras))
        with self._lock:
            targets = np.asarray(_extras_targets(self._whole_index(), indices, before, length))
            with uninterrupted(), self._writing():
                edits.put_extras(edits.part_like(stored, extras), extras, targets)

    def to_steps(self) -> Steps:
        """As `ReplayBuffer.to_steps`, with NumPy leaves."""
        return _to_numpy(self._read(ReadAll()))

    def load(self, steps: Steps) -> None:
        """As `ReplayBuffer.load`. These steps replace what it held, unless they are refused."""
        steps = _to_numpy(as_arrays(steps, "steps"))
        self._check_rows(self._shapes, steps, None, None)
        index, (rows, flags) = self._empty_index(), intake.split(steps)
        source, flags = _to_numpy(_lay_out(index, flags))
        if source is not None:
            rows = storage.take(rows, dict.fromkeys(rows, source))
        exponent = self._buffer.priority_exponent
        index, targets = _append(index, flags, self._repeats(index, rows), None, exponent)
        intake.check_all_held(index, steps.valid)
        with self._lock, uninterrupted():
            self._write(rows, index, targets)

    @property
    def state(self) -> ReplayState:
        """The state as `buffer` has it, with NumPy leaves: a view, good until the next write."""
        with self._lock:
            # The index is copied, since JAX could not update it in place beside a view.
            index = jax.tree.map(np.array, self._whole_index())
            return dataclasses.replace(index, data=jax.tree.map(_read_only, self._data))

    @state.setter
    def state(self, state: ReplayState) -> None:
        self._buffer._check(state)
        require_concrete(state, "HostReplay", _TRACEABLE)
        check_like(state, "state", self._shapes, "this replay's")
        index = dataclasses.replace(state, data=dict.fromkeys(state.data))
        index = _copy(jax.device_put(_to_numpy(index), self._cpu))
        data = _to_numpy(state.data)
        with self._lock, uninterrupted(), self._writing():
            jax.tree.map(np.copyto, self._data, data)
            self._index = index

    def __reduce__(self) -> Any:
        raise TypeError("A HostReplay cannot be pickled or copied. Store replay.state instead.")

    def _empty_index(self) -> ReplayState:
        with jax.default_device(self._cpu):
            index = dataclasses.replace(self._buffer._index(), data=dict.fromkeys(self._data))
        return jax.device_put(index, self._cpu)

    def _read(self, read: Read) -> Any:
        read = self._on_cpu(read)
        with self._lock:
            state = dataclasses.replace(self._whole_index(), data=self._data)
            return jax.block_until_ready(run_read(state, read))  # Before any write may begin.

    def _to_device(self, batch: PyTree) -> PyTree:
        return jax.device_put(_to_numpy(batch)) if self._cpu else batch

    def _repeats(self, index: ReplayState, rows: Fields) -> np.ndarray | None:
        if not isinstance(index, SharedState):
            return None
        return shared.repeats(self._data, np.array(index.place_head), rows)

    def _write(self, rows: Fields, index: ReplayState, targets: storage.Slots) -> None:
        with self._writing():
            self._index = index
            storage.put(self._data, rows, jax.tree.map(np.asarray, targets))

    def _on_cpu(self, tree: PyTree) -> PyTree:
        require_concrete(tree, "HostReplay", _TRACEABLE)
        return jax.device_put(tree, self._cpu) if self._cpu else tree

    def _whole_index(self) -> ReplayState:
        if not self._is_whole:
            fix = "Set its state from a checkpoint, or load steps into it."
            raise RuntimeError(f"A write to this HostReplay failed half way. {fix}")
        return self._index

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Should anything but a signal stop a write, what is left must never be sampled."""
        self._is_whole = False
        yield
        self._is_whole = True


def _to_numpy(tree: PyTree) -> PyTree:
    require_concrete(tree, "HostReplay", _TRACEABLE)
    return jax.tree.map(np.asarray, tree)


def _read_only(x: np.ndarray) -> np.ndarray:
    view = x.view()
    view.flags.writeable = False
    return view


@partial(jax.jit, static_argnums=4, donate_argnums=0)
def _append(index: ReplayState, flags: Fields, repeats: Any, priorities: Any, exponent: Any) -> Any:
    return index.append(flags, repeats, priorities, exponent)


_copy = jax.jit(lambda tree: tree)
_size = jax.jit(ReplayBuffer.size, static_argnums=0)
_can_sample = jax.jit(ReplayBuffer.can_sample, static_argnums=0)
_set_priorities = jax.jit(ReplayBuffer.set_priorities, static_argnums=0, donate_argnums=1)
_extras_targets = jax.jit(edits.extras_targets, static_argnums=(2, 3))
_lay_out = jax.jit(intake.lay_out)
