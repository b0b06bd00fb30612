"""What is particular to ALE, EnvPool, dm_control, PettingZoo and the JAX suites' host wrappers."""

import enum
import operator
import os
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja
from tests.envs import ways
from tests.envs.test_suites import random_policy

pytestmark = [pytest.mark.suites, pytest.mark.lenient]
gymnasium = pytest.importorskip("gymnasium")
spaces, KEY, need = gymnasium.spaces, jax.random.key(0), pytest.importorskip
SEED = int(jax.random.randint(jax.random.split(KEY)[1], (), 0, 2**30))
os.environ.setdefault("MUJOCO_GL", "disable")


def run(env, rows, policy=None, calls=1, way="eager", **options):
    collector = ja.envs.make_collector(env, **options)
    action = ja.specs.zero_spec_nest(collector.action_spec, (collector.num_envs,))
    policy = policy or (lambda *_: (None, action, None))
    state, parts = collector.init(KEY), []
    collect = ways.compiled(
        way, lambda state: collector.collect(state, policy, None, rows // calls)
    )
    for _ in range(calls):
        state, _, steps = collect(state)
        parts.append(jax.device_get(steps))
    return jax.tree.map(lambda *x: np.concatenate(x), *parts)


def breakout(**options):
    return need("ale_py.vector_env").AtariVectorEnv("breakout", 2, stack_num=1, **options)


def fire(_, timestep, key):
    return None, jnp.ones(2, int), (timestep.is_first, timestep.valid)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize(
    "options",
    [{}, {"life_loss_info": True}, {"episodic_life": True}, {"max_num_frames_per_episode": 130}],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*lives to spare")
def test_ale_gives_the_real_steps_of_its_own_loop(mode, options):
    env = breakout(autoreset_mode=mode, **options)
    steps = run(env, 150, fire, 150 if options else 1, info_fn=lambda info: info["lives"])
    traced = breakout(autoreset_mode=mode, **options)
    traced = run(traced, 150, fire, 3, "in place", info_fn=lambda info: info["lives"])
    chex.assert_trees_all_equal(traced, steps)
    frames = run(env, 150, fire, info_fn=lambda info: info["episode_frame_number"]).info
    twin = breakout(**options)  # In next-step mode, which shows every last frame and info.
    rows = [(None, None, False, False, twin.reset(seed=SEED)[1])]
    rows += [twin.step(np.ones(2, int)) for _ in range(170)]
    for lane in range(2):
        clock = [row[4]["episode_frame_number"][lane] for row in rows]
        real = [row for row, a, b in zip(rows[1:], clock, clock[1:], strict=False) if b > a]
        own = jax.tree.map(lambda x, i=lane: x[steps.valid[:, i], i], (steps, frames))
        (own, own_frames), real = own, real[: len(own[1])]
        for index, found in enumerate([own.next_observation, own.reward, own.terminated]):
            np.testing.assert_array_equal(found, [row[index][lane] for row in real])
        for name, found in {"lives": own.info, "episode_frame_number": own_frames}.items():
            np.testing.assert_array_equal(found, [row[4][name][lane] for row in real])
        ended = own.terminated | own.truncated
        assert ended.any() and own.is_first.tolist() == [True, *ended[:-1]]
        assert own.extras[0].tolist() == own.is_first.tolist() and own.extras[1].all()
    # Only the first life that each lane loses under episodic_life is a surprise to the policy.
    assert (steps.extras[1] != steps.valid).sum() <= 2 * ("episodic_life" in options)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_an_end_that_a_wrapper_adds_to_ale_costs_no_step(mode):
    class Cut(gymnasium.vector.VectorWrapper):
        def step(self, actions):
            seen, reward, terminated, truncated, info = self.env.step(actions)
            return seen, reward, terminated | (info["lives"] == 4), truncated, info

    plain, cut = (run(wrap(breakout(autoreset_mode=mode)), 60, fire) for wrap in (lambda x: x, Cut))
    assert cut.terminated.any() and cut.valid.all()
    np.testing.assert_array_equal(cut.is_first[1:], cut.terminated[:-1])
    np.testing.assert_array_equal(cut.next_observation, plain.next_observation)


def test_ale_warns_where_the_last_lives_cannot_be_told():
    with pytest.warns(UserWarning, match="lives to spare.*NextStep"):
        run(breakout(autoreset_mode="SameStep", episodic_life=True), 40, fire, info_fn=len)


def pool(name="CartPole-v1", kind="gymnasium", **options):
    return need("envpool").make(name, kind, num_envs=2, **options)


def gymnax_cartpole():
    return need("gymnax").make("CartPole-v1")[0]


def brax_for_dm_env():
    env = need("brax.envs").get_environment("inverted_pendulum")
    return need("brax.envs.wrappers.dm_env").DmEnvWrapper(env)


def jumanji(*wrappers):
    env = need("jumanji").make("Snake-v1", time_limit=3)
    for name in wrappers:
        env = getattr(need("jumanji.wrappers"), name)(env)
    return env


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pool(kind="dm"), "make_gymnasium"),
        (lambda: pool("KuhnPoker-v1"), "one player a lane, found 2"),
        (lambda: pool(batch_size=1), "batch_size"),
        (lambda: breakout(batch_size=1), "batch_size"),
        (lambda: gymnasium.make_vec("phys2d/CartPole-v1", 2), "freezes.*list"),
        (lambda: need("gymnax.wrappers").GymnaxToVectorGymWrapper(gymnax_cartpole()), "itself"),
        (brax_for_dm_env, "DmEnvWrapper.*itself"),
        (lambda: jumanji("JumanjiToDMEnvWrapper"), "JumanjiToDMEnvWrapper.*itself"),
        (lambda: jumanji("AutoResetWrapper", "JumanjiToGymWrapper"), "AutoResetWrapper.*itself"),
    ],
)
def test_what_would_go_wrong_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ja.envs.make_collector(make())


