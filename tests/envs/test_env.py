"""`Env`, and what a collector does with it: restarts, repeats, records, and showing its state."""

import dataclasses
import functools
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import jaxagents as ja

KEY, LENGTHS = jax.random.key(0), (1, 5, 6)
SPEC = ja.specs.TensorSpec((), np.int32)


def reset(key, params):
    return {"x": 10, "none": jnp.zeros((0, 3))}, 10


def step(key, state, length, params):
    """Counts up, for as many steps as the action says."""
    x = state["x"] + 1
    return state | {"x": x}, x, x, x % 10 >= length, False, x


def restart(key, state, params):
    x = state["x"] // 10 * 10 + 10
    return state | {"x": x}, x


ENV = ja.envs.Env(reset, step, SPEC, restart=restart)


def policy(state, timestep, key):
    return state, jnp.int32(LENGTHS), timestep.env_state["x"]


def rollout(env, rows=8, policy=policy, **options):
    collector = ja.envs.make_collector(env, 3, **options)
    return jax.device_get(collector.collect(collector.init(KEY), policy, None, rows)[2])


def by_hand(length, repeat, limit):
    x, elapsed = 10, 0
    while True:
        before, reward, elapsed = x, 0, elapsed + 1
        for _ in range(repeat):
            x += 1
            reward += x
            if x % 10 >= length:
                break
        ends = x % 10 >= length, elapsed == limit
        yield before, before, x, x, reward, *ends
        if any(ends):
            x, elapsed = x // 10 * 10 + 10, 0


@pytest.mark.parametrize("resets", ["eager", "lazy"])
@pytest.mark.parametrize(("repeat", "limit"), [(1, None), (2, None), (3, 2), (2, 2)])
def test_restarts_and_repeats_follow_a_plain_loop(resets, repeat, limit):
    options = dict(action_repeat=repeat, max_episode_steps=limit, resets=resets)
    steps = rollout(ENV, info_fn=lambda x: x, **options)
    names = "observation extras next_observation info reward terminated truncated"
    found = np.stack([getattr(steps, name) for name in names.split()], -1)
    for lane, length in enumerate(LENGTHS):
        rows = by_hand(length, repeat, limit)
        np.testing.assert_array_equal(found[:, lane], [next(rows) for _ in range(8)])


def test_a_repeat_stops_at_the_environments_own_time_limit():
    def timed(*args):
        state, seen, reward, ends, _, info = step(*args)
        return state, seen, reward, False, ends, info

    steps = rollout(ENV.replace(step=timed), action_repeat=2)
    assert steps.next_observation[:4, 1].tolist() == [12, 14, 15, 22]
    assert steps.truncated[:4, 1].tolist() == [False, False, True, False]


def test_a_restart_draws_apart_from_the_step_that_ended():
    def draw(key, *_):
        return 0, jax.random.uniform(key)

    env = ja.envs.Env(draw, lambda *args: (*draw(*args), 0.0, True, False, {}), SPEC)
    steps = rollout(env, policy=lambda *_: (None, jnp.int32(LENGTHS), None))
    assert len({*steps.observation.ravel(), *steps.next_observation.ravel()}) == 2 * 8 * 3


def test_an_envs_own_repeat_and_limit_are_defaults():
    env = ENV.replace(action_repeat=2, time_limit=3)
    assert rollout(env).next_observation[:3, 2].tolist() == [12, 14, 22]
    assert rollout(env, action_repeat=1).next_observation[:4, 2].tolist() == [11, 12, 13, 21]
    assert rollout(env, max_episode_steps=None).next_observation[:4, 2].tolist() == [12, 14, 16, 22]


def test_each_repeated_step_has_its_own_key_and_none_past_the_end_spoils_a_gradient():
    def noisy(key, left, action, scale):
        noise = jax.random.normal(key, dtype="float32")
        return left - 1, 0.0, jnp.stack([noise, scale * jnp.sqrt(left - 0.5)]), left == 1, False, {}

    env = ja.envs.Env(lambda *_: (1.0, 0.0), noisy, SPEC)

    def rewards(env, scale):
        collector = ja.envs.make_collector(env, 500, action_repeat=4)
        act = lambda *_: (None, jnp.zeros(500, "int32"), None)  # noqa: E731
        return collector.collect(collector.init(KEY, scale), act, None, 1)[2].reward[0]

    assert jax.grad(lambda x: rewards(env, x)[0, 1])(1.0) == pytest.approx(0.5**0.5)
    assert 3 < rewards(env.replace(reset=lambda *_: (9.0, 0.0)), 1.0)[:, 0].var() < 5


@pytest.mark.parametrize("replace", [ja.envs.Env.replace, dataclasses.replace])
def test_a_new_reset_begins_every_episode_unless_a_restart_is_named(replace):
    def later(key, params):
        return reset(key, params)[0] | {"x": 50}, 50

    plain = ja.envs.Env(reset, step, SPEC)
    assert rollout(replace(plain, reset=later)).observation[:3, 0].tolist() == [50, 50, 50]
    assert rollout(replace(ENV, reset=later)).observation[:3, 0].tolist() == [50, 60, 70]
    first_only = plain.replace(reset=later, restart=plain.restart)
    assert rollout(first_only).observation[:3, 0].tolist() == [50, 10, 10]


def test_a_lazy_restart_runs_only_where_an_episode_ends(on_cpu):
    calls = []

    def counted(key, state, params):
        jax.debug.callback(calls.append, state["x"])
        return restart(key, state, params)

    collector = ja.envs.make_collector(ENV.replace(restart=counted), 3, resets="lazy")
    act = lambda *_: (None, jnp.int32([3, 4, 9]), None)  # noqa: E731
    collector.collect(collector.init(KEY), act, None, 7)
    jax.effects_barrier()
    assert sorted(calls) == [13, 14, 23]


