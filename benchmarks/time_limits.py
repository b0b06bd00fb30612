"""One PPO on Pendulum, twice: as it is, and with each time limit passed as a termination."""

import argparse
from pathlib import Path

import gymnasium
import jax
import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

from examples import ppo_mujoco

LENGTH = 200  # Steps in each of Pendulum's episodes.
WINDOW = 100  # A score is the mean return of this many episodes.


class OneFlag(gymnasium.Wrapper):
    """What an agent with a single `done` flag makes of an environment."""

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated or truncated, False, info


AGENTS = {"Time limits bootstrapped": lambda env: env, "One done flag": OneFlag}


def curve(env, seed, steps):
    """The running score of one agent, over its training episodes."""
    updates, returns = steps // ppo_mujoco.ROLLOUT, []
    run, update = ppo_mujoco.build(env, updates, jax.random.key(seed))
    for _ in range(updates):
        run, episodes = update(run)
        returns.extend(np.asarray(episodes.returns)[np.asarray(episodes.valid)])
    return np.convolve(returns, np.full(WINDOW, 1 / WINDOW), "valid")


def main(seeds=10, steps=500_000, plot=Path(__file__).parents[1] / "docs/time-limits.png"):
    axes = Figure((7, 3.2), layout="constrained").subplots()
    for (name, wrap), colour in zip(AGENTS.items(), ("C0", "C3"), strict=True):
        runs = tqdm(range(seeds), name)
        curves = np.array([curve(wrap(gymnasium.make("Pendulum-v1")), x, steps) for x in runs])
        scores, ends = curves[:, -1], (WINDOW + np.arange(curves.shape[1])) * LENGTH / 1000
        print(f"{name}: {scores.mean():.0f} ± {scores.std():.0f}; seeds {scores.round()}")
        axes.plot(ends, curves.T, colour, alpha=0.25, linewidth=0.8)
        axes.plot(ends, curves.mean(0), colour, linewidth=2.5, label=name)
    axes.set(title=f"The same PPO on Pendulum, {seeds} seeds each", xlabel="thousand steps")
    axes.set(ylabel=f"mean return of {WINDOW} episodes")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    axes.figure.savefig(plot, dpi=110)
    print(f"The curves are in {plot}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.time_limits", description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--steps", type=int, default=500_000)
    main(**vars(parser.parse_args()))
