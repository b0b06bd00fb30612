"""`evaluate` and `steps_spec`, on both loops. Lane `i`'s episodes last `LENGTHS[i]` steps."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja
from tests.envs import scripted

KEY, LENGTHS = jax.random.key(0), (2, 1, 5)


def keep(info):
    return info["twice"] * np.float32(1)


def policy(state, timestep, key):
    return state, jnp.array(LENGTHS), {"noise": jax.random.uniform(key, (3, 2))}


@pytest.fixture(params=["compiled", "list", "filler"], scope="module")
def made(request):
    """A collector, its parameters, and what each episode adds to the script's first observation."""
    if request.param == "compiled":
        options = dict(action_spec=scripted.ACTION_SPEC, info_fn=keep)
        return ja.envs.Collector(scripted.reset, scripted.step, 3, **options), True, 0
    env = [scripted.gymnasium_env() for _ in LENGTHS]
    if request.param == "filler":
        env = pytest.importorskip("gymnasium").vector.SyncVectorEnv([scripted.gymnasium_env] * 3)
    return ja.envs.make_collector(env, info_fn=keep), None, 10


def by_hand(stride, max_steps):
    table = np.zeros((4, 3, 3))
    for lane, length in enumerate(LENGTHS):
        for t in range(min(max_steps, 3 * length)):
            episode, position = divmod(t, length)
            x = 11 + stride * episode + position
            returns = table[0, episode, lane] + x
            table[:, episode, lane] = returns, position + 1, position + 1 == length, 2 * x
    return table


def test_each_lane_plays_its_first_episodes(made):
    collector, params, stride = made
    options = dict(episodes_per_lane=3, env_params=params)
    # With this limit, a loop that did not stop when all are done would take hours.
    found = collector.evaluate(KEY, policy, None, max_steps=2**31 - 1, **options)
    np.testing.assert_array_equal(np.array(found), by_hand(stride, 15))
    assert found.valid.all()
    assert collector.evaluate(KEY, policy, None, max_steps=15, **options).valid.all()

    with pytest.warns(UserWarning, match="2 of 9 unfinished after max_steps=7"):
        found = collector.evaluate(KEY, policy, None, max_steps=7, **options)
    np.testing.assert_array_equal(np.array(found), by_hand(stride, 7))


def test_steps_spec_is_what_a_step_gives(made):
    collector, params, _ = made
    state = collector.init(KEY, params)
    spec = collector.steps_spec(state, policy, None)
    assert {type(x) for x in jax.tree.leaves(spec)} == {jax.ShapeDtypeStruct}
    steps = collector.collect(state, policy, None, 1)[2]
    chex.assert_trees_all_equal_shapes_and_dtypes(spec, steps)


def test_a_traced_evaluation_maps_and_has_no_gradient():
    def step(key, x, action, size):
        return x + 1, x, jnp.stack([size * action, -x]), x + 1 >= size, False, {}

    spec = ja.specs.TensorSpec(())
    collector = ja.envs.Collector(lambda *_: (0.0, 0.0), step, 2, action_spec=spec)

    def score(size):
        ones = lambda state, timestep, key: (state, jnp.ones(2), None)  # noqa: E731
        return collector.evaluate(KEY, ones, None, max_steps=9, env_params=size).returns

    found = jax.jit(jax.vmap(score))(jnp.array([2.0, 4.0]))
    assert found.tolist() == [[[[4, -1]] * 2], [[[16, -6]] * 2]]
    assert jax.jit(jax.grad(lambda size: score(size).sum()))(2.0) == 0


def test_evaluating_on_the_host_makes_a_state_stale():
    collector = ja.envs.make_collector([scripted.gymnasium_env() for _ in LENGTHS])
    state = collector.init(KEY)
    collector.evaluate(KEY, policy, None, max_steps=5)
    with pytest.raises(ValueError, match="To evaluate, use a collector and an environment of its"):
        collector.collect(state, policy, None, 1)


@pytest.mark.optimized
def test_a_million_small_rewards_add_up_and_the_mean_leaves_out_a_cut_episode():
    def step(key, t, last, params):
        return t + 1, 0.0, 0.1, t == last, False, {}

    spec = ja.specs.TensorSpec((), np.int32)
    collector = ja.envs.Collector(lambda *_: (0, 0.0), step, 3, action_spec=spec)
    lasts = jnp.int32([10**6 - 1, 9, -1])
    with pytest.warns(UserWarning, match="1 of 3 unfinished"):
        found = collector.evaluate(KEY, lambda x, *_: (x, x, None), lasts, max_steps=10**6)
    np.testing.assert_allclose(found.returns[0], [1e5, 1, 1e5], rtol=1e-6)
    assert found.mean_return == pytest.approx((1e5 + 1) / 2)
