"""Adding one row of 64 lanes and sampling 256 windows of 16, beside flashbax."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxagents as ja
from benchmarks.timing import can_run, race, report, seconds

LANES, WINDOWS, LENGTH = 64, 256, 16


def rows(count: int, start: int = 0) -> dict[str, np.ndarray]:
    """The action counts time, so that a window shows whether it is in order."""
    rng, shape = np.random.default_rng(0), (count, LANES)
    return {
        "observation": rng.random((*shape, 4), np.float32),
        "action": start + np.indices(shape, np.int32)[0],
        "reward": rng.random(shape, np.float32),
        "terminated": rng.random(shape) < 0.02,
        "truncated": np.zeros(shape, bool),
    }


def looped(add: Any, sample: Any, state: Any, row: Any) -> Callable[[], Any]:
    def both(state: Any, row: Any, key: jax.Array) -> Any:
        state = add(state, row)
        return state, sample(state, key)

    step, key, row = jax.jit(both, donate_argnums=0), jax.random.key(0), jax.device_put(row)

    def call() -> Any:
        nonlocal state
        state, batch = step(state, row, key)
        return batch

    return call


def ours(capacity: int, exponent: float | None = None) -> Callable[[], Any]:
    buffer = ja.ReplayBuffer(capacity, LANES, priority_exponent=exponent)
    row = ja.Steps(**rows(1, capacity // LANES))
    state = buffer.add(buffer.init(row), ja.Steps(**rows(capacity // LANES)))

    def sample(state: Any, key: jax.Array) -> ja.Steps:
        return buffer.sample(state, key, num_windows=WINDOWS, length=LENGTH).steps

    return looped(buffer.add, sample, state, row)


def theirs(capacity: int) -> Callable[[], Any]:
    import flashbax

    buffer = flashbax.make_trajectory_buffer(
        LANES, WINDOWS, LENGTH, 1, LENGTH, max_length_time_axis=capacity // LANES
    )
    row, many = (
        jax.tree.map(lambda x: jnp.swapaxes(x, 0, 1), rows(n)) for n in (1, capacity // LANES)
    )
    state = buffer.add(buffer.init(jax.tree.map(lambda x: x[0, 0], row)), many)
    return looped(buffer.add, lambda *args: buffer.sample(*args).experience, state, row)


def main() -> None:
    contenders, first_calls = {}, {}
    for capacity in (10**5, 10**6):
        contenders[capacity, "jaxagents"] = mine = ours(capacity)
        contenders[capacity, "jaxagents, prioritised"] = ours(capacity, 0.6)
        first_calls[capacity] = seconds(mine)
        windows = mine()
        assert np.isin(np.diff(windows.action, axis=0)[windows.valid[1:]], (0, 1)).all()
        if can_run("flashbax in replay", "flashbax"):
            contenders[capacity, "flashbax"] = peer = theirs(capacity)
            assert (np.diff(peer()["action"], axis=1) == 1).mean() > 0.99
    times = race(contenders)
    growth = times[10**6, "jaxagents"] / times[10**5, "jaxagents"]
    for capacity, first_call in first_calls.items():
        report(
            f"replay, {capacity:,} steps",
            {k[1]: t for k, t in times.items() if k[0] == capacity},
            first_call,
        )
    print(f"replay, 10x the capacity: {growth:.2f}x the time")
