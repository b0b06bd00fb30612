"""What a host environment gives is checked and copied, be it single, a vector or a simulator."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja
from tests.envs.ways import WAYS, collect

gymnasium = pytest.importorskip("gymnasium")
spaces, vector, Mode = gymnasium.spaces, gymnasium.vector, gymnasium.vector.AutoresetMode
KEY, LIMITS = jax.random.key(0), np.array([2, 3, 4])
PLACES = [[1, 2, 1, 2, 1], [1, 2, 3, 1, 2], [1, 2, 3, 4, 1]]  # Each lane's successors.


def played(env, rows=5, way="eager", action=0, **options):
    collector = ja.envs.make_collector(env, **options)
    zeros = ja.specs.zero_spec_nest(collector.action_spec, (collector.num_envs,))

    def policy(count, timestep, key):
        return count + 1, jax.tree.map(lambda x: jnp.where(count == 0, action, x), zeros), None

    return collect(way, collector, collector.init(KEY), policy, 0, rows)[2]


def by_lane(x):
    return np.asarray(x).reshape(len(x), -1).T.tolist()


class Simulator:
    """Laid out as Isaac Lab is. It takes tensors, fills its own again, and keeps one info dict."""

    num_envs = 3
    single_observation_space = spaces.Dict(policy=spaces.Box(0, 9, (1,)))
    single_action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, key="final_obs", dtype="float32"):
        self.torch = torch = pytest.importorskip("torch")
        self.place, self.reward = torch.zeros(3, 1, dtype=getattr(torch, dtype)), torch.zeros(3)
        self.fell, self.late = torch.zeros(2, 3, dtype=bool)
        self.key, self.extras = key, {"log": {"level": torch.tensor(0.5)}, "place": self.place}

    def reset(self, *, seed=None, options=None):
        self.place[:] = 0
        return {"policy": self.place}, self.extras

    def step(self, action):
        self.place += 1 + action.to("cpu")
        self.late[:] = self.place[:, 0] == self.torch.tensor(LIMITS)
        self.reward[:] = 10 * self.late
        if self.late.any():
            self.restart()
        return {"policy": self.place}, self.reward, self.fell, self.late, self.extras

    def restart(self):
        self.extras[self.key] = {"policy": self.place.clone().requires_grad_()}
        self.place[self.late] = 0


class AsAnEnv(Simulator, gymnasium.Env):
    metadata = {"autoreset_mode": Mode.SAME_STEP}  # noqa: RUF012


class LikeManiSkill(Simulator, vector.VectorEnv):
    """A vector that takes NumPy's arrays too, and gives the last info with all lanes."""

    metadata = {"autoreset_mode": Mode.SAME_STEP}  # noqa: RUF012

    def step(self, action):
        self.extras = {"place": self.place}
        return super().step(self.torch.from_numpy(action))

    def restart(self):
        self.extras |= {"final_info": {"place": self.place.clone()}, "_final_info": self.late}
        super().restart()


Space = dataclasses.make_dataclass("Space", [], namespace={"__module__": "mjlab.utils.spaces"})
Box = dataclasses.make_dataclass("Box", ["shape", "dtype", "low", "high"], bases=(Space,))
Dict = dataclasses.make_dataclass("Dict", ["spaces"], bases=(Space,))
Space.__module__ = "mjlab.utils.spaces"


class LikeMjlab(Simulator):
    """It has spaces of its own, and is reset by its lanes' numbers."""

    single_action_space = Box((1,), "float32", -np.inf, np.inf)
    single_observation_space = Dict({"policy": single_action_space})
    cfg = types.SimpleNamespace(auto_reset=False)

    def reset(self, *, seed=None, env_ids=None, options=None):
        lanes = slice(None) if env_ids is None else env_ids.long()
        self.place[lanes] = self.reward[lanes] = 0
        self.late[lanes] = False
        return {"policy": self.place}, self.extras

    def restart(self): ...


