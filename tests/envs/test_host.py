"""The host loop on environments that misbehave, and on Gymnasium's sharp edges."""

from collections import OrderedDict
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja
from jaxagents.envs.base import BaseCollector, CollectorState
from jaxagents.envs.outcome import steps_from
from tests.envs import ways
from tests.envs.test_suites import assert_cartpole_physics, random_policy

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


def run(env, rows=8, way="eager", **options):
    collector = ja.envs.make_collector(env, **options)
    return jax.device_get(ways.collect(way, collector, collector.init(KEY), zeros, None, rows)[2])


@pytest.mark.parametrize("mode", ["list", *MODES, *(f"{mode} as lists" for mode in MODES[:2])])
def test_a_reset_reaches_neither_the_final_observation_nor_the_final_info(mode):
    env = [Clock()] if mode == "list" else Sync([Clock], autoreset_mode=mode.split()[0])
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
        ("CartPole-v1", {}, TypeError, r"Brax.*PettingZoo.*found str.*ja\.envs\.Env"),
        ([], {}, TypeError, "found list"),
        ([Clock()] * 2, {}, ValueError, "one twice"),
        ([Clock(), gymnasium.make("CartPole-v1")], {}, ValueError, r"env\[1\]'s observation_spec"),
        (Clock(), {"num_envs": 4}, ValueError, "num_envs: expected None or 1"),
        (Clock(), {"max_steps": 4}, TypeError, "max_episode_steps.*found max_steps"),
        (Clock(), {"env_params_axes": 0}, ValueError, "env_params_axes"),
        (Sync([Clock]), {"action_repeat": 2}, ValueError, "action_repeat.*vector.*list"),
        (Clock(), {"action_repeat": 0}, ValueError, "action_repeat: expected at least 1"),
        ([Clock(), Sync([Clock])], {}, TypeError, "found SyncVectorEnv.*alone"),
        (Sync([Clock]), {"max_episode_steps": 4}, ValueError, "Set it on the environment"),
    ],
)
def test_what_cannot_be_collected_is_named(env, options, error, message):
    with pytest.raises(error, match=message):
        ja.envs.make_collector(env, **options)


class Changed(Copying):
    """Its step number `at` gives `value` in place of the result with this index."""

    def __init__(self, index, value, at=2):
        super().__init__()
        self.change = index, value, at

    def step(self, action):
        result, (index, value, at) = list(super().step(action)), self.change
        if self.t[0] == at:
            result[index] = value
        return tuple(result)


def cartpoles(**options):
    return [gymnasium.make("CartPole-v1", **options) for _ in range(3)]


def coin(state, timestep, key):
    return state, jax.random.randint(key, timestep.valid.shape, 0, 2), timestep.previous_reward


def lane_seed(lane):
    return int(jax.random.randint(jax.random.split(KEY)[1], (), 0, 2**30, jnp.int32)) + lane


@pytest.mark.parametrize("mode", ["native", *MODES])
def test_gymnasium_cartpole(mode, x64):
    options = {"vectorization_mode": "sync", "vector_kwargs": {"autoreset_mode": mode}}
    env = gymnasium.make_vec(
        "CartPole-v1", 4, max_episode_steps=20, **({} if mode == "native" else options)
    )
    collector = ja.envs.GymnasiumCollector(env)
    old = collector.init(KEY)
    assert_cartpole_physics(collector.collect(old, random_policy(collector), None, 100)[2])
    with pytest.raises(ValueError, match="moved on"):
        collector.collect(old, random_policy(collector), None, 1)
    with pytest.raises(TypeError, match="host only"):
        jax.jit(collector.init)(KEY)


def test_same_step_mode_keeps_the_info_of_vector_wrappers():
    env = gymnasium.make_vec("CartPole-v1", 2, "sync", {"autoreset_mode": "SameStep"})
    collector = ja.envs.GymnasiumCollector(
        wrappers.RecordEpisodeStatistics(env),
        info_fn=lambda info: "episode" in info,
    )
    steps = collector.collect(collector.init(KEY), random_policy(collector), None, 60)[2]
    assert steps.terminated.any()
    np.testing.assert_array_equal(steps.info, steps.terminated)


def test_it_has_the_types_of_every_collector():
    collector = ja.envs.make_collector(Clock())
    state = collector.init(KEY)
    assert isinstance(collector, BaseCollector) and isinstance(state, CollectorState)
    assert state.env_state is None and state.env_params is None
    collector.collect(jax.tree.map(lambda x: x, state.replace(env_params=None)), zeros, None, 1)
    with pytest.raises(ValueError, match="env_params: expected None"):
        state.replace(env_params=1.0)
    assert collector.evaluate(KEY, zeros, None, max_steps=9, num_envs=1).valid.all()
    with pytest.raises(ValueError, match="num_envs: expected None or 1"):
        collector.evaluate(KEY, zeros, None, max_steps=9, num_envs=2)


