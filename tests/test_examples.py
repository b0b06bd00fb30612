"""The examples run, and learn. docs/examples.md has their scores at full length."""

import os
import subprocess
import sys
import time

import chex
import jax
import pytest

pytest.importorskip("gymnax")
from examples import (
    behaviour_cloning,
    dqn,
    policy_gradient,
    ppo_gymnasium,
    ppo_gymnax,
    ppo_recurrent,
    ppo_sharded,
)

pytestmark = [pytest.mark.lenient, pytest.mark.slow]


def test_the_main_example_solves_cartpole():
    assert policy_gradient.main() >= 475


def test_ppo_on_gymnax(tmp_path):
    assert (ppo_gymnax.main(seeds=2, updates=20, plot=tmp_path / "curves.png") > 100).all()
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


# A random policy scores about 22 on CartPole, and about -1200 on Pendulum.
def test_ppo_on_gymnasium():
    assert ppo_gymnasium.main(updates=30) > -900


def test_recurrent_ppo():
    assert ppo_recurrent.main(updates=80) > 100


def test_dqn():
    assert dqn.main(rounds=8) > 100


def test_behaviour_cloning():
    pytest.importorskip("minari")
    assert behaviour_cloning.main(lanes=4, updates=500) > 100


def test_a_killed_run_resumes_bit_for_bit(tmp_path, capsys):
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
