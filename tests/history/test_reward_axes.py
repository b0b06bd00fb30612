"""Rewards with further axes. The law: each entry's result is that of running it alone."""

import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja
from tests.oracles import random_steps

STEPS = random_steps(0, (12, 5), reward_shape=(2, 3))


def build(flags, reward, **options):
    return ja.Steps(None, None, np.zeros(reward), np.zeros(flags, bool), **options)


@pytest.mark.parametrize(
    ("flags", "reward", "reward_axes"),
    [
        ((4, 3), (4, 3, 2), None),
        ((4, 3), (4, 3, 2, 1), None),
        ((4, 3), (4, 3, 1), 1),
        ((4,), (4, 2), 1),
        ((), (2, 3), 2),
        ((4,), (4,), 0),
    ],
)
def test_the_flags_give_the_shape(flags, reward, reward_axes):
    steps = build(flags, reward, reward_axes=reward_axes)
    assert steps.shape == steps.valid.shape == flags and steps.reward.shape == reward
    assert jax.tree.structure(steps) == jax.tree.structure(build(flags, flags))
    changed = pickle.loads(pickle.dumps(steps)).replace(reward=np.ones(reward), info=steps.valid)
    assert changed.reward.all() and changed.replace(extras=None).shape == flags
    assert changed.replace(reward=np.ones(flags)).reward.shape == flags


@pytest.mark.parametrize(
    ("flags", "reward", "reward_axes", "message"),
    [
        ((4,), (4, 3), None, r"reward.*\(4, 3\).*lanes.*reward_axes=1"),
        ((), (4,), None, "reward_axes=1"),
        ((4, 3), (4, 3, 1), None, "Drop the last axis"),
        ((3,), (4, 3), 1, r"reward.*\(3,\), like terminated"),
        ((4, 3), (4,), None, r"reward.*\(4, 3\), like terminated"),
        ((4, 3), (4, 3, 2), 0, "reward_axes=0"),
        ((4,), (4, 3), 2, "reward_axes=2"),
        ((4, 3, 2), (4, 3, 2), None, "terminated.*whole environment"),
    ],
)
def test_axes_that_may_be_a_mistake_are_refused(flags, reward, reward_axes, message):
    with pytest.raises(ValueError, match=message):
        build(flags, reward, reward_axes=reward_axes)
    if len(flags) < 3:
        with pytest.raises(ValueError, match=message):
            build(flags, flags).replace(reward=np.zeros(reward), reward_axes=reward_axes)


def test_rows_with_reward_axes_stack_in_a_scan():
    def body(_, t):
        reward = jnp.full((3, 2), t)
        return None, ja.Steps(None, None, reward, reward[:, 0] == 1, reward_axes=1)

    steps = jax.lax.scan(body, None, jnp.arange(4))[1]
    chex.assert_shape([steps.is_first, steps.position], (4, 3))
    assert steps.flatten().reward[:, 1].tolist() == [0, 1, 2, 3] * 3
    assert steps.with_successors().shape == (4, 3)


def test_episodes_keep_their_reward_axes():
    lanes = [STEPS[:, 0], STEPS[:, 1]]
    joined = ja.Steps.from_episodes(lanes, capacity=30)
    assert joined.shape == (30,) and not joined.reward[24:].any()
    np.testing.assert_array_equal(joined.reward[:24], STEPS.flatten().reward[:24])
    with pytest.raises(ValueError, match=r"episode 1.*reward.*\[2, 3\]"):
        ja.Steps.from_episodes([lanes[0], lanes[1].replace(reward=np.zeros(12))])