@pytest.mark.parametrize("limit", [2**31, 10**30])
def test_limits_may_be_of_any_size(limit):
    collector = ja.envs.make_collector(Clock(), max_episode_steps=limit)
    assert collector.evaluate(KEY, zeros, None, max_steps=limit).lengths.tolist() == [[3]]


def test_a_recording_is_each_lanes_first_episode(x64):
    envs = cartpoles()
    collector = ja.envs.make_collector(envs)

    def view(env):
        assert any(env is own for own in envs)
        return {"pose": np.asarray(env.unwrapped.state)}

    steps = jax.device_get(collector.record(KEY, coin, None, view, max_steps=80))
    assert steps.shape == (80, 3)
    lengths = collector.evaluate(KEY, coin, None, max_steps=80).lengths[0].tolist()
    assert len(set(lengths)) > 1
    for lane, (twin, length) in enumerate(zip(cartpoles(), lengths, strict=True)):
        poses = [twin.reset(seed=lane_seed(lane))[0]]
        poses += [twin.step(action)[0] for action in steps.action[:length, lane]]
        np.testing.assert_allclose(steps.observation["pose"][:length, lane], poses[:-1], 1e-6)
        np.testing.assert_allclose(steps.next_observation["pose"][:length, lane], poses[1:], 1e-6)
        assert steps.valid[:, lane].tolist() == [row < length for row in range(80)]
        assert np.flatnonzero(steps.terminated[:, lane]).tolist() == [length - 1]
    assert not any(leaf[~steps.valid].any() for leaf in jax.tree.leaves(steps))


def test_a_recording_copies_its_views_and_stops_when_it_can():
    envs = [Clock(2), Clock(5)]
    collector = ja.envs.make_collector(envs, info_fn=lambda info: info["t"])
    steps = collector.record(KEY, zeros, None, lambda env: env.t, max_steps=4)
    assert steps.next_observation[..., 0].T.tolist() == [[1, 2, 0, 0], [1, 2, 3, 4]]
    assert steps.info.T.tolist() == [[1, 2, 0, 0], [1, 2, 3, 4]]
    assert not (steps.terminated | steps.truncated)[:, 1].any()
    collector.record(KEY, zeros, None, lambda env: env.t, max_steps=100)
    assert envs[0].t[0] == 5 % 2


@pytest.mark.parametrize(
    ("env", "view", "error", "message"),
    [
        (Sync([Clock]), lambda env: 0, ValueError, "record.*a vector.*list"),
        (Clock(), lambda env: None, TypeError, "view.*render_mode"),
        (Clock(), lambda env: np.zeros(env.t[0]), ValueError, r"view\(env\)"),
    ],
)
def test_what_cannot_be_recorded_is_named(env, view, error, message):
    with pytest.raises(error, match=message):
        ja.envs.make_collector(env).record(KEY, zeros, None, view, max_steps=4)


def test_a_repeat_is_the_plain_loop():
    collector = ja.envs.make_collector(cartpoles(), action_repeat=3, max_episode_steps=4)
    steps = jax.device_get(collector.collect(collector.init(KEY), coin, None, 30)[2])
    assert steps.truncated.any() and (steps.reward < 3).any()
    for lane, twin in enumerate(cartpoles()):
        twin.reset(seed=lane_seed(lane))
        age = 0
        for row in range(30):
            total, fell, age = 0, False, age + 1
            while total < 3 and not fell:
                seen, reward, fell, _, _ = twin.step(steps.action[row, lane])
                total += reward
            np.testing.assert_array_equal(steps.next_observation[row, lane], seen)
            found = (x[row, lane] for x in (steps.reward, steps.terminated, steps.truncated))
            assert tuple(found) == (total, fell, age == 4)
            if fell or age == 4:
                age, _ = 0, twin.reset()


class TwoAims(Copying):
    """Refills one array with its rewards."""

    reward_space = gymnasium.spaces.Box(-9, 9, (2,))

    def reset(self, seed=None, options=None):
        vars(self).setdefault("rewards", np.zeros(2))[:] = 0
        return super().reset()

    def step(self, action):
        observation, _, *rest = super().step(action)
        self.rewards[:] = self.t[0], -1
        return observation, self.rewards, *rest


