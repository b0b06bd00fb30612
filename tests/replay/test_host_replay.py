"""What only `HostReplay` does: threads, interrupts, large input, and its state as a pytree."""

import gc
import itertools
import pickle
import signal
import sys
import threading
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

import jaxagents as ja
from jaxagents.replay import adding, host_memory
from tests.replay.record import LANES, assert_whole, counting, frames, part, rollout

KEY = jax.random.key(0)
BUFFER = ja.ReplayBuffer(12, 1, priority_exponent=1.0, share_observations=True)


def filled(**options):
    replay = ja.HostReplay(BUFFER, frames(0, 3), **options)
    for start in range(0, 15, 3):
        replay.add(frames(start, 3))
    return replay


def test_no_batch_snapshot_or_state_is_torn_while_another_thread_adds(tmp_path):
    # Wide frames, since NumPy lets other threads run while it copies those.
    replay = ja.HostReplay(BUFFER, frames(0, 3, 20_000), directory=tmp_path)
    other = ja.HostReplay(BUFFER, frames(0, 3, 20_000))
    replay.add(frames(0, 3, 20_000))
    stop = threading.Event()

    def add():
        for start in itertools.takewhile(lambda _: not stop.is_set(), itertools.count(3, 3)):
            replay.add(frames(start, 3, 20_000))

    def newest_in_a_batch():
        b = jax.device_get(replay.sample_transitions(KEY, 16, discount=0.5))
        replay.set_priorities(b.indices, np.ones(16))
        assert b.valid.all() and (b.reward == b.action).all()
        assert (b.action == b.observation.T).all()
        assert (b.action + 1 == b.next_observation.T).all()
        return b.action.max()

    def newest_in_a_copy():
        other.state = replay.state
        assert_whole(other)
        replay.save(tmp_path / "replay")
        other.restore(tmp_path / "replay")
        return assert_whole(other)

    with ThreadPoolExecutor(1) as pool:
        adding = pool.submit(add)
        try:
            for check, times in ((newest_in_a_batch, 100), (newest_in_a_copy, 20)):
                newest = set()
                while len(newest) < times and not adding.done():
                    newest.add(check())
        finally:
            stop.set()
        adding.result()


def interrupt_at(moment, call):
    """Sends a real Ctrl-C at one of the moments when Python looks for it. Gives it, if it came."""
    moments, profiler = itertools.count(), sys.getprofile()
    watched = ("jaxagents.replay", "jaxagents._core.uninterrupted", "contextlib")

    def watch(frame, event, _):
        ours = frame.f_globals["__name__"].startswith(watched)
        if ours and event in ("call", "c_return") and next(moments) == moment:
            signal.raise_signal(signal.SIGINT)

    sys.setprofile(watch)
    try:
        call()
    except KeyboardInterrupt as interrupt:
        return interrupt
    finally:
        sys.setprofile(profiler)
    return None


