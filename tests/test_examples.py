"""The examples run, and learn. docs/examples.md has their scores at full length."""

import importlib
import os
import subprocess
import sys
import time

import chex
import jax
import numpy as np
import pytest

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


# A random policy scores about 22 on CartPole, and about -1200 on Pendulum.
def test_ppo_on_gymnasium():
    assert example("ppo_gymnasium").main(updates=30) > -900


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
    random, trained = example("ppo_suites").main(
        "brax/inverted_pendulum", 0, 20, tmp_path / "curve.png"
    )
    assert trained > 2 * random


@pytest.mark.suites
def test_ppo_writes_a_video(tmp_path):
    from PIL import Image

    example("ppo_suites").main(
        "gymnasium/CartPole-v1", 0, 1, tmp_path / "a.png", tmp_path / "a.gif"
    )
    with Image.open(tmp_path / "a.gif") as film:
        assert film.n_frames > 5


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