def test_a_reward_may_have_an_axis():
    collector = ja.envs.make_collector([gymnasium.Wrapper(TwoAims()) for _ in range(2)])
    assert collector.steps_spec(collector.init(KEY), zeros, None).reward.shape == (1, 2, 2)
    assert collector.evaluate(KEY, zeros, None, max_steps=3).returns.tolist() == [[[6, -3]] * 2]
    assert run(TwoAims(), 2, action_repeat=2).reward[:, 0].tolist() == [[3, -2], [3, -1]]
    summed = gymnasium.wrappers.TransformReward(TwoAims(), np.sum)
    assert run(summed, 3).reward[:, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ((0, {"t": np.zeros(2, np.uint8)}), r"observation\['t'\].*\(1,\), \(2,\)"),
        ((0, {"u": 0}), r"observation\['t'\]: expected a value"),
        ((1, np.ones(2)), "reward: expected one shape"),
        ((2, float("nan")), "terminated: expected booleans"),
        ((3, 0.3), "truncated: expected booleans"),
        ((2, np.zeros(2, bool)), "terminated: expected one flag"),
        ((4, {}), r"info_fn.*no 't'.*info\.get\('t'"),
    ],
)
@pytest.mark.parametrize("way", ways.WAYS[:2])
def test_one_lanes_wrong_result_is_named(change, message, way):
    with pytest.raises(ways.error(way), match=message):
        run([Copying(), Changed(*change)], way=way, info_fn=lambda info: info["t"])


