"""Lanes sharded over four simulated devices."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxagents as ja
from tests.oracles import METHODS, random_steps

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("on_cpu")]
KEY, LANES, SHARDS = jax.random.key(0), PartitionSpec(None, "lanes"), PartitionSpec("lanes")
COLLECTIVES = re.compile("all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter")
ways = pytest.mark.parametrize("way", ["auto", "explicit", "shard_map"])


def make_mesh(way="shard_map"):
    kind = AxisType.Auto if way == "auto" else AxisType.Explicit
    return jax.make_mesh((4,), ("lanes",), (kind,), devices=jax.devices("cpu"))


def assert_local_and_equal(function, steps, way):
    mesh = make_mesh(way)
    sharded = (
        jax.shard_map(function, mesh=mesh, in_specs=LANES, out_specs=LANES)
        if way == "shard_map"
        else function
    )
    placed = jax.device_put(steps, NamedSharding(mesh, LANES))
    with jax.set_mesh(mesh):
        compiled = jax.jit(sharded).lower(placed).compile()
    assert not COLLECTIVES.findall(compiled.as_text())
    found = jax.device_get(compiled(placed))
    chex.assert_trees_all_close(found, jax.jit(function)(steps), atol=1e-5)


@ways
@pytest.mark.parametrize("method", METHODS)
def test_targets(way, method):
    def targets(steps):
        r, values = steps.reward, steps.observation[..., 0]
        common = {
            "terminated": steps.terminated,
            "truncated": steps.interrupted,
            "valid": steps.valid,
        }
        common |= {"next_values": 2 * values, "discount": 0.9, "method": method}
        return (
            ja.discounted_returns(r, **common),
            ja.lambda_returns(r, lambda_=0.8, **common),
            ja.n_step_returns(r, n=3, **common),
            ja.gae(r, values=values, lambda_=0.8, **common),
            ja.vtrace(r, values=values, ratios=abs(r), **common),
            ja.retrace(r, q_values=values, ratios=abs(r), **common),
        )

    assert_local_and_equal(targets, random_steps(0, (11, 8)), way)


@ways
def test_unrolling(way):
    def outputs(steps):
        def cell(carry, x):
            return (jnp.tanh(carry + x),) * 2

        x, flags = steps.observation, {"is_first": steps.is_first, "valid": steps.valid}
        return ja.unroll_successors(
            cell, jnp.zeros_like(x[0]), x, -x, initial_carry=jnp.ones(3), **flags
        )[1:]

    assert_local_and_equal(outputs, random_steps(0, (11, 8)), way)


@ways
def test_statistics(way):
    def statistics(steps, axis_name=None):
        moments = ja.RunningMoments.init(jnp.zeros(3)).update(
            steps.observation, steps.valid, axis_name=axis_name
        )
        scaled = ja.standardize(steps.reward, steps.valid, axis_name=axis_name)
        return (moments, ja.masked_mean(steps.reward, steps.valid, axis_name=axis_name)), scaled

    steps, mesh, sharded = random_steps(0, (11, 8), hole=0.5), make_mesh(way), statistics
    if way == "shard_map":
        layout = {"mesh": mesh, "in_specs": LANES, "out_specs": (PartitionSpec(), LANES)}
        sharded = jax.shard_map(lambda steps: statistics(steps, "lanes"), **layout)
    with jax.set_mesh(mesh):
        found = jax.device_get(jax.jit(sharded)(jax.device_put(steps, NamedSharding(mesh, LANES))))
    chex.assert_trees_all_close(found, jax.jit(statistics)(steps), atol=1e-6)


def assert_equals_each_shard_alone(function, *shards):
    """`shards` lead with the four devices."""

    def on_shard(*args):
        return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], args)))

    mesh, alone = make_mesh(), jax.jit(function)
    placed = jax.device_put(shards, NamedSharding(mesh, SHARDS))
    compiled = (
        jax.jit(jax.shard_map(on_shard, mesh=mesh, in_specs=SHARDS, out_specs=SHARDS))
        .lower(*placed)
        .compile()
    )
    assert not COLLECTIVES.findall(compiled.as_text())
    expected = [alone(*jax.tree.map(lambda x, i=i: x[i], shards)) for i in range(4)]
    expected = jax.tree.map(lambda *x: np.stack(x), *expected)
    chex.assert_trees_all_close(
        *map(jax.tree.leaves, (jax.device_get(compiled(*placed)), expected)), atol=1e-6
    )


def four_rollouts():
    return jax.tree.map(
        lambda *x: jnp.stack(x), *(random_steps(seed, (11, 2)) for seed in range(4))
    )


@pytest.mark.parametrize("method", ["auto", "parallel"])
def test_packing_and_lanes(method):
    def pack(steps):
        history = ja.pack_history(steps, 0.9, method=method)
        lanes = ja.to_lanes(steps, length=11, num_lanes=2, check=False)
        return history, history.unpack(history.returns), lanes

    assert_equals_each_shard_alone(pack, four_rollouts())


@pytest.mark.parametrize("exponent", [None, 0.5])
def test_replay_and_tracking(exponent):
    buffer = ja.ReplayBuffer(16, 2, priority_exponent=exponent)

    def replay(steps, key):
        state = buffer.add(buffer.init(steps), steps)
        sample = buffer.sample(state, key, num_windows=9, length=3)
        if exponent:
            state = buffer.set_priorities(state, sample.indices, abs(sample.steps.reward[0]))
        return state.priorities, sample, ja.EpisodeTracker.init(2).update(steps)

    assert_equals_each_shard_alone(replay, four_rollouts(), jax.random.split(KEY, 4))


def test_batching():
    def batches(steps, key):
        iterator = ja.dataset_iterator(
            ja.ArrayDataset(steps.action, 4, shuffle_key=key, repeat=True)
        )
        for _ in range(3):
            iterator, batch = ja.get_next(iterator)
        windows = ja.sample_windows(key, steps, num_windows=3, length=2)
        return batch, ja.minibatches(key, steps.action, 2, axis=1), windows

    assert_equals_each_shard_alone(batches, four_rollouts(), jax.random.split(KEY, 4))


def cartpole(lanes):
    collector = ja.envs.GymnaxCollector(pytest.importorskip("gymnax").make("CartPole-v1")[0], lanes)

    def policy(state, timestep, key):
        return state, jax.random.categorical(key, timestep.observation[:, :2]), None

    return collector, lambda state: collector.collect(state, policy, None, 30)[2]


@pytest.mark.lenient
def test_a_collector_on_each_shard():
    collector, collect = cartpole(2)
    assert_equals_each_shard_alone(
        lambda key: collect(collector.init(key)), jax.random.split(KEY, 4)
    )


@pytest.mark.lenient
def test_one_collector_over_sharded_lanes():
    (collector, collect), mesh = cartpole(8), make_mesh("auto")
    state = collector.init(KEY)
    layout = jax.tree.map(
        lambda x: NamedSharding(mesh, SHARDS if np.ndim(x) else PartitionSpec()), state
    )
    placed = jax.device_put(state, layout)
    compiled = jax.jit(collect).lower(placed).compile()
    assert not COLLECTIVES.findall(compiled.as_text())
    steps = compiled(placed)
    assert steps.reward.sharding.is_equivalent_to(NamedSharding(mesh, LANES), 2)
    chex.assert_trees_all_close(jax.device_get(steps), collect(state), atol=1e-5)


@pytest.mark.parametrize("way", ["auto", "explicit"])
@pytest.mark.parametrize("shape", [(128, 256), (2**15,)])
def test_large_targets_mapped_over_a_sharded_axis(way, shape):
    def returns(r):
        return ja.discounted_returns(r, discount=0.9, terminated=r > 0.9, truncated=None)

    rewards, mesh = np.random.default_rng(0).random((4, *shape), np.float32), make_mesh(way)
    placed = jax.device_put(rewards, NamedSharding(mesh, SHARDS))
    compiled = jax.jit(jax.vmap(returns)).lower(placed).compile()
    assert not COLLECTIVES.findall(compiled.as_text())
    np.testing.assert_allclose(compiled(placed), [returns(r) for r in rewards], rtol=1e-5)


def test_several_seeds_on_each_device():
    def run(key, reward):
        steps = ja.Steps(None, None, reward, reward > 0.7)
        buffer = ja.ReplayBuffer(12, 2)
        state = buffer.add(buffer.init(steps), steps)
        return (
            ja.minibatches(key, reward, 2),
            ja.sample_windows(key, steps, num_windows=3, length=2).reward,
            buffer.sample(state, key, num_windows=3, length=2).steps.reward,
            ja.pack_history(steps, 0.9).returns,
        )

    rewards = np.random.default_rng(0).random((4, 2, 6, 2), np.float32)
    assert_equals_each_shard_alone(jax.vmap(run), jax.random.split(KEY, (4, 2)), rewards)
