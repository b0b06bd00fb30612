import contextlib
import errno
import itertools
import json
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jaxagents as ja

# Before the import below, which finds a module that pytest has skipped half made.
for library in ("minari", "h5py", "gymnasium", "pyarrow", "PIL", "filelock"):
    pytest.importorskip(library)

from tests.data.test_minari import (  # noqa: E402
    OLD_MINARI,
    SPECS,
    all_formats,
    assert_same,
    buffer,
    files,
    formats,
    minari,
    pictures,
    pytestmark,  # noqa: F401
    record,
    walk,
)

gymnasium = pytest.importorskip("gymnasium")


def writer(name="made-v0", **options):
    return ja.data.MinariWriter(name, **SPECS | options)


def append(steps, data_format):
    return ja.data.to_minari(steps, "made-v0", **SPECS, data_format=data_format, append=True)


def episode(length):
    return walk(length).replace(terminated=np.arange(length) == length - 1)


def lengths(name="made-v0"):
    """By Minari's own reading, which ours must agree with."""
    found = [len(each) for each in minari.load_dataset(name)]
    assert ja.data.from_minari(name).shape == (sum(found),)
    return found


def stream(seed, length=40, lanes=3):
    """Lanes that open in mid-episode or at a start, with filler after some ends."""
    rng, shape = np.random.default_rng(seed), (length, lanes)
    seen, ends = rng.random((length + 1, lanes, 2), np.float32), rng.random(shape) < 0.15
    valid, is_first = np.ones(shape, bool), np.zeros(shape, bool)
    for lane in range(lanes):
        starting = lane > 0
        for t in range(length):
            valid[t, lane] = not (starting and rng.random() < 0.4)
            if valid[t, lane]:
                is_first[t, lane], starting = starting, ends[t, lane]
    terminated = ends & (rng.random(shape) < 0.5)
    return ja.Steps(
        seen[:-1],
        rng.integers(3, size=shape),
        rng.random(shape),
        terminated,
        ends & ~terminated,
        next_observation=np.where(ends[..., None], -seen[1:], seen[1:]),
        valid=valid,
        is_first=is_first,
        info={"won": rng.random(shape) < 0.5, "arm": {"at": rng.random((*shape, 2, 2))}},
    )


@all_formats
@pytest.mark.parametrize("rollout", [1, 7, 40])
def test_episodes_are_joined_however_the_rollouts_cut_them(rollout, data_format):
    steps, due, dropped = jax.device_get(stream(rollout)), [], 0
    if OLD_MINARI and data_format != "hdf5":
        with pytest.raises(ValueError, match=r"steps\.info: .*nested dicts"):
            ja.data.to_minari(steps, "made-v0", **SPECS, data_format=data_format)
        steps = steps.replace(info={"won": steps.info["won"], "at": steps.info["arm"]["at"]})
    for lane in range(3):
        rows = []
        for t in np.flatnonzero(steps.valid[:, lane]):
            rows.append((t, lane))
            if steps.terminated[t, lane] or steps.truncated[t, lane]:
                due += [rows] if steps.is_first[rows[0]] else []
                dropped, rows = dropped + (not steps.is_first[rows[0]]), []
        dropped += bool(rows)
    due.sort(key=lambda rows: (rows[-1][0] // rollout, rows[-1][1]))

    with writer(data_format=data_format) as recording:
        for start in range(0, 40, rollout):
            recording.add(steps[start : start + rollout])
            if start in (14, 21):
                recording.flush()
    assert (recording.num_episodes, recording.num_dropped) == (len(due), dropped)
    assert lengths() == [len(rows) for rows in due]
    index = tuple(np.concatenate(due).T)
    assert_same(ja.data.from_minari("made-v0", info=True), jax.tree.map(lambda x: x[index], steps))


def test_only_rows_that_follow_on_are_joined():
    whole = episode(4).replace(is_first=[1, 0, 0, 0])
    with writer() as recording:
        for steps in (whole[:2], whole[:1], whole[1:]):  # Begun again after two steps.
            recording.add(steps)
        assert (recording.num_episodes, recording.num_dropped) == (1, 1)
        for steps in (whole[:1], whole[2:]):  # A rollout was skipped.
            recording.add(steps)
        assert (recording.num_episodes, recording.num_dropped) == (1, 2)
        for part in (slice(2), slice(2, 3), slice(3, 4)):  # With no `is_first` to go by.
            recording.add(jax.tree.map(lambda x, part=part: x[part], episode(4)))
        recording.add(episode(5).replace(is_first=[1, 0, 1, 0, 0]))
    assert lengths() == [4, 4, 2, 3] and recording.close()[2].truncations.tolist() == [0, 1]


def test_a_reused_array_changes_no_held_step():
    steps = jax.tree.map(np.array, episode(4))
    with writer() as recording:
        recording.add(steps[:2])
        steps.reward[:2] = 9
        recording.add(steps[2:])
    assert recording.close()[0].rewards.tolist() == [1] * 4


@formats
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"action": [0, 0, 0, 7]}, r"episode 2 \(from row 3\): action"),
        ({"info": {"n": np.ones(4)}}, r"steps.info: .*an extra \['n'\]"),
        ({"info": np.ones(4)}, "steps.info: expected a dict"),
        ({"info": {"a/b": np.ones(4)}}, "steps.info: .*'a/b'"),
        ({"info": {"n": np.ones(4, np.complex64)}}, r"steps.info\['n'\]: expected real numbers"),
    ],
)
def test_a_refused_add_changes_nothing(changes, cause, data_format):
    steps = episode(6).replace(truncated=[0, 0, 1, 0, 1, 0])
    with writer(data_format=data_format) as recording:
        recording.add(steps[:2])
        with pytest.raises(ValueError, match=cause):
            recording.add(steps[2:].replace(**changes))
        with pytest.raises(ValueError, match="1 lanes, like the first ones, found 3"):
            recording.add(stream(0))
        recording.add(steps[2:3])
    assert lengths() == [3] and recording.num_dropped == 0
    recording.close().update_dataset_from_buffer([buffer(2, rewards=np.ones(2, np.float32))])
    assert lengths() == [3, 2]
    with pytest.raises(ValueError, match="a closed one"):
        recording.add(steps)


