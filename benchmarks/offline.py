"""How recording, loading and streaming a Minari data set scale, and a mapped log's memory."""

import multiprocessing
import os
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import numpy as np

import jaxagents as ja
from benchmarks.replay_memory import FRAME, LOG, STATUS, extra_megabytes
from benchmarks.timing import race, skip

EPISODES, LENGTH, WIDTH, CAPACITY = 50, 500, 128, 4096
ROLLOUTS, ROLLOUT, LANES = 10, 32, 16  # Episodes of 20 steps, so 256 of them.


def record(name: str, episodes: int, data_format: str) -> None:
    rng = np.random.default_rng(0)
    lengths = rng.integers(LENGTH // 2, LENGTH * 3 // 2, EPISODES)
    lengths = np.tile(lengths, episodes // EPISODES)  # Exactly so many times the data.
    size = lengths.sum()
    steps = ja.Steps.from_flat(
        rng.random((size + episodes, WIDTH), np.float32),
        rng.integers(4, size=size),
        rng.random(size),
        lengths=lengths,
        includes_final_observation=True,
    )
    ja.data.to_minari(
        steps,
        name,
        observation_spec=ja.specs.ArraySpec((WIDTH,), np.float32),
        action_spec=ja.specs.BoundedArraySpec((), np.int64, 0, 3),
        data_format=data_format,
    )


def record_rollouts(name: str, rollouts: int, **options: object) -> None:
    """Short episodes that span rollouts, where any cost for each stored episode would show."""
    seen = np.zeros((ROLLOUT, LANES, 4), np.float32)
    zeros = np.zeros((ROLLOUT, LANES), np.int32)
    steps = jax.device_get(ja.Steps(seen, zeros, zeros, zeros, next_observation=seen))
    specs = {
        "observation_spec": ja.specs.ArraySpec((4,), np.float32),
        "action_spec": ja.specs.BoundedArraySpec((), np.int32, 0, 1),
    }
    with ja.data.MinariWriter(name, **specs, **options) as writer:
        for start in range(0, rollouts * ROLLOUT, ROLLOUT):
            time = zeros + np.arange(start, start + ROLLOUT)[:, None]
            writer.add(steps.replace(terminated=time % 20 == 19))


def compare_recording(data_format: str) -> None:
    sizes = {f"{data_format}-few-v0": ROLLOUTS, f"{data_format}-many-v0": 10 * ROLLOUTS}
    record = partial(record_rollouts, data_format=data_format)
    fresh = {name: partial(record, name, size, overwrite=True) for name, size in sizes.items()}
    few, many = race(fresh, rounds=3).values()
    print(
        f"MinariWriter, {data_format}, 10x the episodes: {many / few:.1f}x the time ({few:.2f} s)"
    )
    # One round is the first append, which in HDF5 links each stored episode. Then come later ones.
    appends = {name: partial(record, name, 1, append=True) for name in sizes}
    for which in ("first", "later"):
        few, many = race(appends, rounds=1 if which == "first" else 3, burst=0).values()
        print(f"    a {which} append to 10x the episodes: {many / few:.1f}x the time ({few:.3f} s)")


def mapped_log_memory(folder: Path) -> None:
    """From a file of frames without successors to a replay on disk."""
    with (folder / "frames").open("wb") as file:
        file.writelines(np.full(FRAME, t % 251, np.uint8).tobytes() for t in range(LOG))
    frames = np.memmap(folder / "frames", np.uint8, "r", shape=(LOG, *FRAME))
    ends = np.random.default_rng(0).random(LOG) < 0.002

    def load() -> None:
        log = ja.Steps.from_flat(frames, np.zeros(LOG, np.int32), None, terminated=ends, host=True)
        log = log.with_successors()
        buffer = ja.ReplayBuffer(LOG + LOG // 100, 1, share_observations=True)
        ja.HostReplay(buffer, log[:1], directory=folder).load(log)

    extra = extra_megabytes(load)
    print(f"A mapped log of {frames.nbytes / 1e9:.1f} GB to a HostReplay: {extra:.0f} MB of memory")


def streaming_peak(name: str) -> int:
    """The peak resident memory after one pass, which counts HDF5's and Arrow's own buffers."""
    for _ in ja.data.stream_minari(name, capacity=CAPACITY):
        pass
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def compare(data_format: str) -> None:
    small, large = f"{data_format}-small-v0", f"{data_format}-large-v0"
    record(small, EPISODES, data_format)
    record(large, 10 * EPISODES, data_format)
    times = race({name: partial(ja.data.from_minari, name) for name in (small, large)}, rounds=3)
    print(
        f"from_minari, {data_format}, 10x the data: {times[large] / times[small]:.1f}x the time "
        f"({times[small]:.3f} s, {times[large]:.3f} s)"
    )
    # A spawned process would inherit this one's peak. The fork server's children do not.
    context = multiprocessing.get_context("forkserver")
    with ProcessPoolExecutor(1, context) as pool:
        before, after = pool.map(streaming_peak, (small, large))
    print(f"stream_minari, {data_format}, 10x the data: {after / before:.2f}x the peak memory")


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, MINARI_DATASETS_PATH=folder),
    ):
        for data_format in ("hdf5", "arrow"):
            compare(data_format)
            compare_recording(data_format)
        if STATUS.exists():
            mapped_log_memory(Path(folder))
        else:
            skip("a mapped log's memory", "Linux")
