"""The tracker, the scaler and the moments under `jit`, beside the least that does their sums."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxagents as ja
from benchmarks.timing import race, report, seconds


def plain_returns(reward, done):
    def step(total, row):
        total += row[0]
        return jnp.where(row[1], 0, total), total

    return jax.lax.scan(step, jnp.zeros(reward.shape[1]), (reward, done))[1]


def compare(workload, ours, name, theirs):
    """`ours` and `theirs` are each a function and its arguments."""
    first, calls = {}, {}
    for who, (function, *args) in {name: theirs, "jaxagents": ours}.items():
        jax.clear_caches()
        calls[who] = lambda f=jax.jit(function), args=args: f(*args)  # noqa: B008
        first[who] = seconds(calls[who])
    report(workload, race(calls), first["jaxagents"])
    print(f"    its first call takes {first['jaxagents'] / first[name]:.1f} times as long")


def main():
    rng = np.random.default_rng(0)
    reward, done = rng.normal(size=(128, 64)).astype(np.float32), rng.random((128, 64)) < 0.02
    steps = ja.Steps(None, None, reward, done, is_first=np.roll(done, 1, 0))
    plain = plain_returns, steps.reward, steps.terminated
    tracker, scaler = ja.EpisodeTracker.init(64), ja.ReturnScaler.init(64)
    episodes = tracker.update(steps)[1]
    expected = jax.jit(plain_returns)(*plain[1:])
    np.testing.assert_allclose(episodes.returns, expected * episodes.valid, atol=1e-4)
    compare("tracker", (ja.EpisodeTracker.update, tracker, steps), "a plain scan", plain)
    compare("scaler", (ja.ReturnScaler.update, scaler, steps, 0.99), "a plain scan", plain)

    x = jnp.asarray(rng.normal(size=(128, 256, 64)), jnp.float32)
    valid, moments = jnp.asarray(rng.random((128, 256)) < 0.9), ja.RunningMoments.init(x[0, 0])
    np.testing.assert_allclose(moments.update(x).variance, x.var((0, 1)), rtol=1e-4)
    plain = (lambda x: (x.mean((0, 1)), x.var((0, 1)))), x
    compare("moments", (ja.RunningMoments.update, moments, x), "mean and var", plain)
    compare("moments, masked", (ja.RunningMoments.update, moments, x, valid), "mean and var", plain)