def test_an_error_keeps_the_whole_episodes_but_replaces_nothing(root):
    for length, options in ((2, {}), (3, {"append": True}), (4, {"overwrite": True})):
        with pytest.raises(KeyboardInterrupt), writer(**options) as recording:
            recording.add(episode(length))
            raise KeyboardInterrupt
    assert lengths() == [2, 3] and not list(root.glob(".writing*"))
    recording = writer(overwrite=True)
    recording.add(walk(3))
    with pytest.raises(ValueError, match="a whole episode, found none, and 1 without"):
        recording.close()
    assert lengths() == [2, 3]


@all_formats
def test_minari_recovers_combines_and_samples_what_was_recorded(data_format):
    env = gymnasium.make("CartPole-v1", max_episode_steps=12)
    collector = ja.envs.make_collector(env, info_fn=lambda info: {"one": 1.0})
    specs = {"observation_spec": collector.observation_spec, "action_spec": collector.action_spec}
    state, tracker, due = collector.init(jax.random.key(0)), ja.EpisodeTracker.init(1), []

    def push(state, timestep, key):
        return state, (timestep.observation[:, 2] > 0).astype(np.int32), None

    with writer(**specs, env=env, data_format=data_format) as recording:
        for _ in range(6):
            state, _, steps = collector.collect(state, push, None, 7)
            recording.add(steps)
            recording.flush()
            tracker, ended = tracker.update(steps)
            due += ended.lengths[ended.valid].tolist()
    ours = minari.load_dataset("made-v0")
    assert lengths() == due == [12] * 3
    assert ours.recover_environment().spec.max_episode_steps == 12
    assert [x["id"] for x in ours.storage.get_episode_metadata(range(3))] == [0, 1, 2]
    assert sorted(each.id for each in ours.sample_episodes(3)) == [0, 1, 2]

    own = buffer(1, observations=np.zeros((2, 4), np.float32), actions=np.zeros(1, int))
    theirs = minari.create_dataset_from_buffers("theirs-v0", [own], env="CartPole-v1")
    assert minari.combine_datasets([ours, theirs], "both-v0").total_steps == 37
    twice = ja.data.from_minari(minari.combine_datasets([ours, ours], "twice-v0"), info=True)
    assert twice.info["one"].tolist() == [1] * 72


