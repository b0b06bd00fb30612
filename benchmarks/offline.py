"""How loading and streaming a Minari data set scale with its size."""

import multiprocessing
import os
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest import mock

import numpy as np

import jaxagents as ja
from benchmarks.timing import race

EPISODES, LENGTH, WIDTH, CAPACITY = 50, 500, 128, 4096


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
