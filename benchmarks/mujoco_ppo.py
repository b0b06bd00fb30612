"""A whole PPO update on Hopper, beside Stable-Baselines3's and SBX's at the same sizes."""

import importlib
from collections.abc import Callable
from typing import Any

import gymnasium
import jax
import numpy as np

from benchmarks.timing import can_run, race, report, seconds
from examples import ppo_mujoco

NAME, STEPS, UPDATES = "Hopper-v4", ppo_mujoco.ROLLOUT, 488
PEERS = {"Stable-Baselines3": "stable_baselines3", "SBX": "sbx"}


def ours() -> Callable[[], Any]:
    run, update = ppo_mujoco.build(gymnasium.make(NAME), UPDATES, jax.random.key(0))

    def call() -> Any:
        nonlocal run
        run, episodes = update(run)
        return episodes

    return call


def peer(library: str) -> Callable[[], Any]:
    import torch
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)  # The quickest for networks this small.
    env = VecNormalize(make_vec_env(NAME, 1, seed=0))
    model = importlib.import_module(library).PPO("MlpPolicy", env, device="cpu", seed=0)
    sizes = STEPS, ppo_mujoco.EPOCHS, STEPS // ppo_mujoco.MINIBATCHES
    assert (model.n_steps, model.n_epochs, model.batch_size) == sizes

    def call() -> None:
        before = model.num_timesteps
        assert model.learn(STEPS, reset_num_timesteps=False).num_timesteps == before + STEPS

    return call


def floor() -> Callable[[], Any]:
    env = gymnasium.make(NAME)
    env.reset(seed=0)
    actions = np.random.default_rng(0).normal(size=(STEPS, 3)).clip(-1, 1).astype(np.float32)

    def call() -> None:
        for action in actions:
            if any(env.step(action)[2:4]):
                env.reset()

    return call


def main() -> None:
    contenders = {"jaxagents": ours()}
    first_call = seconds(contenders["jaxagents"])
    contenders |= {name: peer(x) for name, x in PEERS.items() if can_run(f"{name} in PPO", x)}
    times = race(contenders | {"floor: the environment": floor()}, rounds=3)
    report("mujoco-ppo", times, first_call)