@pytest.mark.parametrize("way", WAYS[:2])
@pytest.mark.parametrize(
    "make",
    [
        Simulator,
        lambda: Simulator("terminal_observation", "bfloat16"),
        lambda: gymnasium.wrappers.OrderEnforcing(AsAnEnv()),
        lambda: LikeManiSkill("final_observation"),
        LikeMjlab,
    ],
    ids=["no base class", "bfloat16", "wrapped Env", "ManiSkill", "mjlab"],
)
def test_a_simulator_that_batches_itself_is_a_vector(make, way):
    steps = played(make(), way=way)
    late = np.equal(PLACES, LIMITS[:, None])
    assert by_lane(steps.next_observation["policy"]) == PLACES
    assert by_lane(steps.observation["policy"] + 1) == PLACES
    assert by_lane(steps.truncated) == late.tolist() == by_lane(steps.reward == 10)


@pytest.mark.parametrize("make", [LikeManiSkill, LikeMjlab])
def test_an_ending_steps_info_is_its_own(make):
    assert by_lane(played(make(), info_fn=lambda info: info["place"]).info) == PLACES


def test_an_info_without_lanes_belongs_to_each():
    assert (played(Simulator(), info_fn=lambda info: info["log"]["level"]).info == 0.5).all()


def test_a_simulator_without_a_final_observation_is_told_its_setting():
    with pytest.raises(ValueError, match=r"final observation.*compute_final_obs"):
        played(Simulator("unknown"))


class Walks(vector.VectorEnv):
    num_envs, single_action_space = 3, spaces.Discrete(2)
    single_observation_space = spaces.Tuple([spaces.Discrete(9), spaces.Box(0, 9, (3,))])

    def __init__(self, mode, lay_out=None, heeds_mask=True):
        self.autoreset_mode, self.lay_out, self.heeds_mask = mode, lay_out, heeds_mask
        self.metadata, self.place = {"autoreset_mode": mode}, np.zeros(3, int)

    def seen(self):
        return self.place.copy(), self.np_random.random((3, 3), np.float32)  # With new noise.

    def reset(self, *, seed=None, options=None):
        self.place[options["reset_mask"] if options and self.heeds_mask else ...] = 0
        return self.seen(), {7: "not for a lane"}

    def step(self, action):
        self.place += 1
        late, info = self.place == LIMITS, {}
        if self.lay_out and late.any():
            info = self.lay_out(self.seen(), late)
            self.place[late] = 0
        return self.seen(), np.ones(3), np.zeros(3, bool), late, info


@pytest.mark.parametrize(
    "lay_out",
    [
        lambda final, late: {"final_obs": final},
        lambda final, late: {"final_observation": final, "_final_observation": late},
        lambda final, late: {"terminal_observation": list(zip(*final, strict=True))},
        lambda final, late: [{"final_obs": x} for x in zip(*final, strict=True)],
    ],
)
def test_a_final_observation_is_found_under_any_key_and_in_any_layout(lay_out):
    assert by_lane(played(Walks(Mode.SAME_STEP, lay_out)).next_observation[0]) == PLACES


@pytest.mark.parametrize("wrap", [lambda x: x, gymnasium.wrappers.vector.RecordEpisodeStatistics])
def test_a_vector_must_heed_the_reset_mask_but_may_draw_its_noise_anew(wrap):
    assert by_lane(played(wrap(Walks(Mode.DISABLED))).next_observation[0]) == PLACES
    with pytest.raises(ValueError, match="reset_mask"):
        played(wrap(Walks(Mode.DISABLED, heeds_mask=False)))


class Walk(gymnasium.Env):
    """It fills one array again. An action of 1 is a fall, at which it resets by itself."""

    metadata = {}  # noqa: RUF012
    observation_space, action_space = spaces.Box(0, 9, (1,)), spaces.Discrete(2)

    def __init__(self):
        self.place, self.info = np.zeros(1, np.float32), {}

    def reset(self, *, seed=None, options=None):
        self.place[:] = 0
        return self.place, self.info

    def step(self, falls):
        self.place += 1
        if falls:
            self.info["final_obs"], self.place[:] = [9], 0
        return self.place, 1.0, bool(falls), False, self.info