def test_an_environment_that_minari_could_not_make_again_is_refused():
    cartpole = gymnasium.make("CartPole-v1")
    for env, cause in [
        (gymnasium.make_vec("CartPole-v1", 2), "env: expected one environment"),
        (gymnasium.Wrapper(cartpole), "env: expected one that Minari can make again"),
        ("Absent-v0", "env: expected one that Minari can make again"),
        ("CartPole-v1", r"observation_spec: expected the shapes \[4\], like env, found \[2\]"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            writer(env=env)


@formats
def test_appending_neither_copies_nor_changes_what_is_stored(data_format, root):
    def stored():
        paths = [*root.rglob("*.arrow"), *root.rglob("*.hdf5")]
        return {path.stat().st_ino: path.read_bytes() for path in paths}

    record([buffer(5000), buffer(3)], data_format).storage.update_metadata({"author": {"A"}})
    before, due = stored(), ja.data.from_minari("made-v0")
    for length in (4, 5):
        append(walk(length), data_format)
    assert stored().items() >= before.items()
    assert sum(map(len, stored().values())) < 1.5 * sum(map(len, before.values()))
    minari.load_dataset("made-v0").update_dataset_from_buffer([buffer(6)])
    append(walk(7), data_format)
    assert lengths() == [5000, 3, 4, 5, 6, 7]

    moved = minari.MinariDataset(shutil.move(root / "made-v0/data", root / "elsewhere"))
    assert_same(ja.data.from_minari(moved)[:5003], due)
    assert moved.storage.metadata["author"] == {"A"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"data_format": "arrow"}, "data_format: expected hdf5, like data set 'made-v0'"),
        ({"observation_spec": ja.specs.ArraySpec((3,), float)}, r"the shapes \[2\], like data set"),
        ({"env": "MountainCar-v0"}, "env: expected None, like data set"),
        ({"overwrite": True}, "append or overwrite, found both"),
    ],
)
def test_what_does_not_match_the_data_set_is_not_appended(options, cause):
    ja.data.to_minari(walk(2), "made-v0", **SPECS)
    with pytest.raises(ValueError, match=cause):
        writer(append=True, **options)


def test_images_are_appended_as_the_data_set_stores_them():
    steps, specs = pictures((32, 32))
    due = ja.data.from_minari(ja.data.to_minari(steps, "made-v0", **specs, jpeg_encoding=True))
    with pytest.raises(ValueError, match="jpeg_encoding: expected True, like data set"):
        writer(**specs, append=True, jpeg_encoding=False)
    with writer(**specs, append=True) as recording:
        recording.add(steps.replace(truncated=[0, 1]))
    assert_same(ja.data.from_minari("made-v0")[2:], due)


@formats
def test_writers_may_append_at_once(data_format):
    def write(steps):
        with writer(append=True, data_format=data_format) as recording:
            recording.add(steps)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, [episode(n) for n in (1, 2, 3, 4)]))
    assert sorted(lengths()) == [1, 2, 3, 4]


@formats
def test_the_data_set_is_whole_after_each_change_that_an_append_makes(
    data_format, root, monkeypatch
):
    """A copy taken at each link and rename is what a kill there would leave."""
    record([buffer(2)], data_format)
    copies = []

    def watched(real):
        def call(*args, **options):
            real(*args, **options)
            copies.append(shutil.copytree(root / "made-v0", root / f".copy{len(copies)}/made-v0"))

        return call

    with monkeypatch.context() as patch, writer(append=True) as recording:
        for name in ("link", "replace", "rename"):
            patch.setattr(os, name, watched(getattr(os, name)))
        for length in (3, 4):
            recording.add(ja.Steps.from_episodes([episode(length)] * 2))
            recording.flush()
    found = set()
    for copy in copies:
        monkeypatch.setenv("MINARI_DATASETS_PATH", str(copy.parent))
        found.add(left := tuple(lengths()))
        dataset = append(walk(9), data_format)
        dataset.update_dataset_from_buffer([buffer(1)])
        assert lengths() == [*left, 9, 1]
    assert found == {(2,), (2, 3, 3), (2, 3, 3, 4, 4)}


@formats
@pytest.mark.parametrize("is_after", [False, True])
def test_ctrl_c_in_a_flush_stores_each_episode_once(is_after, data_format, root, monkeypatch):
    record([buffer(2)], data_format)

    def replace(source, target, real=os.replace):
        is_last = pathlib.Path(target) == root / "made-v0/data/metadata.json"
        if is_after or not is_last:
            real(source, target)
        if is_last:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), writer(append=True) as recording:
        recording.add(episode(3))
        with monkeypatch.context() as patch:
            patch.setattr(os, "replace", replace)
            recording.flush()
    assert lengths() == [2, 3]


