"""The gymnax PPO example beside rejax and Stable-Baselines3: 131,072 steps of CartPole."""

import os
import subprocess
from pathlib import Path

import gymnax
import jax
import stable_baselines3
from stable_baselines3.common.env_util import make_vec_env

from benchmarks.timing import race, report, seconds
from examples import ppo_gymnax

STEPS = 131_072


def with_stable_baselines() -> None:
    options = {"n_steps": 128, "batch_size": 512, "n_epochs": 4, "learning_rate": 1e-3}
    model = stable_baselines3.PPO(
        "MlpPolicy", make_vec_env("CartPole-v1", 16), device="cpu", **options
    )
    assert model.learn(STEPS).num_timesteps == STEPS


def main() -> None:
    python = os.environ.get("REJAX_PYTHON")
    if not python:
        raise SystemExit("ppo: set REJAX_PYTHON to a Python with rejax, or use benchmarks/run.")
    env, _ = gymnax.make("CartPole-v1")
    updates, key = STEPS // (ppo_gymnax.LANES * ppo_gymnax.ROLLOUT), jax.random.key(0)
    train = jax.jit(lambda key: ppo_gymnax.train(key, env, updates))
    first_call = seconds(lambda: train(key))
    score = float(ppo_gymnax.evaluate(key, env, train(key)[0]))

    command = [python, str(Path(__file__).with_name("rejax_peer.py"))]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:
        their_score = float(peer.stdout.readline())
        assert min(score, their_score) > 100, "both must learn"

        def with_rejax() -> None:
            print(file=peer.stdin, flush=True)
            assert int(peer.stdout.readline()) == STEPS

        times = race({"jaxagents": lambda: train(key), "rejax": with_rejax})
    report("ppo", times | {"Stable-Baselines3": seconds(with_stable_baselines)}, first_call)
    print(f"    final returns: jaxagents {score:.0f}, rejax {their_score:.0f}")