@pytest.mark.parametrize(
    ("index", "value", "message"),
    [(1, 1.0, r"reward: expected shape \(2,\)"), (2, np.True_, "terminated: expected one flag")],
)
def test_one_result_for_all_lanes_is_not_spread_over_them(index, value, message):
    class Lumping(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            results = list(self.env.step(actions))
            if results[0]["t"][0] == 2:
                results[index] = value
            return tuple(results)

    with pytest.raises(ValueError, match=message):
        run(Lumping(Sync([Copying] * 2)))


@pytest.mark.parametrize("way", ways.WAYS[:2])
def test_no_filler_follows_an_end_that_only_a_wrapper_makes(way):
    class LosesALife(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            seen, reward, terminated, *rest = self.env.step(actions)
            return seen, reward, terminated | (seen["t"][:, 0] == 1), *rest

    steps = run(LosesALife(Sync([Copying])), 5, way)
    assert steps.valid[:, 0].tolist() == [1, 1, 1, 0, 1]
    assert steps.terminated[:, 0].tolist() == [1, 0, 1, 0, 1]
    assert steps.is_first[:, 0].tolist() == [1, 1, 0, 0, 1]


@pytest.mark.parametrize("way", ways.WAYS[:2])
def test_filler_holds_no_result(way):
    def from_one(env):
        shifted = lambda seen: {"t": seen["t"] + 1}  # noqa: E731
        return gymnasium.wrappers.TransformObservation(env, shifted, None)

    steps = run(Sync([lambda: from_one(Copying())]), 5, way, info_fn=lambda info: info["t"])
    assert steps.valid[:, 0].tolist() == [1, 1, 1, 0, 1]
    assert steps.next_observation["t"].ravel().tolist() == [2, 3, 4, 0, 2]
    assert steps.info[:, 0].tolist() == [1, 2, 3, 0, 1]


def test_a_row_that_was_forecast_as_filler_but_is_real_starts_an_episode():
    """ALE's forecast can be wrong either way. Lane 1 is in mid-episode."""
    never = np.zeros((2, 2), bool)
    start = ja.envs.TimeStep(None, never[0], np.array([False, True]), None, np.zeros(2), None)
    rows = {"reward": np.zeros((2, 2)), "terminated": never, "truncated": never, "valid": ~never}
    assert steps_from(start, rows).is_first.tolist() == [[True, False], [False, False]]


def test_each_repeated_step_gets_the_action_as_it_was_chosen():
    class Spending(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Box(-9, 9, (1,))

        def reset(self, seed=None, options=None):
            return np.zeros(1, np.float32), {}

        def step(self, action):
            reward = float(action[0])
            action[:] = 0
            return np.zeros(1, np.float32), reward, False, False, {}

    collector = ja.envs.make_collector(Spending(), action_repeat=3)
    steps = collector.collect(
        collector.init(KEY), lambda *_: (None, jnp.ones((1, 1)), None), None, 1
    )
    assert steps[2].reward.item() == 3


def test_what_is_wrong_from_the_first_step_is_named():
    with pytest.raises(ValueError, match=r"reward.*reward_space"):
        run(Changed(1, np.ones(2), at=1))
    with pytest.raises(ValueError, match=r"info_fn.*'won'"):
        run(Changed(4, {"won": True}, at=3), info_fn=lambda info: info["won"])
    assert run(Changed(2, 1.0), 2).terminated[:, 0].tolist() == [False, True]


@pytest.mark.parametrize("mode", MODES)
def test_a_float_in_the_info_survives_another_lanes_int(mode):
    lanes = [partial(Changed, 4, {"in": {"t": t}}, 3) for t in (1, 0.5)]
    env = Sync(lanes, autoreset_mode=mode)
    steps = run(env, 3, info_fn=lambda info: float(info.get("in", info)["t"]))
    assert steps.info[2].tolist() == [1, 0.5]
    assert "_add_info" not in vars(env)


class Shifted(gymnasium.vector.VectorWrapper):
    def __init__(self, env, by, finals):
        super().__init__(env)
        self.by, self.finals = by, finals

    def step(self, actions):
        observation, *rest, info = self.env.step(actions)
        if self.finals and "final_obs" in info:
            info["final_obs"][0] = {"t": info["final_obs"][0]["t"] + self.by}
        return {"t": observation["t"] + self.by}, *rest, info


def test_a_same_step_wrapper_must_change_the_final_observation_too():
    def wrapped(*options):
        return Shifted(Sync([Copying], autoreset_mode="SameStep"), *options)

    assert run(wrapped(0, False), 3).next_observation["t"].ravel().tolist() == [1, 2, 3]
    assert run(wrapped(9, True), 3).next_observation["t"].ravel().tolist() == [10, 11, 12]
    with pytest.raises(ValueError, match=r"final_obs.*found Shifted"):
        run(wrapped(9, False))


class Restarting(Copying):
    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        if terminated:
            observation, info = self.reset()[0], {"final_observation": observation}
        return observation, reward, terminated, truncated, info


def test_a_lane_that_resets_by_itself_gives_its_final_observation_or_is_refused():
    limited = gymnasium.wrappers.TimeLimit(Restarting(), 9)
    assert run(limited, 4).next_observation["t"].ravel().tolist() == [1, 2, 3, 1]
    with pytest.raises(ValueError, match="found TransformObservation"):
        run(gymnasium.wrappers.TransformObservation(Restarting(), dict, None))
    with pytest.raises(ValueError, match=r"record.*one that resets"):
        ja.envs.make_collector(Restarting()).record(KEY, zeros, None, lambda _: 0, max_steps=4)
    for mode in MODES:
        with pytest.raises(ValueError, match=r"final.observation.*list"):
            run(Sync([Restarting], autoreset_mode=mode))


def test_the_mode_that_all_vectors_share_is_not_believed(monkeypatch):
    monkeypatch.setitem(gymnasium.vector.VectorEnv.metadata, "autoreset_mode", "NextStep")
    env = Sync([Clock])
    del env.metadata, env.autoreset_mode
    with pytest.raises(ValueError, match=r"an auto-reset mode.*unwrapped\.autoreset_mode"):
        ja.envs.make_collector(env)


class Failing(Clock):
    def step(self, action):
        raise RuntimeError("Out of order")


@pytest.mark.slow
def test_after_a_worker_fails_init_asks_for_a_new_vector():
    env = gymnasium.vector.AsyncVectorEnv([Failing], context="spawn")
    with pytest.raises(RuntimeError, match="Out of order"):
        run(env)
    with pytest.raises(ValueError, match=r"running workers.*make a new one"):
        run(env)
    env.close(terminate=True)


def test_dm_env_repeats_and_has_rewards_with_an_axis():
    dm_env = pytest.importorskip("dm_env")

    class Fading(dm_env.Environment):
        observation_spec = action_spec = staticmethod(lambda: dm_env.specs.Array((), np.int32))
        reward_spec = staticmethod(lambda: dm_env.specs.Array((2,), float))

        def reset(self):
            self.t = 0
            return dm_env.restart(0)

        def step(self, action):
            self.t += 1
            kind = dm_env.StepType.LAST if self.t == 3 else dm_env.StepType.MID
            return dm_env.TimeStep(kind, np.array([1, self.t]), np.full(2, 0.5), self.t)

    with pytest.warns(UserWarning, match="discount"):
        steps = run(Fading(), 2, action_repeat=2, info_fn=lambda info: info["discount"])
    assert steps.reward[:, 0].tolist() == [[2, 3], [1, 3]]
    assert steps.info[:, 0].tolist() == [0.25, 0.5]
    assert steps.truncated[:, 0].tolist() == [False, True]
