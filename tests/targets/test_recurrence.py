import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja
from tests.targets.test_targets import assert_close, by_definition, call, methods, random_inputs


@functools.cache
def long_runs_and_their_gae(shape, per_step):
    inputs = random_inputs(0, shape, end=0.004, hole=0.002, per_step=per_step)
    return inputs, by_definition(ja.gae, inputs)


@methods
@pytest.mark.parametrize(
    "shape", [(0,), (0, 2), (2, 0), (1,), (9,), (33_003,), (40, 900), (1500, 3), (13, 700)]
)
@pytest.mark.parametrize("per_step", [False, True])
def test_every_loop_shape(shape, method, per_step):
    inputs, expected = long_runs_and_their_gae(shape, per_step)
    assert_close(call(ja.gae, inputs, method=method), expected)


@methods
def test_a_nan_decay_stays_in_its_episode_of_a_long_stream(method):
    inputs = random_inputs(0, (2**15,), end=0, hole=0)
    inputs["truncated"][[9, 20]], inputs["ratios"][11] = True, np.nan
    assert np.flatnonzero(np.isnan(call(ja.vtrace, inputs, method=method)[1])).tolist() == [10, 11]


@pytest.mark.parametrize("length", [2**15, 2**15 + 5])
@pytest.mark.parametrize("discount", [1.0, 0.5, 0.0])
@pytest.mark.optimized
def test_runs_that_cross_the_joints_of_a_long_stream(length, discount):
    """It is solved in eight parts. Runs end just before, at and just after joints, and span one."""
    ends, size = np.zeros(length, bool), -(-length // 8)
    ends[[size - 2, 2 * size - 1, 3 * size, 6 * size + 9, -1]] = True
    last = np.flatnonzero(ends)
    left = last[np.searchsorted(last, np.arange(length))] + 1 - np.arange(length)
    expected = left if discount == 1 else (1 - discount**left) / (1 - discount)
    options = dict(discount=discount, terminated=ends, truncated=None, method="sequential")
    assert_close(ja.discounted_returns(np.ones(length), **options), expected)
    rewards = np.where(np.arange(length) == 6 * size, np.nan, 1)
    spoiled = np.flatnonzero(np.isnan(ja.discounted_returns(rewards, **options)))
    assert spoiled.tolist() == list(range(3 * size + 1, 6 * size + 1))


@pytest.mark.parametrize("mapped", ["rewards", "discount", "terminated"])
def test_long_streams_map_over_any_argument(mapped):
    inputs = [random_inputs(seed, (2**15,), end=0.01, hole=0) for seed in (0, 1)]
    shared = inputs[0] | {"next_values": None}
    options = np.stack([x[mapped] for x in inputs])

    def returns(x):
        return call(ja.discounted_returns, shared | {mapped: x})

    assert_close(jax.vmap(returns)(options), jnp.stack([returns(x) for x in options]))