@pytest.fixture
def ctrl_c():
    """A process that was started in the background ignores it."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, handler)


def test_an_interrupt_at_any_moment_leaves_the_add_undone_or_whole(ctrl_c):
    replay, steps, outcomes = filled(), frames(15, 3), set()
    before = replay.state
    after = jax.device_get(BUFFER.add(before, steps))
    for moment in itertools.count():
        replay.state = before
        if not (interrupt := interrupt_at(moment, lambda: replay.add(steps))):
            break
        done = assert_whole(replay) == 17
        assert jax.tree.all(jax.tree.map(np.array_equal, replay.state, after if done else before))
        outcomes.add((done, "finished its write" in str(getattr(interrupt, "__notes__", ""))))
    assert {(False, False), (True, True)} <= outcomes and (False, True) not in outcomes


def test_an_interrupt_in_mid_write_waits_for_it_and_no_handler_is_swapped(ctrl_c, monkeypatch):
    replay, steps, handlers = filled(), frames(15, 3), []
    after, put = jax.device_get(BUFFER.add(replay.state, steps)), adding.put

    def interrupted_put(*args):
        if not handlers:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.05)
        handlers.append(signal.getsignal(signal.SIGINT))
        return put(*args)

    monkeypatch.setattr(adding, "put", interrupted_put)
    with pytest.raises(KeyboardInterrupt) as interrupt:
        replay.add(steps)
    assert "finished its write" in interrupt.value.__notes__[0]
    assert set(handlers) == {signal.default_int_handler}
    chex.assert_trees_all_equal(replay.state, after)


def test_a_signals_handler_may_save_at_any_moment(ctrl_c, tmp_path):
    """As that of a job which is about to be preempted does."""
    replay, other, steps = filled(), filled(), frames(15, 3)
    before = replay.state

    def save_and_stop(*_):
        replay.save(tmp_path / "replay")
        raise KeyboardInterrupt

    def work():
        replay.add(steps)
        replay.sample_transitions(KEY, 16, discount=0.5)

    work()
    signal.signal(signal.SIGINT, save_and_stop)
    newest = set()
    for moment in itertools.count(0, 3):
        replay.state = before
        if not interrupt_at(moment, work):
            break
        other.restore(tmp_path / "replay")
        newest.add(assert_whole(other))
    assert newest == {14, 17}


def test_a_write_that_fails_half_way_is_never_sampled():
    replay = filled()
    saved = replay.state
    replay._state.data["reward"].flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        replay.add(frames(15, 3))
    replay._state.data["reward"].flags.writeable = True
    with pytest.raises(RuntimeError, match=r"half way.*checkpoint"):
        replay.sample_transitions(KEY, 16, discount=0.5)
    replay.state = saved
    assert replay.to_steps().action.max() == 14


def test_a_disk_without_room_is_refused_at_the_start(tmp_path):
    resource = pytest.importorskip("resource")
    with pytest.raises(OSError, match=r"could not reserve.*are free.*Lower the capacity"):
        ja.HostReplay(ja.ReplayBuffer(10**9, 1), frames(0, 1, 10**6), directory=tmp_path)
    # The system itself refuses this one, as it would under a quota.
    limits, example = resource.getrlimit(resource.RLIMIT_FSIZE), frames(0, 1, 10**7)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**8, limits[1]))
    try:
        with pytest.raises(OSError, match=r"could not reserve 520,000,104 bytes.*too large"):
            ja.HostReplay(BUFFER, example, directory=tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_rows_are_in_files_that_go_with_the_replay(tmp_path):
    def mapped():
        with open("/proc/self/maps") as maps:
            return sum(str(tmp_path) in line for line in maps)

    replay = filled(directory=tmp_path / "new")
    assert mapped() == 3 and not list((tmp_path / "new").iterdir())
    del replay
    gc.collect(0)  # JAX lets go of NumPy's memory at the next collection.
    assert mapped() == 0


@pytest.mark.usefixtures("on_cpu")
def test_a_state_moves_between_host_and_device(tmp_path):
    replay = filled(directory=tmp_path)
    view = replay.state
    assert all(type(x) is np.ndarray for x in jax.tree.leaves((view, replay.to_steps())))
    replay.add(frames(15, 1))
    assert view.data["action"].max() == 14  # A copy, so no add can tear a checkpoint of it.

    state = BUFFER.add(view, frames(15, 3))
    kept = jax.tree.map(np.array, state)
    replay.state = state
    batch = replay.sample_transitions(KEY, 16, discount=0.5)
    assert all(isinstance(x, jax.Array) for x in jax.tree.leaves(batch))
    chex.assert_trees_all_equal(batch, BUFFER.sample_transitions(state, KEY, 16, discount=0.5))
    # Setting it copied, and a batch is no view.
    drawn = jax.tree.map(np.array, batch)
    replay.add(frames(18, 3))
    chex.assert_trees_all_equal((state, batch), (kept, drawn))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_draw_copies_only_the_rows_that_it_reads(on_disk, tmp_path):
    def peak_megabytes():
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 1000

    buffer, steps = ja.ReplayBuffer(10_000, 1, share_observations=True), frames(0, 3, 10_000)
    replay = ja.HostReplay(buffer, steps, directory=tmp_path if on_disk else None)  # 400 MB
    replay.add(steps)
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before = peak_megabytes()
    for _ in range(2):  # A jitted function's first call takes another path.
        assert replay.sample_transitions(KEY, 4, discount=0.5).valid.all()
    assert peak_megabytes() - before < 250


@pytest.mark.usefixtures("on_cpu")
def test_beside_an_accelerator_only_batches_leave_the_cpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    due = filled().sample_transitions(KEY, 16, discount=0.5)
    assert not due.observation.committed
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with jax.default_device(accelerator := jax.devices("cpu")[1]):
        replay = filled()
        batch = replay.sample_transitions(jax.device_put(KEY, accelerator), 16, discount=0.5)
        replay.set_priorities(batch.indices, batch.reward)
    assert {x.device for x in jax.tree.leaves(batch)} == {accelerator}
    assert {x.device for x in jax.tree.leaves(replay._view)} == {jax.devices("cpu")[0]}
    chex.assert_trees_all_equal(*jax.device_get((batch, due)))


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("lanes", [LANES, 2])
def test_piece_by_piece_it_holds_what_the_device_does(shared, lanes, monkeypatch):
    steps, _ = rollout(5, 15, first=True)
    buffer = ja.ReplayBuffer(80, lanes, priority_exponent=1.0, share_observations=shared)
    replay, more = ja.HostReplay(buffer, steps), jax.tree.map(lambda x: x[:, :lanes], steps)
    priorities = np.arange(15.0 * lanes).reshape(15, lanes)
    monkeypatch.setattr(host_memory, "PIECE", 1100)  # Two or three rows.
    replay.load(steps)
    replay.add(more, priorities=priorities)
    due = buffer.add(buffer.load(steps), more, priorities=priorities)
    chex.assert_trees_all_equal(replay.state, jax.device_get(due), strict=True)


@pytest.mark.parametrize("verb", ["add", "load"])
def test_a_mapped_log_comes_in_with_little_memory_and_no_compiling(verb, tmp_path, caplog):
    seen = np.lib.format.open_memmap(tmp_path / "log.npy", "w+", np.float64, (3001, 4000))  # 96 MB
    seen[:, 0] = np.arange(3001)
    seen, example = np.load(tmp_path / "log.npy", "r"), jax.device_get(counting(3000))
    # Unflattening checks and converts nothing, so the leaves stay memory maps.
    steps = jax.tree.unflatten(
        jax.tree.structure(example),
        [seen[:-1], *jax.tree.leaves(example)[1:4], seen[1:], example.valid],
    )
    buffer = ja.ReplayBuffer(3100, 2, priority_exponent=0.5, share_observations=True)
    replay = ja.HostReplay(buffer, part(steps, 0, 1), directory=tmp_path)
    tracemalloc.start()
    with jax.log_compiles():
        replay.load(steps) if verb == "load" else replay.add(part(steps, 0, 1500), lanes=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6 and not caplog.records
    held = replay.windows(np.arange(1500), length=1).steps
    np.testing.assert_array_equal(held.next_observation[0, :, 0], np.arange(1, 1501))


def test_indices_from_before_a_load_name_nothing():
    steps = counting(8).replace(extras=np.zeros(8))
    replay = ja.HostReplay(ja.ReplayBuffer(8, 1, priority_exponent=1.0), steps)
    replay.add(steps)
    stale = replay.sample(KEY, num_windows=64, length=1).indices
    replay.load(steps[:5])
    loaded = replay.state
    replay.set_extras(stale, np.ones((1, 64)))
    replay.set_priorities(stale, np.full(64, 5.0))
    chex.assert_trees_all_equal(replay.state, loaded)


def test_misuse_is_named_and_changes_nothing():
    replay = filled()
    before = replay.state
    with pytest.raises(TypeError, match=r"host only.*outside jit"):
        jax.jit(lambda key: replay.sample_transitions(key, 2, discount=0.5))(KEY)
    with pytest.raises(TypeError, match="host only"):
        jax.jit(replay.add)(frames(0, 3))
    with pytest.raises(TypeError, match=r"replay\.save"):
        pickle.dumps(replay)
    with pytest.raises(TypeError, match="a ReplayBuffer"):
        ja.HostReplay(12, frames(0, 3))
    with pytest.raises(ValueError, match=r"observation.*4.*1"):
        replay.add(frames(0, 3, width=1))  # NumPy would broadcast it.
    with pytest.raises(ValueError, match=r"action.*int32.*float32"):
        replay.add(frames(0, 3).replace(action=np.full(3, 0.5)))
    with pytest.raises(ValueError, match="state"):
        replay.state = BUFFER.init(counting(1))
    keys = frames(0, 3).replace(extras={"key": jax.random.split(KEY, 3)})
    for call in (replay.add, lambda steps: ja.HostReplay(BUFFER, steps)):
        with pytest.raises(TypeError, match=r"extras\['key'\].*key_data"):
            call(keys)
    wide = jax.tree.map(lambda x: np.int64(x) << 40 if x.dtype == np.int32 else x, frames(0, 3))
    with pytest.raises(ValueError, match="values that fit int32"):
        replay.add(wide)
    replay.add(part(frames(0, 3), 0, 0))
    chex.assert_trees_all_equal(replay.state, before)


def test_a_write_from_inside_a_read_is_refused_and_does_not_hang(monkeypatch):
    steps = ja.Steps(np.zeros(2), None, np.ones(2), np.zeros(2, bool))
    replay = ja.HostReplay(ja.ReplayBuffer(8, 1), steps)
    replay.add(steps)
    with monkeypatch.context() as patch:  # This is where a signal's handler would run.
        patch.setattr(jax, "block_until_ready", lambda _: replay.add(steps))
        with pytest.raises(RuntimeError, match=r"middle of a read.*set a flag"):
            replay.sample(jax.random.key(0), num_windows=1, length=1)
    replay.add(steps)
    assert replay.size() == 4
