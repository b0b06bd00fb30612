from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja
from tests.oracles import import_nnx


def random_policy(collector):
    def policy(state, timestep, key):
        return (
            state,
            ja.specs.sample_spec_nest(collector.action_spec, key, (collector.num_envs,)),
            None,
        )

    return policy


def assert_cartpole_physics(steps):
    """Each successor follows from its observation, and is out of bounds where it terminates."""
    steps = jax.device_get(steps)
    now, then = steps.observation[steps.valid], steps.next_observation[steps.valid]
    np.testing.assert_allclose(then[:, ::2], now[:, ::2] + 0.02 * now[:, 1::2], atol=1e-6)
    np.testing.assert_array_equal(abs(then[:, 2]) > np.radians(12), steps.terminated[steps.valid])
    assert steps.terminated.any()
    assert (steps.truncated & ~steps.terminated).any()


@pytest.mark.lenient
def test_gymnax_cartpole_mapped_over_seeds_and_parameters(x64):
    env, params = pytest.importorskip("gymnax").make("CartPole-v1")
    collector = ja.envs.GymnaxCollector(env, 4)
    policy = random_policy(collector)

    def run(key, limit):
        state = collector.init(key, params.replace(max_steps_in_episode=limit))
        return collector.collect(state, policy, None, 100)[2]

    steps = jax.jit(jax.vmap(run))(jax.random.split(jax.random.key(0)), jnp.array([15, 20]))
    assert_cartpole_physics(steps)
    assert jax.vmap(lambda s: s.position.max())(steps).tolist() == [14, 19]


@pytest.mark.lenient
def test_gymnax_wrappers_apply_and_new_parameters_compile_nothing():
    env, params = pytest.importorskip("gymnax").make("Catch-bsuite")
    from gymnax.wrappers.purerl import FlattenObservationWrapper

    collector = ja.envs.GymnaxCollector(FlattenObservationWrapper(env), 2)
    chex.clear_trace_counter()
    policy, state = (
        chex.assert_max_traces(random_policy(collector), 1),
        collector.init(jax.random.key(0)),
    )
    state, _, steps = collector.collect(state, policy, None, 8)
    chex.assert_shape([steps.observation, steps.next_observation], (8, 2, 50))
    assert not steps.truncated.any()
    ja.specs.validate(collector.observation_spec, steps.observation)
    state = state.replace(env_params=params.replace(max_steps_in_episode=2))
    assert collector.collect(state, policy, None, 8)[2].truncated.any()


@pytest.mark.parametrize("mode", ["native", "NextStep", "SameStep", "Disabled"])
def test_gymnasium_cartpole(mode, x64):
    gymnasium = pytest.importorskip("gymnasium")
    options = {"vectorization_mode": "sync", "vector_kwargs": {"autoreset_mode": mode}}
    env = gymnasium.make_vec(
        "CartPole-v1", 4, max_episode_steps=20, **({} if mode == "native" else options)
    )
    collector = ja.envs.GymnasiumCollector(env)
    old = collector.init(jax.random.key(0))
    assert_cartpole_physics(collector.collect(old, random_policy(collector), None, 100)[2])
    with pytest.raises(ValueError, match="moved on"):
        collector.collect(old, random_policy(collector), None, 1)
    with pytest.raises(TypeError, match="host only"):
        jax.jit(collector.init)(jax.random.key(0))


def walk(key, x, action, speed):
    return x + speed * action, x + speed * action, action, False, False, {}


def walker(step=walk, **options):
    spec = ja.specs.TensorSpec((), np.float32)
    return ja.envs.Collector(lambda key, speed: (0, 0), step, 2, action_spec=spec, **options)


def forward(size, timestep, key):
    return size, jnp.full(2, size), None


def test_a_time_limit_truncates_and_gradients_flow():
    collector = walker(max_episode_steps=3)
    state = collector.init(jax.random.key(0), 0.5)
    steps = collector.collect(state, forward, 1.0, 5)[2]
    assert steps.next_observation[:, 0].tolist() == [0.5, 1, 1.5, 0.5, 1]
    assert steps.truncated[:, 0].tolist() == [0, 0, 1, 0, 0]
    assert collector.observation_spec == ja.specs.TensorSpec((), np.float32)
    assert (
        jax.grad(lambda size: collector.collect(state, forward, size, 5)[2].next_observation.sum())(
            1.0
        )
        == 9
    )


def test_a_wrong_environment_is_named():
    key = jax.random.key(0)
    with pytest.raises(TypeError, match=r"step.*truncated.*5 values"):
        walker(lambda *args: walk(*args)[:5]).init(key, 1.0)
    with pytest.raises(ValueError, match="environment's reward"):
        walker(lambda key, x, a, p: (x, x, a[None], False, False, {})).init(key)
    with pytest.raises(TypeError, match=r"init\(key, env_params\)"):
        _ = walker().observation_spec


def test_init_works_in_a_guarded_method_and_names_a_bad_key():
    class Trainer:
        def __init__(self):
            self.collector = walker()

        @ja.function_in_tf1
        def start(self, key):
            return self.collector.init(key, 1.0)

    trainer = Trainer()
    assert trainer.start(jax.random.key(0)).timestep.is_first.all()
    assert trainer.collector.observation_spec.shape == ()
    with pytest.raises(TypeError, match="key: expected a random key"):
        trainer.collector.init(0, 1.0)


def test_a_policy_whose_weights_would_go_stale_is_refused():
    nnx = import_nnx()

    class Agent(nnx.Module):
        def __init__(self):
            self.size = nnx.Param(jnp.ones(2))

        def act(self, timestep, key):
            return self, self.size[...], None

    collector, agent = walker(), Agent()
    state = collector.init(jax.random.key(0), 1.0)

    class Trainer:
        def __init__(self):
            self.agent = agent

        def act(self, _, timestep, key):
            return self.agent.act(timestep, key)

    wrapped = (partial(agent.act), partial(Agent.act, self=agent), jax.jit(agent.act))
    for policy in (agent.act, *wrapped, Trainer().act):
        with pytest.raises(TypeError, match="policy_state"):
            collector.collect(state, policy, None, 1)
    for size in (1, 5):
        agent.size[...] = jnp.full(2, size, float)
        assert collector.collect(state, Agent.act, agent, 1)[2].action.tolist() == [[size] * 2]


def test_same_step_mode_keeps_the_info_of_vector_wrappers():
    gymnasium = pytest.importorskip("gymnasium")
    env = gymnasium.make_vec("CartPole-v1", 2, "sync", {"autoreset_mode": "SameStep"})
    collector = ja.envs.GymnasiumCollector(
        gymnasium.wrappers.vector.RecordEpisodeStatistics(env),
        info_fn=lambda info: "episode" in info,
    )
    steps = collector.collect(
        collector.init(jax.random.key(0)), random_policy(collector), None, 60
    )[2]
    assert steps.terminated.any()
    np.testing.assert_array_equal(steps.info, steps.terminated)
