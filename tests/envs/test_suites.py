"""What every adapter must do, with the real library, beside that library's own `step`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja
from tests.envs import compiled_suites, host_suites, ways

pytestmark = [pytest.mark.suites, pytest.mark.lenient]
KEY, LANES, ROWS = jax.random.key(0), 4, 64


def random_policy(collector):
    def policy(state, timestep, key):
        seen = timestep.observation
        if isinstance(seen, dict) and "action_mask" in seen:
            logits = jnp.where(seen["action_mask"], 0, -jnp.inf)
            return state, jax.random.categorical(key, logits), None
        lanes = (collector.num_envs,)
        return state, ja.specs.sample_spec_nest(collector.action_spec, key, lanes), None

    return policy


def assert_close(found, due):
    chex.assert_trees_all_equal_structs(found, due)
    for a, b in zip(*map(jax.tree.leaves, (found, due)), strict=True):
        np.testing.assert_allclose(*(np.asarray(x, float) for x in (a, b)), 1e-4, 1e-4, strict=True)


def assert_conforms(collector, steps, spec, ends):
    """The laws that hold whatever the environment."""
    chex.assert_trees_all_equal_shapes_and_dtypes(spec, steps[:1])
    shapes = ja.specs.zero_spec_nest(collector.observation_spec, steps.shape)
    chex.assert_trees_all_equal_shapes_and_dtypes(shapes, steps.observation, steps.next_observation)
    if collector.agents:
        assert steps.reward[0, 0].size == len(collector.agents)
    if collector.agents and isinstance(steps.observation, dict):
        assert steps.observation["active"].shape == steps.reward.shape
    assert [x for x in ("terminated", "truncated") if getattr(steps, x).any()] == ends.split()
    for lane in range(collector.num_envs):
        own = jax.tree.map(lambda x, i=lane: x[steps.valid[:, i], i], steps)
        ended = own.terminated | own.truncated
        np.testing.assert_array_equal(own.is_first, [True, *ended[:-1]])
        same = [
            (a[:-1] == b[1:]).reshape(len(ended) - 1, -1).all(1)
            for a, b in zip(
                *map(jax.tree.leaves, (own.next_observation, own.observation)), strict=True
            )
        ]
        np.testing.assert_array_equal(np.all(same, 0), ~ended[:-1])


def assert_cartpole_physics(steps):
    """Each successor follows from its observation, and is out of bounds where it terminates."""
    steps = jax.device_get(steps)
    now, then = steps.observation[steps.valid], steps.next_observation[steps.valid]
    np.testing.assert_allclose(then[:, ::2], now[:, ::2] + 0.02 * now[:, 1::2], atol=1e-6)
    np.testing.assert_array_equal(abs(then[:, 2]) > np.radians(12), steps.terminated[steps.valid])
    assert steps.terminated.any()
    assert (steps.truncated & ~steps.terminated).any()


def step_keys(state):
    """The key of each lane's next step. A resumed run relies on this never changing."""
    env_key = jax.random.split(jax.random.fold_in(state.key, state._count))[1]
    return jax.random.split(env_key, (LANES, 2))[:, 0]


@pytest.mark.parametrize("make", compiled_suites.CASES)
def test_a_jax_suite(make):
    case = make()
    collector = ja.envs.make_collector(case.env, LANES, **case.options)
    policy, state = random_policy(collector), collector.init(KEY, case.params)
    state = state.replace(env_state=case.prepare(state.env_state))
    spec, own = collector.steps_spec(state, policy, None), jax.jit(jax.vmap(case.own))
    rows, due = [], []
    for _ in range(ROWS):
        before, (state, _, row) = state, collector.collect(state, policy, None, 1)
        rows.append(jax.device_get(row))
        (action,) = host_suites.rows_of(rows[-1].action)
        due.append(jax.device_get(own(step_keys(before), before.env_state, action)))
    steps = jax.tree.map(lambda *x: np.concatenate(x), *rows)
    *due, truncated = jax.tree.map(lambda *x: np.stack(x), *due)
    truncated |= np.asarray(steps.position) + 1 == case.limit
    found = [steps.next_observation, steps.reward, steps.terminated]
    assert_close((found, steps.truncated), (due, truncated))
    assert_conforms(collector, steps, spec, case.ends)
    if make is compiled_suites.jaxmarl_deaths:
        active = steps.observation["active"]
        assert (active.any(-1) & ~active.all(-1)).any(), "some must play on after a death"
    if make is compiled_suites.pgx_two_moves:
        again = (steps.observation["active"] == steps.next_observation["active"]).all(-1)
        assert 0 < again.mean() < 1
    if make is not compiled_suites.pgx_turns:  # Every episode is drawn afresh.
        firsts = np.concatenate(
            [
                x[steps.is_first].reshape(steps.is_first.sum(), -1)
                for x in jax.tree.leaves(steps.observation)
            ],
            1,
        )
        assert len(np.unique(firsts, axis=0)) > LANES


@pytest.mark.parametrize("make", host_suites.CASES)
def test_a_suite_on_the_host(make):
    env, replay, ends = make()
    collector = ja.envs.make_collector(env)
    policy, state = random_policy(collector), collector.init(KEY)
    spec = collector.steps_spec(state, policy, None)
    steps = jax.device_get(collector.collect(state, policy, None, 2 * ROWS)[2])
    seed = int(jax.random.randint(jax.random.split(KEY)[1], (), 0, 2**30))
    for lane in range(collector.num_envs):
        own = jax.tree.map(lambda x, i=lane: x[steps.valid[:, i], i], steps)
        rows = [
            jax.tree.map(np.array, tuple(x))
            for x in replay(seed, lane, host_suites.rows_of(own.action))
        ]
        found = (own.next_observation, own.reward, own.terminated, own.truncated)
        assert_close(found, jax.tree.map(lambda *x: np.stack(x), *rows))
    assert_conforms(collector, steps, spec, ends)


@pytest.mark.parametrize("way", ways.WAYS[1:])
@pytest.mark.parametrize("make", host_suites.CASES)
def test_a_suite_on_the_host_gives_the_same_steps_under_jit(make, way):
    def play(way):
        collector = ja.envs.make_collector(make()[0])
        state = collector.init(KEY)
        state, _, steps = ways.collect(way, collector, state, random_policy(collector), None, ROWS)
        return state.timestep, steps

    # XLA's threads round what is below the least normal float to zero, as in a particle's speed.
    chex.assert_trees_all_close(play(way), play("eager"), rtol=0, atol=np.finfo("float32").tiny)
