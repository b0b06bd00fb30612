"""The gymnax PPO example beside rejax and Stable-Baselines3: 131,072 steps of CartPole."""

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import gymnax
import jax

from benchmarks.timing import can_run, race, report, seconds, skip
from examples import ppo_gymnax

STEPS = 131_072


def stable_baselines_seconds() -> float:
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    def train() -> None:
        options = {"n_steps": 128, "batch_size": 512, "n_epochs": 4, "learning_rate": 1e-3}
        model = PPO("MlpPolicy", make_vec_env("CartPole-v1", 16), device="cpu", **options)
        assert model.learn(STEPS).num_timesteps == STEPS

    return seconds(train)


@contextmanager
def rejax(python: str) -> Iterator[tuple[Callable[[], None], float]]:
    """A way to train once in rejax's own process, and the return that it reaches."""
    command = [python, str(Path(__file__).with_name("rejax_peer.py"))]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:

        def train() -> None:
            print(file=peer.stdin, flush=True)
            assert int(peer.stdout.readline()) == STEPS

        yield train, float(peer.stdout.readline())


def main() -> None:
    env, _ = gymnax.make("CartPole-v1")
    updates, key = STEPS // (ppo_gymnax.LANES * ppo_gymnax.ROLLOUT), jax.random.key(0)
    train = jax.jit(lambda key: ppo_gymnax.train(key, env, updates))
    contenders = {"jaxagents": lambda: train(key)}
    first_call = seconds(contenders["jaxagents"])
    scores = {"jaxagents": float(ppo_gymnax.evaluate(key, env, train(key)[0]))}
    with ExitStack() as stack:
        if python := os.environ.get("REJAX_PYTHON"):
            contenders["rejax"], scores["rejax"] = stack.enter_context(rejax(python))
        else:
            skip("rejax in ppo", "REJAX_PYTHON, the path of a Python with rejax")
        assert min(scores.values()) > 100, "each must learn"
        times = race(contenders)
    if can_run("Stable-Baselines3 in ppo", "stable_baselines3"):
        times["Stable-Baselines3"] = stable_baselines_seconds()
    report("ppo", times, first_call)
    print("    final returns:", ", ".join(f"{name} {x:.0f}" for name, x in scores.items()))