def test_through_gymnaxs_wrapper_the_pole_is_seen_to_fall():
    steps = run(need("gymnax.wrappers").GymnaxToGymWrapper(gymnax_cartpole()), 25)
    assert steps.terminated.any()
    fallen = abs(steps.next_observation[..., 2]) > np.radians(12)
    np.testing.assert_array_equal(fallen, steps.terminated)


def test_jumanjis_wrappers_may_share_a_game():
    game, wrap = jumanji(), need("jumanji.wrappers").JumanjiToGymWrapper
    steps = run([wrap(game), wrap(game)], 4)
    assert (steps.next_observation["step_count"] == steps.observation["step_count"] + 1).all()


@pytest.mark.parametrize("kind", ["wrapped", "composer"])
def test_the_key_seeds_dm_control(kind):
    def make(seed):
        if kind == "composer":
            return need("dm_control.manipulation").load("reach_site_features", seed)
        env = need("dm_control.suite").load("cartpole", "swingup", {"random": seed})
        return need("dm_control.suite.wrappers.action_scale").Wrapper(env, -2.0, 2.0)

    found = ja.envs.make_collector([make(0), make(0)]).init(KEY).timestep.observation
    for name, due in make(SEED + 1).reset().observation.items():
        np.testing.assert_allclose(found[name][1], due, 1e-5, 1e-6)


def game(actions, masks=None, beside=(), stays=None, flag=bool):
    """Agent `a` is there from time `stays[a][0]` until `stays[a][1]`. At time 4 it is cut short."""
    masks, stays = masks or {}, dict.fromkeys(actions, (0, 9)) | (stays or {})

    class Game(need("pettingzoo").ParallelEnv):
        possible_agents, action_space = tuple(actions), staticmethod(actions.get)

        def observation_space(self, agent):
            both = spaces.Dict(observation=spaces.Discrete(9), action_mask=spaces.MultiBinary(2))
            return both if agent in beside else spaces.Discrete(9)

        def tell(self, agents):
            infos = {a: {"action_mask": masks[a]} if a in masks else {} for a in agents}
            seen = dict.fromkeys(agents, self.t)
            for agent in set(agents) & set(beside):
                seen[agent] = {"observation": self.t} | infos.pop(agent)
            return seen, infos

        def reset(self, seed=None, options=None):
            self.t, self.agents = 0, [a for a in actions if not stays[a][0]]
            return self.tell(self.agents)

        def step(self, chosen):
            assert chosen.keys() == set(self.agents)
            self.t += 1
            here = [a for a in actions if stays[a][0] <= self.t <= stays[a][1]]
            dead = {a: flag(self.t == stays[a][1]) for a in here}
            self.agents = [a for a in here if not dead[a] and self.t < 4]
            seen, infos = self.tell(here)
            return seen, dict.fromkeys(chosen, 1), dead, dict.fromkeys(here, self.t == 4), infos

    return Game()


TWO, THREE, Side = spaces.Discrete(2), spaces.Discrete(3), enum.Enum("Side", "LEFT RIGHT")


@pytest.mark.parametrize("ids", [(1, 0), (0, "a"), ((0, 1), (0, 0)), tuple(Side)], ids=str)
@pytest.mark.parametrize("second", [TWO, THREE], ids=["alike", "unlike"])
def test_agents_may_have_any_ids(ids, second):
    env = game(dict(zip(ids, (TWO, second), strict=True)), stays={ids[0]: (0, 1)})
    assert run(env, 5).reward[:, 0].tolist() == [[1, 1], [0, 1], [0, 1], [0, 1], [1, 1]]


