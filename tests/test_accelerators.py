"""What an accelerator is given: no callback, and few steps that wait on each other."""

import re

import jax
import numpy as np
import pytest

import jaxagents as ja
from benchmarks.depth import gae, pack, sequential_steps
from tests.oracles import random_steps


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_parallel_method_is_chosen_and_needs_no_callback(platform):
    traced = pack((128, 64))
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    assert "stablehlo.sort" in text
    assert not re.search("callback|stablehlo.while", text)
    assert "stablehlo.sort" not in traced.lower(lowering_platforms=("cpu",)).as_text()


def test_what_a_ppo_update_calls_has_no_loop():
    def update(key, steps):
        flags = {"terminated": steps.terminated, "truncated": steps.interrupted}
        return (
            ja.discounted_returns(steps.reward, discount=0.9, **flags, active=steps.valid),
            ja.EpisodeTracker.init(5, (2,)).update(steps),
            ja.ReturnScaler.init(5, (2,)).update(steps, 0.9),
            ja.attention_mask(steps.is_first, valid=steps.valid),
            ja.minibatches(key, steps, 5, axis=1),
        )

    traced = jax.jit(update).trace(jax.random.key(0), random_steps(0, (12, 5), reward_shape=(2,)))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert not re.search("callback|stablehlo.while", text)


@pytest.mark.parametrize(
    ("program", "shape"),
    [
        (pack, (128, 64)),
        (pack, (256, 1024)),
        (pack, (2**20, 1)),
        (gae, (128, 8192)),
        (gae, (1024, 1024)),
        (gae, (2**20, 1)),
    ],
)
def test_at_most_128_sequential_steps(program, shape):
    assert np.log2(shape[0]) <= sequential_steps(program(shape)) <= 128


def test_the_count_sees_unrolled_steps_and_refuses_loops():
    def chain(unroll):
        return jax.jit(
            lambda x: jax.lax.scan(lambda c, y: (c * 2 + y, None), x[0], x, unroll=unroll)[0]
        )

    assert sequential_steps(chain(True).trace(np.ones(200))) == 200
    with pytest.raises(ValueError, match="loop"):
        sequential_steps(chain(1).trace(np.ones(200)))
