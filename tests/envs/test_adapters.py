"""What is particular to one suite."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja
from tests.envs.test_suites import KEY, random_policy

pytestmark = [pytest.mark.suites, pytest.mark.lenient]


def run(collector, rows, params=None):
    state = collector.init(KEY, params)
    return jax.device_get(collector.collect(state, random_policy(collector), None, rows)[2])


def relay(mask_in):
    """Amy dies on step 2. Zed is cut short on step 3. Bob joins on step 3, and is cut on step 4."""
    import pettingzoo
    from gymnasium import spaces

    class Relay(pettingzoo.ParallelEnv):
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
    steps = jax.tree.map(lambda x: x[:, 0], run(collector, 5))
    now, then = steps.observation, steps.next_observation
    assert now["active"].tolist() == [[1, 1, 0], [1, 1, 0], [1, 0, 0], [0, 0, 1], [1, 1, 0]]
    assert then["active"][:4].tolist() == [[1, 1, 0], [1, 0, 0], [0, 0, 1], [0, 0, 1]]
    assert then["observation"][:4].tolist() == [[11, 11, 0], [12, 12, 0], [13, 0, 13], [0, 0, 14]]
    assert now["action_mask"][2].tolist() == [[0, 1], [1, 1], [1, 1]]
    np.testing.assert_array_equal(steps.reward, now["active"] * [1, 2, 3])
    assert steps.info[:4].tolist() == [[0, 0, 0], [0, 0, 0], [1, 0, 0], [0, 0, 1]]
    assert steps.truncated.tolist() == [0, 0, 0, 1, 0]
    assert not steps.terminated.any()
    assert collector.evaluate(
        KEY, random_policy(collector), None, max_steps=9
    ).returns.tolist() == [[[3, 4, 3]]]


def test_a_pettingzoo_game_that_all_lose_is_terminated():
    from pettingzoo.classic import rps_v2

    env = rps_v2.parallel_env(max_cycles=2)
    step = env.step
    env.step = lambda actions: operator.itemgetter(0, 1, 3, 2, 4)(step(actions))
    steps = run(ja.envs.make_collector(env), 4)
    assert steps.terminated[:, 0].tolist() == [0, 1, 0, 1]
    assert not steps.truncated.any()
    assert not steps.next_observation["active"][steps.terminated].any()
    with pytest.raises(TypeError, match="parallel_env"):
        ja.envs.make_collector(rps_v2.env())


def test_in_hanabi_the_mover_alone_is_active():
    import jaxmarl

    seen = run(ja.envs.make_collector(jaxmarl.make("hanabi"), 2), 16).observation
    np.testing.assert_array_equal(seen["active"], seen["action_mask"][..., :-1].any(-1))
    assert (seen["active"].sum(-1) == 1).all()


def test_brax_lanes_have_their_own_physics():
    from brax import envs

    env = envs.get_environment("inverted_pendulum", backend="spring")
    axes = jax.tree.map(lambda _: None, env.sys).tree_replace({"actuator.gear": 0})
    gears = env.sys.tree_replace({"actuator.gear": jnp.array([[0.0], [100.0]])})
    speed = abs(
        run(ja.envs.make_collector(env, 2, env_params_axes=axes), 4, gears).next_observation[..., 2]
    )
    assert speed[:, 0].max() < 0.02 < speed[:, 1].max()


def test_what_an_adapter_cannot_do_is_named():
    import pgx

    with pytest.raises(TypeError, match="num_envs"):
        ja.envs.make_collector(pgx.make("tic_tac_toe"))
    with pytest.raises(TypeError, match="alone, with num_envs"):
        ja.envs.make_collector([pgx.make("tic_tac_toe")])
    with pytest.raises(ValueError, match="env_params"):
        ja.envs.make_collector(pgx.make("tic_tac_toe"), 2).init(KEY, {"size": 4})