@pytest.mark.parametrize("beside", ["", "a"])
def test_an_agent_without_a_mask_may_do_anything_and_a_survivor_keeps_its_own(beside):
    steps = run(game({"a": TWO, "b": TWO}, {"a": np.int8([0, 1])}, beside), 4)
    assert steps.truncated[3, 0]
    for seen in (steps.observation, steps.next_observation):
        assert seen["action_mask"][:, 0].tolist() == [[[False, True], [True, True]]] * 4


def test_a_compound_action_keeps_its_mask():
    pair = spaces.MultiDiscrete([2, 3])
    actions = {"a": pair, "b": spaces.Dict(move=THREE, aim=spaces.Box(0, 1)), "c": pair}
    actions["d"] = spaces.Tuple([TWO, spaces.MultiDiscrete([1, 2])])
    masks = {"a": ([1, 0], [0, 1, 1]), "b": {"move": np.int8([0, 0, 1]), "aim": None}}
    found = run(game(actions, masks), 1).observation["action_mask"]
    assert jax.tree.map(lambda x: x[0, 0].tolist(), found) == {
        "a": ([1, 0], [0, 1, 1]),
        "b": {"move": [0, 0, 1], "aim": None},
        "c": ([1, 1], [1, 1, 1]),
        "d": ([1, 1], ([1], [1, 1])),
    }


def test_a_repeat_goes_on_when_an_agent_leaves_and_stops_when_one_joins():
    env = game(dict.fromkeys("abc", TWO), stays={"a": (0, 1), "c": (3, 9)})
    steps = run(env, 3, action_repeat=2, info_fn=lambda info: info["terminated"])
    assert steps.reward[:, 0].tolist() == [[1, 2, 0], [0, 1, 0], [0, 1, 1]]
    assert steps.next_observation["observation"][:, 0].tolist() == [[1, 2, 0], [0, 3, 3], [0, 4, 4]]
    assert steps.info[:, 0].tolist() == [[1, 0, 0], [0, 0, 0], [0, 0, 0]]
    assert steps.truncated[:, 0].tolist() == [0, 0, 1]


def relay(mask_in):
    """Amy dies on step 2. Zed is cut short on step 3. Bob joins on step 3, and is cut on step 4."""

    class Relay(need("pettingzoo").ParallelEnv):
        possible_agents = ("zed", "amy", "bob")

        def observation_space(self, agent):
            time = spaces.Box(0, 99, ())
            both = spaces.Dict(observation=time, action_mask=spaces.MultiBinary(2))
            return both if mask_in == "observation" else time

        def action_space(self, agent):
            return spaces.Discrete(2)

        def tell(self, agents):
            mask, time = {"action_mask": np.int8([self.t % 2, 1 - self.t % 2])}, 10 + self.t
            seen = mask | {"observation": time} if mask_in == "observation" else time
            return dict.fromkeys(agents, seen), dict.fromkeys(
                agents, mask if mask_in == "info" else {}
            )

        def reset(self, seed=None, options=None):
            self.t, self.agents = 0, ["zed", "amy"]
            return self.tell(self.agents)

        def step(self, actions):
            assert actions == dict.fromkeys(self.agents, 1 - self.t % 2)
            self.t += 1
            here = self.agents + ["bob"] * (self.t == 3)
            dead = {a: (a, self.t) == ("amy", 2) for a in here}
            cut = {a: (a, self.t) in [("zed", 3), ("bob", 4)] for a in here}
            self.agents = [a for a in here if not (dead[a] or cut[a])]
            seen, infos = self.tell(here)
            return seen, {a: self.possible_agents.index(a) + 1 for a in actions}, dead, cut, infos

    return Relay()


@pytest.mark.parametrize("mask_in", ["observation", "info"])
def test_pettingzoo_agents_die_early_and_join_late(mask_in):
    collector = ja.envs.make_collector(relay(mask_in), info_fn=lambda info: info["truncated"])
    assert collector.agents == ("zed", "amy", "bob")
    policy = random_policy(collector)
    steps = jax.device_get(collector.collect(collector.init(KEY), policy, None, 5)[2][:, 0])
    now, then = steps.observation, steps.next_observation
    assert now["active"].tolist() == [[1, 1, 0], [1, 1, 0], [1, 0, 0], [0, 0, 1], [1, 1, 0]]
    assert then["active"][:4].tolist() == [[1, 1, 0], [1, 0, 0], [0, 0, 1], [0, 0, 1]]
    assert then["observation"][:4].tolist() == [[11, 11, 0], [12, 12, 0], [13, 0, 13], [0, 0, 14]]
    assert now["action_mask"][2].tolist() == [[0, 1], [1, 1], [1, 1]]
    np.testing.assert_array_equal(steps.reward, now["active"] * [1, 2, 3])
    assert steps.info[:4].tolist() == [[0, 0, 0], [0, 0, 0], [1, 0, 0], [0, 0, 1]]
    assert steps.truncated.tolist() == [0, 0, 0, 1, 0]
    assert not steps.terminated.any()
    assert collector.evaluate(KEY, policy, None, max_steps=9).returns.tolist() == [[[3, 4, 3]]]


