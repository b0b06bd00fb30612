"""A user's own `Env`, policy and `policy_state`: what they may hold, and how a mistake is named."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja

KEY = jax.random.key(0)


def reset(key, params):
    return 0, jnp.zeros(2)


def step(key, t, action, params):
    return t + 1, jnp.full(2, t + 1.0), action, t == 2, False, {}


ENV = ja.envs.Env(reset, step, ja.specs.TensorSpec(()))
pytestmark = pytest.mark.lenient


def idle(state, timestep, key):
    return state, jnp.zeros(len(timestep.valid)), None


@pytest.fixture(params=["jax", "host"])
def collector(request):
    if request.param == "jax":
        return ja.envs.make_collector(ENV, 1)
    gymnasium = pytest.importorskip("gymnasium")
    members = {"reset": lambda *_, **__: (np.ones(2), {})}
    members["step"] = lambda _, action: (np.ones(2), action, True, False, {})
    members["observation_space"] = gymnasium.spaces.Box(0, 9, (2,))
    members["action_space"] = gymnasium.spaces.Box(-9, 9, ())
    return ja.envs.make_collector(type("Env", (gymnasium.Env,), members)())


def test_an_equinox_model_is_a_policy_state(collector):
    eqx = pytest.importorskip("equinox")

    def policy(model, timestep, key):
        action = jax.vmap(lambda x: model(x, key=key))(timestep.observation)[:, 0]
        return model, action, None

    mlp = eqx.nn.MLP(2, 1, 4, 1, jnp.tanh, key=KEY)
    model = eqx.nn.inference_mode(eqx.nn.Sequential([mlp, eqx.nn.Dropout(0.5)]))
    state = collector.init(KEY)
    assert collector.steps_spec(state, policy, model).shape == (1, 1)
    for collect in (collector.collect, eqx.filter_jit(collector.collect)):
        state, back, steps = collect(state, policy, model, 3)
        assert eqx.tree_equal(back, model)
        chex.assert_trees_all_close(steps.action, jax.vmap(mlp)(steps.observation[:, 0]), atol=1e-6)
    other = eqx.tree_at(lambda x: x.layers[0].activation, model, jnp.cos)
    scores = [collector.evaluate(KEY, policy, x, max_steps=3).mean_return for x in (model, other)]
    assert scores[0] != scores[1]


@pytest.mark.parametrize("leaf", [np.array([3_000_000_000]), 3_000_000_000, object()])
def test_a_leaf_that_no_array_of_jaxs_can_hold_is_named(collector, leaf):
    with pytest.raises((TypeError, ValueError), match=r"policy_state\['frames'\]"):
        collector.collect(collector.init(KEY), idle, {"frames": leaf}, 1)


def test_numpy_weights_and_parameters_are_copied():
    memory = np.ones(80, np.float32)
    weights = memory[-memory.ctypes.data % 64 // 4 :][:64]  # Aligned, so that JAX could share it.
    collector = ja.envs.make_collector(ENV, 1)
    state = collector.init(KEY, weights)
    _, kept, _ = collector.collect(state, idle, weights, 1)
    weights[:] = 2
    assert (kept == 1).all() and (state.env_params == 1).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x + jnp.zeros((4, 2)), r"policy_state: expected float32\[2\].*\[4, 2\]"),
        (lambda x: x > 0, "policy_state: expected float32.*found bool"),
        (lambda x: {"new": x}, "policy_state: expected the structure"),
    ],
)
def test_a_state_that_the_policy_reshapes_is_named(change, message):
    collector = ja.envs.make_collector(ENV, 4)
    with pytest.raises(ValueError, match=message):
        collector.collect(collector.init(KEY), lambda x, *a: idle(change(x), *a), jnp.ones(2), 2)


def test_a_carry_with_the_lanes_of_training_is_named_by_evaluate():
    def policy(memory, timestep, key):
        return idle(memory + timestep.observation, timestep, key)

    collector = ja.envs.make_collector(ENV, 4)
    with pytest.raises(TypeError, match="policy_state must now have num_envs=7"):
        collector.evaluate(KEY, policy, jnp.zeros((4, 2)), max_steps=3, num_envs=7)


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        (
            {"reset": lambda *_: (jnp.zeros(2), {"t": 0}), "step": lambda _, x, *__: x.t},
            r"reset: expected \(env_state, observation\).*gymnax's order",
        ),
        ({"step": lambda _, t, *__: (t, jnp.zeros(2), t > 1, 0.5 * t, False, {})}, "Swap those"),
        ({"step": lambda *_: None}, r"step: expected \(env_state, .*found None"),
        (
            {"reset": lambda *_: (0, jnp.zeros(3))},
            r"observation'\]: expected float32\[3\], like reset, found float32\[2\]",
        ),
    ],
)
def test_a_mistake_in_an_env_is_named(functions, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ja.envs.make_collector(ENV.replace(**functions), 2).init(KEY)


@pytest.mark.optimized
def test_a_flag_that_is_no_flag_spoils_a_reward_that_was_a_flag():
    env = ENV.replace(step=lambda _, t, *__: (t, jnp.zeros(2), (t > 5) * 1.0, t + 2, False, {}))
    collector = ja.envs.make_collector(env, 1)
    assert jnp.isnan(collector.collect(collector.init(KEY), idle, None, 2)[2].reward).all()
