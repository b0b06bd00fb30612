"""Prioritised transitions with stacks of frames, beside cpprb; and the memory of a million."""

import itertools
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxagents as ja
from benchmarks.timing import can_run, race, report, seconds

CAPACITY, BATCH, STACK, FRAME, EPISODE = 100_000, 32, 4, (84, 84), 1000
KEY = jax.random.key(0)


def episode() -> ja.Steps:
    """A frame is filled with its position, so that a stack shows whether it is in order."""
    frames = np.tile((np.arange(EPISODE + 1) % 255 + 1).astype(np.uint8)[:, None, None], FRAME)
    action, reward = np.zeros(EPISODE, np.int32), np.ones(EPISODE, np.float32)
    ends = np.arange(EPISODE) == EPISODE - 1
    return ja.Steps(frames[:-1], action, reward, ends, next_observation=frames[1:])


def buffer_of(capacity: int) -> ja.ReplayBuffer:
    return ja.ReplayBuffer(capacity, 1, priority_exponent=0.6, share_observations=True)


def filled(capacity: int, on_host: bool) -> Iterator[Any]:
    """Adds a little more than fits, and gives a way to sample and the state after each episode."""
    buffer = buffer_of(capacity)
    steps, options = episode(), {"batch_size": BATCH, "discount": 0.99, "stack": STACK}
    held = ja.HostReplay(buffer, steps) if on_host else buffer.init(steps)
    add = jax.jit(buffer.add, donate_argnums=0)

    def sample() -> ja.data.Transitions:
        if on_host:
            return held.sample_transitions(KEY, **options)
        return buffer.sample_transitions(held, KEY, **options)

    for _ in range(capacity // EPISODE + 2):
        if on_host:
            held.add(steps)
        else:
            held = add(held, steps)
        yield sample, held


def ours(capacity: int) -> Callable[[], Any]:
    *_, (_, replay) = filled(capacity, on_host=True)
    # Fresh keys, as in training: the same rows again and again would stay in the cache.
    keys = itertools.cycle(list(jax.random.split(KEY, 4096)))
    return lambda: replay.sample_transitions(next(keys), BATCH, discount=0.99, stack=STACK)


def theirs() -> Callable[[], Any]:
    import cpprb

    fields = {"obs": {"shape": (*FRAME, STACK), "dtype": np.uint8}, "act": {"dtype": np.int32}}
    buffer = cpprb.PrioritizedReplayBuffer(
        CAPACITY, fields | {"rew": {}, "done": {}}, alpha=0.6, next_of="obs", stack_compress="obs"
    )
    steps = jax.tree.map(np.asarray, episode())
    frames = [np.zeros((STACK - 1, *FRAME), np.uint8), steps.observation[:1]]
    frames = np.concatenate([*frames, steps.next_observation])
    stacks = np.lib.stride_tricks.sliding_window_view(frames, STACK, 0)
    rows = {"act": steps.action, "rew": steps.reward, "done": steps.terminated}
    for _ in range(CAPACITY // EPISODE):
        buffer.add(obs=stacks[:-1], next_obs=stacks[1:], **rows)
        buffer.on_episode_end()

    def call() -> Any:
        batch = buffer.sample(BATCH, 0.5)
        # Its stacks are channels-last only in name. This view is contiguous, and moves faster.
        stacks = [np.moveaxis(batch[name], -1, 1) for name in ("obs", "next_obs")]
        return jax.device_put(stacks), to_device([batch[x] for x in (*rows, "weights")])

    to_device = jax.jit(lambda arrays: arrays)
    return call


def floor() -> Callable[[], Any]:
    frames, rng = np.ones((CAPACITY, *FRAME), np.uint8), np.random.default_rng(0)
    slots = rng.integers(CAPACITY - STACK, size=(4096, BATCH, 1)) + np.arange(STACK)

    def call() -> Any:
        rows = slots[rng.integers(len(slots))]
        return frames.take(rows, 0), frames.take(rows + 1, 0)

    return call


def check_stacks(now: Any, later: Any) -> None:
    now, later = (np.asarray(x[:, :, 0, 0], int) for x in (now, later))
    assert (now[:, 1:] == later[:, :-1]).all() and (later[:, -1] == now[:, -1] % 255 + 1).all()


def gigabytes(on_host: bool) -> tuple[float, float]:
    """The state of a million transitions, and the peak of the process that fills and samples it."""
    for sample, _ in filled(10**6, on_host):
        batch = jax.tree.map(np.asarray, sample())
        check_stacks(batch.observation[batch.valid], batch.next_observation[batch.valid])
    state = jax.eval_shape(buffer_of(10**6).init, episode())
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
    # Not `ru_maxrss`, which a child inherits from its parent.
    peak = int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
    return size / 1e9, peak / 1e9


def main() -> None:
    contenders = {"jaxagents": ours(CAPACITY), "floor: the gathers": floor()}
    first_call = seconds(contenders["jaxagents"])
    batch = contenders["jaxagents"]()
    check_stacks(batch.observation[batch.valid], batch.next_observation[batch.valid])
    if can_run("cpprb in atari_replay", "cpprb"):
        contenders["cpprb"] = theirs()
        check_stacks(*contenders["cpprb"]()[0])
    contenders["jaxagents, a tenth of the capacity"] = ours(CAPACITY // 10)
    report("atari-replay", race(contenders), first_call)
    contenders.clear()
    for name, on_host in [("HostReplay", True), ("ReplayBuffer", False)]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            size, peak = pool.submit(gigabytes, on_host).result()
        print(f"atari-replay, a million in a {name}: {size:.3f} GB of state, {peak:.2f} GB at peak")