def test_a_pettingzoo_game_that_all_lose_is_terminated():
    from pettingzoo.classic import rps_v2

    env = rps_v2.parallel_env(max_cycles=2)
    step = env.step
    env.step = lambda actions: operator.itemgetter(0, 1, 3, 2, 4)(step(actions))
    steps = run(env, 4)
    assert steps.terminated[:, 0].tolist() == [0, 1, 0, 1]
    assert not steps.truncated.any()
    assert not steps.next_observation["active"][steps.terminated].any()
    with pytest.raises(TypeError, match="parallel_env"):
        ja.envs.make_collector(rps_v2.env())


def tic_tac_toe():
    convert = need("pettingzoo.utils.conversions").turn_based_aec_to_parallel
    return convert(need("pettingzoo.classic.tictactoe_v3").env())


def test_in_a_game_of_turns_the_mover_alone_is_active():
    def first_free(_, timestep, key):
        return None, timestep.observation["action_mask"].argmax(-1), None

    env = need("pettingzoo.utils").BaseParallelWrapper(tic_tac_toe())
    steps, twin = run(env, 7, first_free), tic_tac_toe().aec_env
    twin.reset()
    for row in range(7):
        active, masks = (steps.observation[x][row, 0] for x in ("active", "action_mask"))
        assert active.tolist() == [a == twin.agent_selection for a in twin.possible_agents]
        assert masks[active].tolist() == [twin.last()[0]["action_mask"].tolist()]
        assert masks[~active].all()
        twin.step(steps.action[row, 0, active.argmax()])
    assert steps.terminated[6, 0] and steps.reward[6, 0].tolist() == [1, -1]


@pytest.mark.parametrize(
    ("make", "repeat", "message"),
    [
        (tic_tac_toe, 2, "action_repeat.*turns"),
        (lambda: game({"a": TWO}, {"a": [1, 0]}), 2, "action_repeat.*masks"),
        (lambda: game({"a": TWO, "b": TWO}, {"b": [1, 0]}, stays={"b": (1, 9)}), 1, "mask of 'b'"),
        (lambda: game({"a": TWO}, flag=lambda _: 0.5), 1, r"terminated\['a'\]"),
    ],
)
def test_what_a_game_cannot_do_is_named(make, repeat, message):
    with pytest.raises(ValueError, match=message):
        run(make(), 2, action_repeat=repeat)


def test_a_same_step_vector_pickles_in_mid_run():
    def make():
        return gymnasium.make("CartPole-v1").unwrapped

    env = gymnasium.vector.SyncVectorEnv([make], autoreset_mode="SameStep")
    env.env_fns = None
    collector = ja.envs.make_collector(env, info_fn=len)
    state = collector.init(KEY)
    runs = [(collector, state), pickle.loads(pickle.dumps((collector, state)))]
    a, b = (c.collect(s, lambda *_: (None, [0], None), None, 20)[2] for c, s in runs)
    np.testing.assert_array_equal(a.next_observation, b.next_observation)


@pytest.mark.suites
def test_a_multibinary_mask_keeps_its_free_bits():
    from gymnasium import spaces
    from pettingzoo import ParallelEnv

    class Switches(ParallelEnv):
        possible_agents = agents = ("a", "b")

        def observation_space(self, agent):
            return spaces.Discrete(1)

        def action_space(self, agent):
            return spaces.MultiBinary(3)

        def reset(self, seed=None, options=None):
            return {"a": 0, "b": 0}, {"a": {"action_mask": np.int8([0, 1, 2])}, "b": {}}

    collector = ja.envs.make_collector(Switches())
    mask = collector.init(jax.random.key(0)).timestep.observation["action_mask"]
    drawn = ja.specs.sample_masked(collector.action_spec, np.repeat(mask, 50, 0), 0)
    assert drawn.min(0).tolist() == [[0, 1, 0], [0] * 3]
    assert drawn.max(0).tolist() == [[0, 1, 1], [1] * 3]
