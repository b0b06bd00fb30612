"""The host loop on environments that misbehave, and on Gymnasium's sharp edges."""

from collections import OrderedDict
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja

gymnasium = pytest.importorskip("gymnasium")
KEY, Sync, wrappers = jax.random.key(0), gymnasium.vector.SyncVectorEnv, gymnasium.wrappers.vector
MODES = ["NextStep", "SameStep", "Disabled"]


class Clock(gymnasium.Env):
    """Shows its time, in an array and an info that it keeps refilling."""

    observation_space = gymnasium.spaces.Dict({"t": gymnasium.spaces.Box(0, 99, (1,), np.uint8)})
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, length=3):
        self.length, self.t, self.info = length, np.zeros(1, np.uint8), {}

    def reset(self, seed=None, options=None):
        self.t[0], self.info["t"] = 0, 0
        return OrderedDict(t=self.t), self.info | {"start": 1}

    def step(self, action):
        self.t += 1
        self.info["t"] = int(self.t[0])
        return OrderedDict(t=self.t), 1.0, self.t[0] >= self.length, False, self.info


class Copying(Clock):
    def step(self, action):
        observation, *rest, info = super().step(action)
        return OrderedDict(t=observation["t"].copy()), *rest, dict(info)


def zeros(state, timestep, key):
    return state, jnp.zeros(len(timestep.valid), int), None


def run(env, rows=8, **options):
    collector = ja.envs.make_collector(env, **options)
    return jax.device_get(collector.collect(collector.init(KEY), zeros, None, rows)[2])


@pytest.mark.parametrize("mode", ["list", *MODES, *(f"{mode} as lists" for mode in MODES[:2])])
def test_a_reset_reaches_neither_the_final_observation_nor_the_final_info(mode):
    env = [Clock()] if mode == "list" else Sync([Copying], autoreset_mode=mode.split()[0])
    env = wrappers.DictInfoToList(env) if mode.endswith("lists") else env
    steps = run(env, info_fn=lambda info: (info["t"], info.get("start", 0)))
    assert steps.next_observation["t"][steps.valid][:6, 0].tolist() == [1, 2, 3] * 2
    assert steps.info[0][steps.valid][:6].tolist() == [1, 2, 3] * 2
    assert not steps.info[1].any()


def test_a_partial_reset_keeps_the_other_lanes_statistics():
    env = Sync([Copying, partial(Copying, 4)], autoreset_mode="Disabled")
    env = wrappers.RecordEpisodeStatistics(env)
    steps = run(env, info_fn=lambda info: info["episode"]["r"] if "episode" in info else 0.0)
    assert steps.info[steps.terminated].tolist() == [3, 4, 3, 4]


def test_a_worker_that_was_due_to_reset_takes_no_false_step():
    env = gymnasium.vector.AsyncVectorEnv([Copying], shared_memory=False, context="spawn")
    assert run(env, 3).terminated[-1].all()
    assert run(env, 3).reward[:, 0].tolist() == [1, 1, 1]
    env.step_async(np.zeros(1, int))  # As an interrupt in mid-step leaves it.
    with pytest.raises(ValueError, match="interrupted in mid-step"):
        run(env)
    env.close(terminate=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x / 255, r"observation\['t'\].*uint8.*stale"),
        (lambda x: x.astype(int) - 1, r"observation\['t'\].*uint8"),
        (lambda x: x[:1], r"observation\['t'\]: expected shape \(2, 1\).*batch_size"),
    ],
)
def test_an_observation_that_its_space_cannot_hold_is_refused(change, message):
    class Stale(gymnasium.vector.VectorObservationWrapper):
        def observations(self, observations):
            return {"t": change(observations["t"])}

    with pytest.raises(ValueError, match=message):
        run(Stale(Sync([Copying] * 2)))


def test_a_state_serves_its_own_collector_alone():
    shared = Clock()
    one, other, rival = map(ja.envs.make_collector, (shared, Clock(), shared))
    state = one.collect(one.init(KEY), zeros, None, 1)[0]
    other.collect(other.init(KEY), zeros, None, 1)
    other.init(KEY)
    with pytest.raises(ValueError, match="moved on"):
        other.collect(state, zeros, None, 1)
    rival.init(KEY)
    with pytest.raises(ValueError, match="moved on"):
        one.collect(state, zeros, None, 1)


def test_a_list_takes_a_time_limit():
    steps = run([Clock(), Clock(1)], 4, max_episode_steps=2)
    assert steps.truncated.T.tolist() == [[0, 1, 0, 1], [0, 0, 0, 0]]
    assert steps.observation["t"][:, 0, 0].tolist() == [0, 1, 0, 1]


def test_a_discount_that_flags_cannot_hold_is_kept_and_warned_of():
    dm_env = pytest.importorskip("dm_env")

    class Fading(dm_env.Environment):
        observation_spec = action_spec = staticmethod(lambda: dm_env.specs.Array((), np.int32))

        def reset(self):
            self.discounts = [0.0, 0.5]
            return dm_env.restart(0)

        def step(self, action):
            discount = self.discounts.pop()
            return dm_env.transition(1.0, 1, discount) if discount else dm_env.termination(1.0, 2)

    with pytest.warns(UserWarning, match="discount.*0.5.*info_fn"):
        steps = run(Fading(), 4, info_fn=lambda info: info["discount"])
    assert steps.info[:, 0].tolist() == [0.5, 0, 0.5, 0]
    assert steps.terminated[:, 0].tolist() == [0, 1, 0, 1]
    assert not steps.truncated.any()


@pytest.mark.parametrize(
    ("env", "options", "error", "message"),
    [
        ("CartPole-v1", {}, TypeError, r"Brax.*PettingZoo.*found str.*ja\.envs\.Collector"),
        ([], {}, TypeError, "found list"),
        ([Clock()] * 2, {}, ValueError, "one twice"),
        ([Clock(), gymnasium.make("CartPole-v1")], {}, ValueError, r"env\[1\]'s observation_spec"),
        (Clock(), {"num_envs": 4}, ValueError, "num_envs: expected None or 1"),
        (Clock(), {"max_steps": 4}, TypeError, "max_episode_steps.*found max_steps"),
        (Clock(), {"env_params_axes": 0}, ValueError, "env_params_axes"),
        (Sync([Clock]), {"max_episode_steps": 4}, ValueError, "Set it on the environment"),
    ],
)
def test_what_cannot_be_collected_is_named(env, options, error, message):
    with pytest.raises(error, match=message):
        ja.envs.make_collector(env, **options)
