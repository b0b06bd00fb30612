"""OGBench's future goals from a million steps, at two horizons, beside its way in NumPy."""

import itertools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxagents as ja
from benchmarks.timing import race, report, seconds

EPISODES, LENGTH, WIDTH, BATCH, DISCOUNT = 1000, 1000, 29, 1024, 0.99


def observations() -> np.ndarray:
    """`[episode, time, WIDTH]`, with the final ones. Each is filled with its own row's number."""
    rows = np.arange(EPISODES * (LENGTH + 1), dtype=np.float32)
    return np.repeat(rows, WIDTH).reshape(EPISODES, LENGTH + 1, WIDTH)


def ours(seen: np.ndarray, horizon: int) -> Callable[[], Any]:
    ends = np.tile(np.arange(LENGTH) == LENGTH - 1, EPISODES)
    now, later = (x.reshape(-1, WIDTH) for x in (seen[:, :-1], seen[:, 1:]))
    steps = ja.Steps(now, None, np.zeros(len(ends)), ends & False, ends, next_observation=later)
    buffer = ja.ReplayBuffer(EPISODES * (LENGTH + 1), 1, share_observations=True)
    state, keys = (
        buffer.load(steps),
        itertools.cycle(list(jax.random.split(jax.random.key(0), 999))),
    )

    @jax.jit
    def draw(state: Any, key: jax.Array) -> Any:
        starts = buffer.sample(state, key, num_windows=BATCH, length=1)
        options = {"horizon": horizon, "discount": DISCOUNT, "clip": True}
        goal, _ = buffer.sample_future(state, key, starts.indices, **options)
        return starts.steps.observation[0], goal

    return lambda: draw(state, next(keys))


def in_numpy(seen: np.ndarray) -> Callable[[], Any]:
    rows, rng = seen.reshape(-1, WIDTH), np.random.default_rng(0)
    finals = np.arange(LENGTH, len(rows), LENGTH + 1)
    steps = np.delete(np.arange(len(rows)), finals)

    def draw() -> Any:
        starts = steps[rng.integers(len(steps), size=BATCH)]
        last = finals[np.searchsorted(finals, starts)]
        goals = np.minimum(starts + rng.geometric(1 - DISCOUNT, BATCH), last)
        return jax.device_put((rows[starts], rows[goals]))

    return draw


def share_of_final_goals(draw: Callable[[], Any]) -> float:
    start, goal = np.concatenate([draw() for _ in range(20)], 1)[..., 0]
    assert (start < goal).all() and (start // (LENGTH + 1) == goal // (LENGTH + 1)).all()
    return (goal % (LENGTH + 1) == LENGTH).mean()


def main() -> None:
    seen, short = observations(), "jaxagents, a horizon of 10"
    contenders = {"jaxagents": ours(seen, 1000), short: ours(seen, 10), "NumPy": in_numpy(seen)}
    first_call = seconds(contenders["jaxagents"])
    shares = {name: share_of_final_goals(draw) for name, draw in contenders.items()}
    assert abs(shares["jaxagents"] - shares["NumPy"]) < 0.015
    times = race(contenders)
    report("goals", times, first_call)
    print(f"goals, 100x the horizon: {times['jaxagents'] / times[short]:.2f}x the time")
    print(f"goals on a final state: {shares['jaxagents']:.1%}, and {shares['NumPy']:.1%} in NumPy")
