"""Under `jax.disable_jit`, the usual way to debug a loop, the results are the same."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja
from tests.oracles import random_steps

KEY = jax.random.key(0)


def targets(steps):
    ones = np.ones(steps.reward.shape)
    common = dict(next_values=ones, discount=0.9, terminated=steps.terminated, truncated=None)
    return (
        ja.gae(steps.reward, values=ones, lambda_=0.5, **common),
        ja.vtrace(steps.reward, values=ones, ratios=ones, **common),
        ja.n_step_returns(steps.reward, n=2, **common),
    )


def replay(steps, exponent=None):
    buffer = ja.ReplayBuffer(8, 2, priority_exponent=exponent)
    state = buffer.add(buffer.init(steps), steps)
    sample = buffer.sample(state, KEY, num_windows=3, length=2)
    if exponent:
        state = buffer.set_priorities(state, sample.indices, [1, 2, 3])
    return state, ja.n_step_transition(sample.steps.with_successors(), 0.9)


def collect(_):
    def step(key, x, action, params):
        return x + 1, x, action, x > 1, False, {}

    spec = ja.specs.TensorSpec(())
    collector = ja.envs.Collector(lambda *_: (0.0, 0.0), step, 2, action_spec=spec)
    return collector.collect(collector.init(KEY), lambda s, *_: (s, jnp.ones(2), None), None, 4)[2]


USES = {
    "targets": targets,
    "pack": lambda steps: ja.pack_history(steps, 0.9, next_values=np.ones((3, 2))).returns,
    "lanes": lambda steps: ja.to_lanes(steps, length=3),
    "windows": lambda steps: ja.sample_windows(KEY, steps, num_windows=3, length=2),
    "replay": replay,
    "priorities": lambda steps: replay(steps, 0.5),
    "tracker": lambda steps: ja.EpisodeTracker.init(2).update(steps),
    "minibatches": lambda _: ja.minibatches(KEY, np.arange(4), 2),
    "dataset": lambda _: list(ja.ArrayDataset(np.arange(4), 2, shuffle_key=KEY)),
    "collect": collect,
}


@pytest.mark.parametrize("name", USES)
def test_the_same_without_jit(name):
    steps = random_steps(0, (3, 2), end=0.2, hole=0)
    with jax.disable_jit():
        found = USES[name](steps)
    chex.assert_trees_all_close(found, USES[name](steps), atol=1e-6)
