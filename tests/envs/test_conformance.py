"""What every collector must do, shown on one scripted environment."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja
from tests.envs import scripted, ways

LENGTHS = (2, 1, 3)
MODES = ("NextStep", "SameStep", "Disabled")
KINDS = ["generic", "gymnax", *(f"sync-{mode}" for mode in MODES)]
KINDS += [pytest.param(f"async-{mode}", marks=pytest.mark.slow) for mode in MODES]
pytestmark = pytest.mark.parametrize("way", ways.WAYS)


def keep(info):
    return 1.0 * info["twice"]


@pytest.fixture(params=KINDS, scope="module")
def collector(request):
    if request.param == "generic":
        yield ja.envs.Collector(
            scripted.reset, scripted.step, 3, action_spec=scripted.ACTION_SPEC, info_fn=keep
        )
    elif request.param == "gymnax":
        pytest.importorskip("gymnax")
        yield ja.envs.GymnaxCollector(scripted.gymnax_env(), 3, info_fn=keep)
    else:
        gymnasium = pytest.importorskip("gymnasium")
        how, mode = request.param.split("-")
        options = {"autoreset_mode": mode, "copy": False}
        if how == "sync":
            env = gymnasium.vector.SyncVectorEnv([scripted.gymnasium_env] * 3, **options)
        else:
            env = gymnasium.vector.AsyncVectorEnv(
                [scripted.gymnasium_env] * 3, context="spawn", **options
            )
        # Another instance, whose mode overwrites the metadata that they share.
        gymnasium.vector.SyncVectorEnv([scripted.gymnasium_env], autoreset_mode="SameStep")
        yield ja.envs.GymnasiumCollector(env, info_fn=keep)
        env.close()


def on_host(collector):
    return isinstance(collector, ja.envs.GymnasiumCollector)


def start(collector, terminates=True):
    return collector.init(jax.random.key(0), None if on_host(collector) else terminates)


def policy(calls, timestep, key):
    extras = {"seen": timestep, "noise": jax.random.uniform(key, (3,))}
    return calls + 1, jnp.array(LENGTHS), extras


@pytest.mark.parametrize("terminates", [True, False])
def test_the_valid_transitions_are_the_script(collector, way, terminates):
    state = start(collector, terminates)
    _, calls, steps = ways.collect(way, collector, state, policy, jnp.int32(0), 12)
    assert calls == 12
    assert ja.specs.contains(collector.observation_spec, steps.observation).all()
    s = jax.device_get(steps)
    columns = (s.observation["x"][..., 0], s.next_observation["x"][..., 0], s.reward, s.info)
    table = np.stack([*columns, s.is_first, s.terminated, s.truncated], -1)
    for lane, length in enumerate(LENGTHS):
        script = []
        for episode in range(1, 13):
            first, odd = (
                (10 * episode, episode % 2 == 1) if on_host(collector) else (10, terminates)
            )
            for x in range(first, first + length):
                end = x == first + length - 1
                script.append(
                    [x, x + 1, x + 1, 2 * x + 2, x == first, end and odd, end and not odd]
                )
        found = table[s.valid[:, lane], lane].tolist()
        assert len(found) >= 6
        assert found == script[: len(found)]
    assert not table[~s.valid][:, 1:].any()

    _, episodes = ja.EpisodeTracker.init(3).update(steps)
    for lane, length in enumerate(LENGTHS):
        assert set(episodes.lengths[episodes.valid[:, lane], lane].tolist()) == {length}


def test_the_policy_sees_the_step_before_but_not_the_episode_before(collector, way):
    _, _, steps = ways.collect(way, collector, start(collector), policy, jnp.int32(0), 12)
    seen = steps.extras["seen"]
    chex.assert_trees_all_equal(
        (seen.observation, seen.is_first, seen.valid),
        (steps.observation, steps.is_first, steps.valid),
    )
    pairs = [
        (seen.previous_action, steps.action),
        (seen.previous_reward, steps.reward),
        (seen.info, steps.info),
    ]
    for before, now in pairs:
        np.testing.assert_array_equal(before, np.where(steps.is_first, 0, np.roll(now, 1, 0)))
    assert len(np.unique(steps.extras["noise"])) == 36


def test_it_does_not_matter_where_calls_end(collector, way):
    _, _, whole = collector.collect(start(collector), policy, jnp.int32(0), 12)
    chex.clear_trace_counter()
    once = chex.assert_max_traces(policy, 1)
    state, calls, parts = start(collector), jnp.int32(0), []
    one_step = ways.compiled(way, lambda state, calls: collector.collect(state, once, calls, 1))
    for _ in range(12):
        state, calls, steps = one_step(state, calls)
        parts.append(steps)
    chex.assert_trees_all_equal(jax.tree.map(lambda *x: jnp.concatenate(x), *parts), whole)


@pytest.mark.parametrize("action", [np.ones(3, np.float32), np.ones((3, 1), np.int32), np.int32(1)])
def test_a_wrong_action_is_named_and_costs_nothing(collector, way, action):
    state = start(collector)
    with pytest.raises(ValueError, match=r"action: expected int32\[3\]"):
        ways.collect(way, collector, state, lambda *_: (None, action, None), None, 2)
    assert collector.collect(state, policy, jnp.int32(0), 12)[2].is_first[0].all()
