import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import jaxagents as ja
from jaxagents.networks import attention_mask
from tests.oracles import random_steps, runs_of


@pytest.mark.parametrize(("memory", "window"), [(0, None), (5, 3), (0, 1), (12, 2**40)])
def test_the_mask_equals_a_loop(memory, window):
    rng = np.random.default_rng(0)
    is_first, valid = rng.random((12, 5)) < 0.2, rng.random((12, 5)) < 0.8
    expected = np.zeros((5, 1, 12, 12), bool)
    for lane, row in np.ndindex(5, 12):
        expected[lane, 0, row, row] = True
        for key in range(row - 1, -1, -1):
            if is_first[key + 1, lane] or row - key >= (window or 99):
                break
            expected[lane, 0, row, key] = valid[row, lane] and valid[key, lane]
    build = jax.jit(lambda x, valid: attention_mask(x, valid=valid, memory=memory, window=window))
    np.testing.assert_array_equal(build(is_first, valid), expected[:, :, memory:], strict=True)
    one_lane = jax.vmap(build, 1)(is_first, valid)
    np.testing.assert_array_equal(one_lane, expected[:, :, memory:], strict=True)


@pytest.mark.lenient
@pytest.mark.parametrize("attend", [nn.dot_product_attention, jax.nn.dot_product_attention])
def test_attention_in_lanes_equals_each_episode_alone(attend):
    steps = random_steps(0, (12, 5), first=0.1)

    @jax.jit
    def in_lanes(steps):
        lanes = ja.to_lanes(steps, length=12, num_lanes=6, check=False)
        x = lanes.observation.swapaxes(0, 1)[..., None]  # Three heads of one feature.
        y = attend(x, x, x, mask=attention_mask(lanes.starts, valid=lanes.valid))
        return y, lanes.unpack(y[..., 0].swapaxes(0, 1))

    expected = np.zeros((12, 5, 3))
    for run in runs_of(steps):
        for index, row in enumerate(run):
            seen = np.asarray(steps.observation, np.float64)[tuple(np.array(run[: index + 1]).T)]
            weights = np.exp(seen * seen[-1])
            expected[row] = (weights * seen).sum(0) / weights.sum(0)
    padded, found = in_lanes(steps)
    chex.assert_tree_all_finite(padded)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"is_first": None}, TypeError, "steps.is_first"),
        ({"is_first": True}, ValueError, r"memory \+ T"),
        ({"is_first": np.full((4, 2), 2)}, ValueError, "is_first.*0 and 1"),
        ({"valid": np.ones(4, bool)}, ValueError, r"valid.*\(4, 2\)"),
        ({"memory": 5}, ValueError, r"memory=5, found \(4, 2\)"),
        ({"memory": -1}, ValueError, "memory.*at least 0"),
        ({"window": 0}, ValueError, "window.*at least 1"),
    ],
)
def test_mistakes_are_named(options, error, message):
    with pytest.raises(error, match=message):
        attention_mask(**{"is_first": jnp.zeros((4, 2), bool)} | options)
