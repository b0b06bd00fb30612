"""Slow, obviously right loops, and the seeded rollouts that they are run on."""

import jax
import numpy as np
import pytest

import jaxagents as ja

METHODS = ["sequential", "parallel"]


def import_nnx():
    """Flax NNX reaches into JAX's internals, so it may not import beside the newest JAX."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def random_flags(rng, shape, end=0.1, hole=0.1):
    """Terminations, truncations (sometimes both) and holes, which may carry flags themselves."""
    return {
        "terminated": rng.random(shape) < end,
        "truncated": rng.random(shape) < end,
        "valid": rng.random(shape) >= hole,
    }


def random_steps(seed, shape, end=0.1, hole=0.1, first=None, reward_shape=()):
    """Steps with NaN in their padding. Each action is the number of its row."""
    rng = np.random.default_rng(seed)
    flags = random_flags(rng, shape, end, hole)
    observation, reward = rng.normal(size=(*shape, 3)), rng.normal(size=shape + reward_shape)
    observation[~flags["valid"]] = reward[~flags["valid"]] = np.nan
    action = np.arange(flags["valid"].size, dtype=np.int32).reshape(shape)
    is_first = None if first is None else rng.random(shape) < first
    flags |= {"is_first": is_first, "reward_axes": len(reward_shape)}
    return ja.Steps(observation, action, reward, **flags)


def find_runs(terminated, truncated, valid, is_first=None):
    """Each run as a list of indices, `(t,)` or `(t, lane)`, lane after lane."""
    terminated, truncated, valid = map(np.asarray, (terminated, truncated, valid))
    is_first = np.zeros_like(valid) if is_first is None else np.asarray(is_first)
    runs = []
    for lane in np.ndindex(valid.shape[1:]):
        is_open = False
        for t in range(len(valid)):
            row = (t, *lane)
            if valid[row]:
                if not is_open or is_first[row]:
                    runs.append([])
                runs[-1].append(row)
            is_open = valid[row] and not (terminated[row] or truncated[row])
    return runs


def runs_of(steps):
    return find_runs(steps.terminated, steps.truncated, steps.valid, steps.is_first)


def packed_rows(runs):
    """The rows in packed order, and the batch sizes."""
    runs = sorted(runs, key=len, reverse=True)
    longest = len(runs[0]) if runs else 0
    layers = [[run[p] for run in runs if p < len(run)] for p in range(longest)]
    return [row for layer in layers for row in layer], [len(layer) for layer in layers]


def returns_of(steps, discount, next_values=None):
    reward, terminated = np.asarray(steps.reward, np.float64), np.asarray(steps.terminated)
    returns = np.zeros_like(reward)
    for run in runs_of(steps):
        future = 0.0 if next_values is None or terminated[run[-1]] else next_values[run[-1]]
        for row in reversed(run):
            returns[row] = future = reward[row] + discount * future
    return returns


def episode(rewards, terminated=True, **fields):
    """One episode, which observes its rewards."""
    rewards = np.asarray(rewards, np.float32)
    last = np.arange(len(rewards)) == len(rewards) - 1
    return ja.Steps(rewards, np.zeros(len(rewards), np.int32), rewards, last & terminated, **fields)


def assert_windows(windows, runs, before):
    """`runs` lists rows as (action, terminated, truncated, is_first), with unique actions."""
    w = jax.device_get(windows)
    table = np.stack([w.action, w.terminated, w.truncated, w.is_first, w.valid], -1)
    place = {row[0]: (run, p) for run in runs for p, row in enumerate(run)}
    for window in np.unique(table.swapaxes(0, 1), axis=0):
        run, p = place[window[before, 0]]
        rows = range(p - before, p - before + len(window))
        assert window.tolist() == [[*run[i], 1] if 0 <= i < len(run) else [0] * 5 for i in rows]
