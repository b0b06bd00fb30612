"""The examples run, and learn. docs/examples.md has their scores at full length."""

import importlib
import os
import subprocess
import sys
import time
from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja

pytestmark = [pytest.mark.lenient, pytest.mark.slow]


def example(name):
    """Skips only for want of the `examples` extra. Any other failed import is an error."""
    try:
        return importlib.import_module(f"examples.{name}")
    except ModuleNotFoundError as error:
        if error.name in ("gymnax", "gymnasium", "tqdm", "matplotlib"):
            pytest.importorskip(error.name)
        raise


@pytest.mark.optimized
def test_the_main_example_solves_cartpole():
    assert example("policy_gradient").main() >= 475


def test_ppo_on_gymnax(tmp_path):
    returns = example("ppo_gymnax").main(seeds=2, updates=20, plot=tmp_path / "curves.png")
    assert (returns > 100).all()
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_ppo_on_the_host(tmp_path):
    before, after = example("ppo").main("gymnasium/CartPole-v1", 0, 10, tmp_path / "curve.png")
    assert before < 30 and after > 100
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


def trained_on(reset, reward_of, action_spec, tmp_path, monkeypatch):
    """PPO's scores, before and after, on a game of one move whose state is its observation."""

    def step(key, seen, action, params):
        return seen, seen, reward_of(seen, action), True, False, {}

    ppo, env = example("ppo"), ja.envs.Env(lambda key, _: (reset(key),) * 2, step, action_spec)
    monkeypatch.setitem(ppo.SUITES, "own", lambda _: env)
    monkeypatch.setattr(ppo, "HIDDEN", 32)
    return ppo.main("own/game", 0, 40, tmp_path / "curve.png")


def test_ppo_learns_a_masked_multidiscrete_action(tmp_path, monkeypatch):
    low, high = np.array([1, -2]), np.array([3, 2])

    def reset(key):  # Each dial has a goal, and another value that is barred.
        goal = jax.random.randint(key, (2,), 0, high - low + 1)
        return {"goal": jax.nn.one_hot(goal, 5), "action_mask": jnp.arange(5) != goal[:, None] + 1}

    def reward_of(seen, action):
        chosen = jax.nn.one_hot(action - low, 5)
        return (chosen * (seen["goal"] / 2 - 1000.0 * ~seen["action_mask"])).sum()

    spec = ja.specs.BoundedTensorSpec((2,), np.int32, low, high)
    before, after = trained_on(reset, reward_of, spec, tmp_path, monkeypatch)
    assert 0 < before < 0.5 and after > 0.9  # One barred move would make either negative.


def test_ppo_learns_a_nest_of_both_kinds(tmp_path, monkeypatch):
    def reward_of(place, action):  # It is paid only if the side is right, and by its aim.
        return (action["side"] == (place > 15)) * (1 - abs(action["aim"][0] - place) / 10)

    spec = {
        "aim": ja.specs.BoundedTensorSpec((1,), np.float32, 10, 20),
        "side": ja.specs.TensorSpec((), bool),
    }
    reset = partial(jax.random.uniform, minval=10, maxval=20)
    before, after = trained_on(reset, reward_of, spec, tmp_path, monkeypatch)
    assert before < 0.45 and after > 0.8  # With the side alone learnt, it would be about 0.6.


def test_pqn(tmp_path):
    scores = example("pqn").main(seeds=2, updates=25, plot=tmp_path / "curves.png")
    assert scores.shape == (2,) and (scores > 1.5).all()  # Random moves score about 0.5.
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


# A random policy scores about 22 on CartPole.
def test_recurrent_ppo():
    assert example("ppo_recurrent").main(updates=80) > 100


def test_dqn():
    assert example("dqn").main(rounds=8) > 100


def test_behaviour_cloning():
    pytest.importorskip("minari")
    validation_loss, score = example("behaviour_cloning").main(lanes=4)
    assert validation_loss < 0.5 and score > 100  # Guessing has a loss of 0.69.


def test_grpo_learns_to_use_its_tool():
    # Guessing scores 0.25, and copying the reply to a random query 0.44.
    before, after = example("grpo").main(updates=200)
    assert before < 0.3 and after > 0.6


@pytest.mark.suites
def test_ppo_on_a_suite_with_continuous_actions(tmp_path):
    before, after = example("ppo").main("brax/inverted_pendulum", 0, 20, tmp_path / "curve.png")
    assert after > 2 * before


@pytest.mark.suites
def test_ppo_takes_a_mask_of_whole_combinations():
    env, key = example("ppo").SUITES["jumanji"]("Minesweeper-v0"), jax.random.key(0)
    seen = jax.jit(lambda: env.step(key, env.reset(key, None)[0], 23, None)[1])()
    assert env.action_spec.num_values == 100
    assert np.flatnonzero(~seen.action_mask).tolist() == [23] and seen.board[2, 3] >= 0


@pytest.mark.suites
def test_ppo_on_mujoco():
    ends, returns = example("ppo_mujoco").main("InvertedPendulum-v5", steps=8 * 2048)
    assert returns[-20:].mean() > 4 * returns[:100].mean()
    assert (np.abs(np.diff(ends) - returns[1:]) <= 1).all()  # Each step but a fall scores 1.


@pytest.mark.suites
def test_self_play():
    from examples import self_play

    won, lost = self_play.main(updates=300)
    assert won > 0.7 and lost < 0.1  # Two random players each win 0.44.


@pytest.mark.suites
def test_mappo():
    from examples import mappo

    before, after = mappo.main(updates=20)
    assert after > before + 1


@pytest.mark.suites
def test_sac(tmp_path, monkeypatch):
    sac = example("sac")
    monkeypatch.setattr(sac, "HIDDEN", 32)
    before, after = sac.main("InvertedPendulum-v5", updates=3000, plot=tmp_path / "curve.png")
    assert after > 2 * before


@pytest.mark.suites
def test_dqn_on_atari_stores_whole_games(monkeypatch):
    from examples import dqn_atari

    monkeypatch.setattr(dqn_atari, "WARM_UP", 1180)
    scores, replay = dqn_atari.main(steps=1200, capacity=2000)
    held = replay.to_steps()
    assert replay.size() == 1200 and len(scores) > 0
    # A game that ends in the last row has no start after it yet.
    assert 0 <= 4 + len(scores) - held.is_first.sum() <= held.terminated[-1].sum()
    assert held.terminated.sum() >= 5 * len(scores)  # Breakout gives five lives.


def test_a_killed_run_resumes_bit_for_bit(tmp_path, capsys):
    ppo_sharded = example("ppo_sharded")
    command = [sys.executable, ppo_sharded.__file__, tmp_path / "broken", "--updates=50"]
    with subprocess.Popen(command, env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"}) as process:
        while process.poll() is None and not any((tmp_path / "broken").glob("?0")):
            time.sleep(0.01)
        process.kill()
    resumed = ppo_sharded.main(tmp_path / "broken", updates=50)
    assert any(
        f"Resumed after update {i}0" in out for out in [capsys.readouterr().out] for i in "1234"
    )
    unbroken = ppo_sharded.main(tmp_path / "whole", updates=50)

    def bits(x):
        return (jax.random.key_data(x) if "key" in str(x.dtype) else x).tobytes()

    chex.assert_trees_all_equal(
        *(list(map(bits, jax.tree.leaves(run))) for run in (resumed, unbroken))
    )