def numbered(start, stop):
    """Episodes of three steps, whose rewards count the steps. A rollout may end in mid-episode."""
    t = np.arange(start, stop, dtype=np.float32)
    seen = np.stack([t, t], 1)
    return ja.Steps(seen, 0 * t.astype(int), t, t % 3 == 2, next_observation=seen + 1)


@contextlib.contextmanager
def signalled_at(moment, handler):
    """Sends a real SIGINT at one moment, and gives a list of the moments that passed.

    The moments are those around each of these calls, in whichever thread, and those at which the
    main thread looks for a signal in the writer's own methods.
    """
    calls = [(os, name) for name in ("replace", "rename", "link", "mkdir", "fsync")]
    calls += [(json, "dump"), (json, "dumps"), (shutil, "disk_usage"), (shutil, "rmtree")]
    moments, handled, profiler = [], threading.Event(), sys.getprofile()

    def handle(*_):
        handled.set()
        handler()

    def tick():
        moments.append(None)
        if len(moments) - 1 == moment:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            while not handled.wait(1):  # It came just before the main thread began to wait.
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.005)

    def watched(real):
        def call(*args, **options):
            tick()
            result = real(*args, **options)
            tick()
            return result

        return call

    def watch(frame, event, _):
        # No Python code can guard the entry to its own `__exit__`.
        is_ours = frame.f_globals["__name__"].endswith(("minari.writing", "uninterrupted"))
        if is_ours and event in ("call", "c_return") and frame.f_code.co_name != "__exit__":
            tick()

    before = signal.signal(signal.SIGINT, handle)
    try:
        with pytest.MonkeyPatch.context() as patch:
            for module, name in calls:
                patch.setattr(module, name, watched(getattr(module, name)))
            sys.setprofile(watch)
            yield moments
    finally:
        sys.setprofile(profiler)
        signal.signal(signal.SIGINT, before)


