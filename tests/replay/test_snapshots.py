"""`HostReplay.save` and `restore`: the last good snapshot always opens whole."""

import contextlib
import errno
import os
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja
from jaxagents.replay import snapshots
from tests.replay.record import assert_whole, frames

KEY = jax.random.key(0)
SETTINGS = {"capacity": 40, "num_lanes": 1, "priority_exponent": 0.5, "share_observations": True}


def make(count=0, width=4, directory=None, **changes):
    buffer = ja.ReplayBuffer(**SETTINGS | changes)
    replay = ja.HostReplay(buffer, frames(0, 1, width), directory=directory)
    replay.add(frames(0, count, width))
    return replay


@pytest.mark.parametrize("has_chmod", [True, False])
def test_a_private_snapshot_stays_private(has_chmod, tmp_path, monkeypatch):
    def refuse(*args, **options):
        raise OSError(errno.EPERM, "Operation not permitted")

    path = tmp_path / "replay"
    path.touch(mode=0o600)
    if not has_chmod:
        monkeypatch.setattr(os, "chmod", refuse)
    make(3).save(path)
    assert path.stat().st_mode & 0o777 == 0o600 and path.stat().st_size


@pytest.mark.parametrize("shared", [False, True])
def test_a_restored_replay_goes_on_as_the_saved_one(shared, tmp_path, monkeypatch):
    def steps(start, count):
        odd = {"half": np.ones(count, jnp.bfloat16), "empty": np.zeros((count, 0), bool)}
        return frames(start, count).replace(extras=odd)

    buffer = ja.ReplayBuffer(**SETTINGS | {"share_observations": shared})
    saved, restored = (ja.HostReplay(buffer, steps(0, 1), directory=x) for x in (None, tmp_path))
    saved.add(steps(0, 50), priorities=np.arange(50.0))
    earlier = saved.sample_transitions(KEY, 16, discount=0.5)
    monkeypatch.chdir(tmp_path)
    saved.save("new/replay [1]")
    restored.restore("new/replay [1]")
    for replay in (saved, restored):
        replay.add(steps(50, 3))
        replay.set_priorities(earlier.indices, np.arange(16.0))
    chex.assert_trees_all_equal(restored.state, saved.state, strict=True)
    chex.assert_trees_all_equal(
        *(x.sample_transitions(KEY, 16, discount=0.5) for x in (saved, restored))
    )
    assert [x.name for x in Path("new").iterdir()] == ["replay [1]"]


def test_sampling_goes_on_while_a_save_holds_up_an_add(tmp_path, monkeypatch):
    replay, write = make(5), snapshots.write

    def write_slowly(*args):
        adds.append(pool.submit(replay.add, frames(5, 1)))
        time.sleep(0.05)
        batch = pool.submit(replay.sample_transitions, KEY, 16, discount=0.5).result(60)
        assert batch.valid.all() and not adds[0].done()
        write(*args)

    monkeypatch.setattr(snapshots, "write", write_slowly)
    with ThreadPoolExecutor(2) as pool:
        adds = []
        replay.save(tmp_path / "replay")
    assert assert_whole(replay) == 5
    replay.restore(tmp_path / "replay")
    assert assert_whole(replay) == 4


SAVING_FOR_EVER = """
import itertools, sys, threading
from tests.replay.test_snapshots import frames, make
replay = make(3, 100_000)
def add():
    for start in itertools.count(3, 3):
        replay.add(frames(start, 3, 100_000))
threading.Thread(target=add).start()
while True:
    replay.save(sys.argv[1])
    print(flush=True)
"""


@pytest.mark.slow
def test_a_kill_at_any_moment_leaves_the_last_snapshot(tmp_path):
    replay, path, drafts = make(0, 100_000), tmp_path / "replay", 0
    for delay in np.random.default_rng(0).uniform(0, 0.2, 4):
        command = [sys.executable, "-c", SAVING_FOR_EVER, path]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]
        ) as job:
            assert job.stdout.readline()
            time.sleep(delay)
            job.kill()
        replay.restore(path)
        assert_whole(replay)
        drafts += len(list(tmp_path.iterdir())) - 1
    replay.save(path)
    assert 0 < drafts <= 4 and list(tmp_path.iterdir()) == [path]


FORKING = """
import os, sys
from jaxagents.replay import snapshots
for _ in range(3):
    if not os.fork():
        with snapshots.created(sys.argv[1]):
            os._exit(0)
    os.wait()
"""


@pytest.mark.slow
def test_forked_workers_clear_away_each_others_drafts(tmp_path):
    subprocess.run([sys.executable, "-c", FORKING, tmp_path / "replay"], check=True)
    assert len(list(tmp_path.iterdir())) == 1


def test_a_full_disk_leaves_the_last_snapshot_and_a_working_replay(tmp_path):
    resource = pytest.importorskip("resource")
    replay, path = make(5, 100_000), tmp_path / "replay"
    replay.save(path)
    replay.add(frames(5, 5, 100_000))
    limits, size = resource.getrlimit(resource.RLIMIT_FSIZE), path.stat().st_size
    for room in (size // 2, size - 1):  # The system refuses the write, as it would under a quota.
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(OSError, match=r"could not save to .*replay.*room.*unchanged"):
                replay.save(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert assert_whole(replay) == 9 and list(tmp_path.iterdir()) == [path]
    replay.restore(path)
    assert assert_whole(replay) == 4


def test_damage_anywhere_is_refused_or_harmless(tmp_path):
    saved, replay, path = make(50), make(5), tmp_path / "replay"
    saved.save(path)
    good, states, refused = path.read_bytes(), [replay.state, saved.state], 0
    places = range(0, len(good), 13)
    flipped = [good[:i] + bytes([good[i] ^ 4]) + good[i + 1 :] for i in places]
    for damaged in [*flipped, *(good[:i] for i in places[::10])]:
        path.write_bytes(damaged)
        replay.state, due = states[0], states[0]
        with contextlib.suppress(ValueError):
            replay.restore(path)
            due = states[1]  # ZIP's headers have fields that nothing reads.
        assert jax.tree.all(jax.tree.map(np.array_equal, replay.state, due))
        refused += due is states[0]
    assert refused > len(flipped) / 2


def test_what_does_not_fit_is_named_and_changes_nothing(tmp_path):
    make(50).save(path := tmp_path / "replay")
    for changes, message in [
        ({"capacity": 80}, "capacity: expected 80, as in this replay, found 40"),
        ({"priority_exponent": 0.6}, r"priority_exponent: expected 0\.6.*found 0\.5"),
        ({"share_observations": False}, "share_observations: expected False"),
        ({"width": 5}, r"observation.*int32\[1, 41, 5\].*found int32\[1, 41, 4\]"),
    ]:
        replay = make(5, **changes)
        with pytest.raises(ValueError, match=message):
            replay.restore(path)
        assert assert_whole(replay) == 4
    np.savez(tmp_path / "other.npz", x=1)
    with pytest.raises(ValueError, match="a snapshot from save, found a damaged or other file"):
        replay.restore(tmp_path / "other.npz")
    with pytest.raises(FileNotFoundError, match="nowhere"):
        replay.restore(tmp_path / "nowhere")
    for verb in (replay.save, replay.restore):
        with pytest.raises(IsADirectoryError, match="found the folder"):
            verb(tmp_path)


def test_neither_direction_copies_the_rows(tmp_path):
    replay = make(1, 800_000, tmp_path)  # 130 MB
    tracemalloc.start()
    replay.save(tmp_path / "replay")
    replay.restore(tmp_path / "replay")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6
