"""What only `HostReplay` does: threads, interrupts, files, and a state that the device shares."""

import itertools
import pickle
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

import jaxagents as ja
from tests.replay.record import counting, part

KEY = jax.random.key(0)
BUFFER = ja.ReplayBuffer(12, 1, priority_exponent=1.0, share_observations=True)


def frames(start, count, width=4):
    """Every number of a step follows from its time, so that a torn one shows."""
    t = np.arange(start, start + count, dtype=np.int32)
    frame = np.repeat(t[:, None], width, 1)
    return ja.Steps(frame, t, t.astype(np.float32), t % 7 == 6, next_observation=frame + 1)


def filled(**options):
    replay = ja.HostReplay(BUFFER, frames(0, 3), **options)
    for start in range(0, 15, 3):
        replay.add(frames(start, 3))
    return replay


def test_no_batch_is_torn_while_another_thread_adds(tmp_path):
    # Wide frames, since NumPy lets other threads run while it copies those.
    replay = ja.HostReplay(BUFFER, frames(0, 3, 20_000), directory=tmp_path)
    replay.add(frames(0, 3, 20_000))
    stop, newest = threading.Event(), set()

    def add():
        for start in itertools.takewhile(lambda _: not stop.is_set(), itertools.count(3, 3)):
            replay.add(frames(start, 3, 20_000))

    with ThreadPoolExecutor(1) as pool:
        adding = pool.submit(add)
        try:
            while len(newest) < 100 and not adding.done():
                b = jax.device_get(replay.sample_transitions(KEY, 16, discount=0.5))
                replay.set_priorities(b.indices, np.ones(16))
                assert b.valid.all() and (b.reward == b.action).all()
                assert (b.action == b.observation.T).all()
                assert (b.action + 1 == b.next_observation.T).all()
                newest.add(b.action.max())
        finally:
            stop.set()
        adding.result()


def interrupt_at(moment, call):
    """Sends a real Ctrl-C at one of the moments when Python looks for it. Gives it, if it came."""
    moments, profiler = itertools.count(), sys.getprofile()

    def watch(frame, event, _):
        ours = frame.f_globals["__name__"].startswith(("jaxagents.replay", "contextlib"))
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
    before = jax.tree.map(np.copy, replay.state)
    after = jax.device_get(BUFFER.add(before, steps))
    for moment in itertools.count():
        replay.state = before
        if not (interrupt := interrupt_at(moment, lambda: replay.add(steps))):
            break
        assert not replay._lock.locked()
        done = replay.state.written.item() == after.written.item()
        assert jax.tree.all(jax.tree.map(np.array_equal, replay.state, after if done else before))
        outcomes.add((done, "finished its write" in str(getattr(interrupt, "__notes__", ""))))
    assert {(False, False), (True, True)} <= outcomes and (False, True) not in outcomes
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_write_that_fails_half_way_is_never_sampled():
    replay = filled()
    saved = jax.tree.map(np.copy, replay.state)
    replay._data["reward"].flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        replay.add(frames(15, 3))
    replay._data["reward"].flags.writeable = True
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
    assert mapped() == 0


@pytest.mark.usefixtures("on_cpu")
def test_a_state_moves_between_host_and_device(tmp_path):
    replay = filled(directory=tmp_path)
    view = replay.state
    assert all(type(x) is np.ndarray for x in jax.tree.leaves((view, replay.to_steps())))
    assert np.shares_memory(view.data["observation"], replay.state.data["observation"])
    with pytest.raises(ValueError, match="read-only"):
        view.data["reward"][:] = 0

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
    assert {x.device for x in jax.tree.leaves(replay._index)} == {jax.devices("cpu")[0]}
    chex.assert_trees_all_equal(*jax.device_get((batch, due)))


def test_misuse_is_named_and_changes_nothing():
    replay = filled()
    before = jax.tree.map(np.copy, replay.state)
    with pytest.raises(TypeError, match=r"host only.*outside jit"):
        jax.jit(lambda key: replay.sample_transitions(key, 2, discount=0.5))(KEY)
    with pytest.raises(TypeError, match="host only"):
        jax.jit(replay.add)(frames(0, 3))
    with pytest.raises(TypeError, match=r"replay\.state"):
        pickle.dumps(replay)
    with pytest.raises(TypeError, match="a ReplayBuffer"):
        ja.HostReplay(12, frames(0, 3))
    with pytest.raises(ValueError, match=r"observation.*4.*1"):
        replay.add(frames(0, 3, width=1))  # NumPy would broadcast it.
    with pytest.raises(ValueError, match=r"action.*int32.*float32"):
        replay.add(frames(0, 3).replace(action=np.full(3, 0.5)))
    with pytest.raises(ValueError, match="state"):
        replay.state = BUFFER.init(counting(1))
    replay.add(part(frames(0, 3), 0, 0))
    chex.assert_trees_all_equal(replay.state, before)