def test_the_env_state_reaches_a_jitted_policy_and_is_never_stored():
    @jax.jit
    def remembers(_, timestep, key):
        return timestep, jnp.int32(LENGTHS), (timestep, timestep.replace(info=None).env_state["x"])

    collector = ja.envs.make_collector(ENV, 3)
    state = collector.init(KEY)
    state, kept, steps = collector.collect(state, remembers, state.timestep, 3)
    assert state.timestep.env_state is kept.env_state is steps.extras[0].env_state is None
    np.testing.assert_array_equal(steps.extras[1], steps.observation)


def test_record_shows_the_first_episodes_with_their_final_states():
    collector = ja.envs.make_collector(ENV, 3)
    film = collector.record(KEY, policy, None, lambda state: {"y": -state["x"]}, max_steps=5)
    valid = np.arange(5)[:, None] < np.array([LENGTHS])
    np.testing.assert_array_equal(film.valid, valid)
    np.testing.assert_array_equal(film.observation["y"], valid * -np.arange(10, 15)[:, None])
    np.testing.assert_array_equal(film.next_observation["y"], valid * -np.arange(11, 16)[:, None])
    assert film.terminated.sum(0).tolist() == [1, 1, 0] and not film.truncated.any()
    assert film.is_first.sum(1).tolist() == [3, 0, 0, 0, 0]


def test_record_plays_what_evaluate_does_on_any_number_of_lanes():
    def gamble(key, state, action, params):
        return state, 0, jax.random.uniform(key), jax.random.bernoulli(key, 0.4), False, {}

    def act(_, timestep, key):
        return None, jnp.zeros_like(timestep.observation, "int32"), None

    two, five = (ja.envs.make_collector(ja.envs.Env(reset, gamble, SPEC), n) for n in (2, 5))
    result = two.evaluate(KEY, act, None, max_steps=10**10, num_envs=5)
    film = five.record(KEY, act, None, lambda state: None, max_steps=30)
    np.testing.assert_allclose(film.reward.sum(0), result.returns[0], rtol=1e-6)
    assert len(np.unique(result.returns)) == 5 and two.init(KEY).timestep.valid.shape == (2,)


def test_arrays_of_size_0_are_no_leaves_but_stay_in_the_state(tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    collector = ja.envs.make_collector(ENV, 3)
    fresh = collector.init(KEY, {"none": jnp.zeros((2, 0))})
    state = collector.collect(fresh, policy, None, 2)[0]
    assert all(x.size for x in jax.tree.leaves(state))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        copies = [checkpointer.restore(tmp_path / "state", fresh)]
    copies += [ja.restore(tmp_path / "state", fresh), pickle.loads(pickle.dumps(state))]
    copies += [serialization.from_state_dict(fresh, serialization.to_state_dict(state))]
    for copy in copies:
        chex.assert_trees_all_equal(*(x.replace(key=None) for x in (copy, state)))
        assert (copy.env_state["none"].shape, copy.env_params["none"].shape) == ((3, 0, 3), (2, 0))

    seeds = jax.vmap(collector.init)(jax.random.split(KEY, 4))
    seeds = jax.vmap(lambda state: collector.collect(state, policy, None, 2)[0])(seeds)
    assert seeds.env_state["none"].shape == (4, 3, 0, 3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (functools.partial(ENV.replace, step=None), "step: expected a function"),
        (functools.partial(rollout, ENV, action_repeat=0), "action_repeat: expected at least 1"),
        (functools.partial(rollout, ENV, max_episode_steps=2**31), "max_episode_steps.*at most"),
        (functools.partial(rollout, ENV, max_episode_steps=np.ones(3, int)), "max_episode_steps"),
        (lambda: rollout(ENV.replace(restart=lambda k, state, p: state)), "restart: expected .env"),
        (lambda: rollout(ENV.replace(restart=lambda *_: (0, 0))), "structure of restart"),
        (lambda: ja.envs.adapt(object()), "from gymnax.*found object"),
        (lambda: ja.envs.make_collector(ENV), "num_envs"),
    ],
)
def test_a_mistake_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


def walk(key, x, action, speed):
    return x + speed * action, x + speed * action, action, False, False, {}


def walker(step=walk, **options):
    spec = ja.specs.TensorSpec((), np.float32)
    return ja.envs.Collector(lambda key, speed: (0, 0), step, 2, action_spec=spec, **options)


def forward(size, timestep, key):
    return size, jnp.full(2, size), None


def test_a_time_limit_truncates_and_gradients_flow():
    collector = walker(max_episode_steps=3)
    state = collector.init(KEY, 0.5)
    steps = collector.collect(state, forward, 1.0, 5)[2]
    assert steps.next_observation[:, 0].tolist() == [0.5, 1, 1.5, 0.5, 1]
    assert steps.truncated[:, 0].tolist() == [0, 0, 1, 0, 0]
    assert collector.observation_spec == ja.specs.TensorSpec((), np.float32)
    slope = jax.grad(lambda x: collector.collect(state, forward, x, 5)[2].next_observation.sum())
    assert slope(1.0) == 9


def test_a_wrong_environment_is_named():
    with pytest.raises(TypeError, match=r"step.*truncated.*5 values"):
        walker(lambda *args: walk(*args)[:5]).init(KEY, 1.0)
    with pytest.raises(ValueError, match="environment's reward"):
        walker(lambda key, x, a, p: (x, x, a[None], False, False, {})).init(KEY)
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
    assert trainer.start(KEY).timestep.is_first.all()
    assert trainer.collector.observation_spec.shape == ()
    with pytest.raises(TypeError, match="key: expected a random key"):
        trainer.collector.init(0, 1.0)