@formats
@pytest.mark.parametrize("handling", ["ctrl-c", "flush", "flush and stop"])
@pytest.mark.parametrize("trials", [6, pytest.param(120, marks=pytest.mark.slow)])
def test_a_signal_at_any_point_loses_no_episode_and_stores_none_twice(
    trials, handling, data_format, root
):
    rollouts = [numbered(start, start + 7) for start in (0, 7, 14)]

    def play(name, moment):
        recording, given, handled = writer(name, data_format=data_format), 1, []

        def handler():
            handled.append(True)
            if "flush" in handling:
                recording.flush()
            if handling != "flush":
                raise KeyboardInterrupt

        recording.add(rollouts[0])
        is_stopped = False
        try:
            with signalled_at(moment, handler) as moments, recording:
                for steps in rollouts[1:]:
                    recording.flush()
                    recording.add(steps)
                    given += 1
        except KeyboardInterrupt:
            is_stopped = True
        if moment == 0:  # It came before the block began.
            recording.close()
        assert is_stopped == (bool(handled) and handling != "flush")
        # An interrupted add is stored whole or not at all.
        assert recording.num_episodes in {7 * given // 3, 7 * min(given + 1, 3) // 3}
        stored = np.concatenate([each.rewards for each in minari.load_dataset(name)])
        assert stored.tolist() == list(range(3 * recording.num_episodes)), moment
        assert not list(root.glob(".writing*"))
        return len(moments), bool(handled)

    count, _ = play("whole-v0", None)
    rng = np.random.default_rng(len(handling))
    came = [play(f"walk-v{x}", x)[1] for x in rng.choice(count, trials, replace=False)]
    assert sum(came) >= 0.9 * trials


@formats
def test_threads_may_add_and_flush_at_once(data_format):
    def write(length):
        for _ in range(3):
            recording.add(episode(length))
            recording.flush()

    with writer(data_format=data_format) as recording, ThreadPoolExecutor(3) as pool:
        list(pool.map(write, (1, 2, 3)))
    assert sorted(lengths()) == [1, 1, 1, 2, 2, 2, 3, 3, 3] and recording.num_episodes == 9


def refuse(code):
    def call(*args, **options):
        raise OSError(code, os.strerror(code))

    return call


@formats
def test_a_disk_without_links_or_modes_takes_every_flush(data_format, root, monkeypatch):
    record([buffer(2)], data_format)
    for name in ("link", "symlink", "chmod", "fchmod"):
        monkeypatch.setattr(os, name, refuse(errno.EPERM))
    before, copies = files(root / "made-v0"), itertools.count()

    def copy_once(*args, real=shutil.copyfile):
        return refuse(errno.ENOSPC)() if next(copies) else real(*args)

    with writer(append=True) as recording, writer("lab/new-v0", data_format=data_format) as other:
        for length in (3, 4):
            for each in (recording, other):
                each.add(episode(length))
            with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
                patch.setattr(shutil, "copyfile", copy_once)
                recording.flush()
            assert files(root / "made-v0") == before
            for each in (recording, other):
                each.flush()
            before = files(root / "made-v0")
    assert lengths() == [2, 3, 4] and lengths("lab/new-v0") == [3, 4]


@formats
def test_a_namespace_or_a_data_set_may_be_a_link_to_another_disk(data_format, root):
    if not os.path.isdir("/dev/shm") or os.stat("/dev/shm").st_dev == root.stat().st_dev:
        pytest.skip("needs a second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as disk:
        (root / "large").symlink_to(disk)
        for options in ({}, {"overwrite": True}):
            with writer("large/arm/made-v0", data_format=data_format, **options) as recording:
                for length in (2, 3):
                    recording.add(episode(length))
                    recording.flush()
        (root / "made-v0").symlink_to(f"{disk}/arm/made-v0")
        append(walk(4), data_format)
        assert lengths() == lengths("large/arm/made-v0") == [2, 3, 4]
        assert not list(pathlib.Path(disk).rglob(".*"))


@formats
def test_the_size_and_the_statistics_are_those_that_minari_records(data_format, root):
    rng = np.random.default_rng(0)
    rewards = [rng.normal(size=3).astype(np.float32) for _ in range(22)]
    rewards[20][1] = np.inf
    with writer(data_format=data_format) as recording:
        for part in (slice(1), slice(1, 19), slice(19, 20), slice(20, 21), slice(21, 22)):
            recording.add(
                ja.Steps.from_episodes([episode(3).replace(reward=x) for x in rewards[part]])
            )
            recording.flush()
    storage = recording.close().storage
    size = sum(path.stat().st_size for path in (root / "made-v0/data").rglob("*")) / 1e6
    assert storage.metadata["dataset_size"] == pytest.approx(size, abs=1e-4)
    assert storage.get_size() == round(size, 1)
    for found, x in zip(storage.get_episode_metadata(range(22)), rewards, strict=True):
        with np.errstate(invalid="ignore"):
            for name in ("sum", "mean", "std", "min", "max"):
                due = getattr(np, name)(x.astype(float))
                np.testing.assert_allclose(found[f"rewards_{name}"], due, atol=1e-6)


@formats
def test_a_flush_can_be_repeated_after_the_drafts_metadata_was_cut_short(data_format, monkeypatch):
    def write_text(path, text):
        path.write_bytes(b"")
        refuse(errno.ENOSPC)()

    record([buffer(2)], data_format)
    with writer(append=True) as recording:
        recording.add(episode(3))
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(pathlib.Path, "write_text", write_text)
            recording.flush()
    assert lengths() == [2, 3]


@formats
def test_a_full_disk_loses_nothing(data_format, root, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    record([buffer(2)], data_format)
    before, recording = files(root / "made-v0"), writer(append=True)
    recording.add(episode(3))
    with monkeypatch.context() as patch:
        usage = shutil.disk_usage(root)._replace(free=1000)
        patch.setattr(shutil, "disk_usage", lambda _: usage)
        patch.setattr(os, "fsync", fail)
        with pytest.raises(OSError, match="bytes free"):
            recording.add(episode(4))
        with pytest.raises(OSError, match=r"(?s)No space left.*kept in"):
            recording.close()
    assert files(root / "made-v0") == before
    recording.close()
    assert lengths() == [2, 3]


KILLED = """
import sys
from tests.data.test_minari_writer import episode, writer

steps = episode(3)
with writer(append=True, data_format=sys.argv[1]) as recording:
    while True:
        recording.add(steps)
        recording.flush()
        print(flush=True)
"""


@pytest.mark.slow
@formats
def test_a_kill_leaves_every_flushed_episode(data_format):
    command, project = (
        [sys.executable, "-c", KILLED, data_format],
        pathlib.Path(__file__).parents[2],
    )
    stored = 0
    for wait in (0.004, 0.03):
        with subprocess.Popen(command, cwd=project, stdout=subprocess.PIPE) as process:
            assert all(process.stdout.readline() for _ in range(3))
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(wait)
            process.kill()
            stored += 3 + len(process.stdout.readlines())
        found = lengths()
        assert found in ([3] * stored, [3] * (stored + 1))
        stored = len(found)


def test_memory_holds_only_the_unfinished_episodes():
    seen, ends = np.zeros((100, 5000), np.float32), np.arange(100) == 98
    steps = walk(100).replace(observation=seen, next_observation=seen, truncated=ends)
    recording = writer(observation_spec=ja.specs.ArraySpec((5000,), np.float32))
    tracemalloc.start()
    for _ in range(30):
        recording.add(steps)
    dataset, peak = recording.close(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert dataset.total_episodes == 30 and peak < 8 * seen.nbytes


@pytest.mark.parametrize("flushes", [False, True])
@pytest.mark.parametrize("demonstrations", [1, 3])
def test_logs_whose_last_rows_were_given_up_for_successors_keep_every_episode(
    demonstrations, flushes
):
    spec = ja.specs.ArraySpec((), np.float32)
    with writer(observation_spec=spec, action_spec=spec) as made:
        for start in (0, 100, 200):
            x = start + np.arange(5 * demonstrations, dtype=np.float32)
            made.add(ja.Steps.from_flat(x, x, None, lengths=[5] * demonstrations).with_successors())
            if flushes:
                made.flush()
    assert lengths() == [4] * 3 * demonstrations and made.num_dropped == 0
    assert ja.data.from_minari("made-v0").truncated.sum() == 3 * demonstrations


def test_an_episode_goes_on_over_a_pause_and_over_rounding_and_is_dropped_once_at_a_skip():
    steps = episode(6).replace(is_first=np.arange(6) == 0)
    rest = steps[3:]
    nudged = np.array(rest.observation)
    nudged[0] = np.nextafter(nudged[0], np.float32(9))
    with writer() as made:
        for part in (steps[:3], steps[:1].replace(valid=np.zeros(1, bool)), rest):
            made.add(part)
        for part in (steps[:3], rest.replace(observation=nudged), steps[:2], steps[4:]):
            made.add(part)
    assert lengths() == [6, 6] and made.num_dropped == 1


def test_wider_rewards_may_be_appended_and_a_time_stamp_is_not_rounded_in_silence():
    append(episode(2).replace(reward=np.float32([1, 2])), "hdf5")
    with jax.enable_x64(True):
        append(episode(2).replace(reward=np.float64([0.1, 0.2])), "hdf5")
        np.testing.assert_allclose(ja.data.from_minari("made-v0").reward, [1, 2, 0.1, 0.2], 1e-7)
        timed = episode(4).replace(info={"time": 1.7e9 + np.arange(4) / 30})
        ja.data.to_minari(timed, "timed-v0", **SPECS)
    with pytest.warns(UserWarning, match=r"infos\['time'\].*float32"):
        ja.data.from_minari("timed-v0", info=True)


@pytest.mark.parametrize("appends", [False, True])
def test_arrow_rewards_keep_the_dtype_of_the_first(appends):
    made = writer(data_format="arrow")
    made.add(episode(2).replace(reward=np.float32([0.5, 1])))
    if appends:
        made.close()
        made = writer(append=True)
    made.add(episode(2).replace(reward=[2, 3]))
    with pytest.raises(ValueError, match="stores rewards as float32"):
        made.add(episode(2).replace(reward=[2**24 + 1, 0]))
    assert [each.rewards.tolist() for each in made.close()] == [[0.5, 1], [2, 3]]


@all_formats
def test_an_add_that_fails_after_its_last_episode_can_be_repeated(data_format, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    steps = episode(5)
    with writer(data_format=data_format) as made:
        made.add(steps[:2])
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(minari.dataset.minari_storage.MinariStorage, "update_metadata", full)
            made.add(steps[2:])
        made.add(steps[2:])
    assert lengths() == [5] and made.num_dropped == 0