@pytest.mark.parametrize("by_wrapper", [False, True])
def test_an_earlier_episodes_final_observation_is_not_a_time_limits(by_wrapper):
    env = gymnasium.wrappers.TimeLimit(Walk(), 3) if by_wrapper else Walk()
    steps = played(env, 4, action=1, max_episode_steps=None if by_wrapper else 3)
    assert by_lane(steps.next_observation) == [[9, 1, 2, 3]]


def test_only_an_environments_own_word_that_it_resets_needs_a_final_observation():
    class Resets(Walk):
        metadata = {"autoreset_mode": Mode.SAME_STEP}  # noqa: RUF012

    with pytest.raises(ValueError, match="the final observation"):
        played(gymnasium.wrappers.TimeLimit(Resets(), 2))
    vector.SyncVectorEnv([Walk], autoreset_mode=Mode.SAME_STEP)  # It may mark the lanes' class.
    assert by_lane(played(gymnasium.wrappers.TimeLimit(Walk(), 2)).next_observation) == PLACES[:1]


def test_a_tensor_that_the_reset_clears_is_copied_first():
    torch = pytest.importorskip("torch")

    class Pays(Walk):
        reward = torch.zeros(())

        def reset(self, **options):
            self.reward.zero_()
            return super().reset()[0], {"paid": self.reward}

        def step(self, action):
            self.reward += 1
            return super().step(action)[0], self.reward, self.reward == 2, 0, {"paid": self.reward}

    steps = played(Pays(), info_fn=lambda info: info["paid"].double())
    assert by_lane(steps.reward) == by_lane(steps.info) == PLACES[:1]


class NeverFalls(Walk):
    action_space = spaces.Discrete(1)


@pytest.mark.slow
def test_workers_that_would_send_a_refilled_final_observation_are_refused():
    env = vector.AsyncVectorEnv([NeverFalls], context="spawn", autoreset_mode=Mode.SAME_STEP)
    try:
        with pytest.raises(ValueError, match=r"final observations.*Return copies"):
            ja.envs.make_collector(env)
    finally:
        env.close(terminate=True)


def changed(cls, **members):
    return type(cls.__name__, (cls,), members)


class VecEnv:
    __module__ = "stable_baselines3.common.vec_env"


def sharing_one():
    env = Walk()
    return vector.SyncVectorEnv([lambda: env] * 2)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (changed(Walk, reset=lambda *_, **__: np.zeros(2)), r"env.reset: .*\(observation, info\)"),
        (changed(Walk, reset=lambda *_, **__: (0, 1)), r"env.reset: .*found \(int, int\)"),
        (changed(Walk, step=lambda *_: (0, 1.0, False, {})), r"env.step: .*truncated"),
        (lambda: changed(Walks, step=lambda *_: None)(Mode.NEXT_STEP), "env.step: .*NoneType"),
        (lambda: changed(Walks, single_action_space=None)(Mode.NEXT_STEP), "single_action_space"),
        (sharing_one, "separate environments"),
        (VecEnv, "Pass a list"),
    ],
)
def test_what_breaks_the_protocol_is_refused_by_name(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        played(make())


def test_a_camera_of_dm_controls_is_refused_under_a_trace_alone():
    frame = np.ones((4, 4, 3), np.uint8)
    members = {"physics": None, "observation_space": spaces.Box(0, 255, frame.shape, np.uint8)}
    members |= {"reset": lambda *_, **__: (frame, {}), "step": lambda *_: (frame, 0, 0, 0, {})}
    assert played(changed(Walk, **members)()).observation.all()
    with pytest.raises(ValueError, match=r"camera.*outside jit"):
        played(changed(Walk, **members)(), way="in place")
