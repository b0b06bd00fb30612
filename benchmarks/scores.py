"""Our PPO's scores beside CleanRL's, and our SAC's beside two libraries'.

Each run is a process with one core to itself, which needs Linux. A finished run is kept in the
folder and not repeated, so the command can be stopped and started again.
"""

import argparse
import importlib
import os
import queue
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gymnasium
import jax
import numpy as np
from matplotlib.figure import Figure

from examples import ppo_mujoco, sac

# The mean and deviation in CleanRL's docs/benchmark/ppo_continuous_action.md, at 09f7a7f2.
PUBLISHED = {"Hopper-v4": (2383, 272), "Walker2d-v4": (2288, 572), "HalfCheetah-v4": (1443, 46)}
LIBRARIES = {"jaxagents": None, "SBX": "sbx", "Stable-Baselines3": "stable_baselines3"}
SEEDS = {"ppo": 3, "sac": 5}
EPISODES = 100  # A score is the mean return of this many.
SAC_UPDATES = 8000
PICTURE = Path(__file__).parents[1] / "docs/mujoco.png"
Actor = Callable[[np.ndarray], Any]


def run_ppo(env: str, seed: int) -> dict[str, Any]:
    start = time.perf_counter()
    ends, returns = ppo_mujoco.main(env, seed)
    seconds = time.perf_counter() - start
    return dict(score=returns[-EPISODES:].mean(), seconds=seconds, ends=ends, returns=returns)


def our_sac(seed: int) -> Actor:
    collector, agent, buffer, state, run = sac.start("Pendulum-v1", seed)
    for _ in range(SAC_UPDATES // sac.ROUND):
        (state, run), _ = sac.train(collector, agent, buffer, (state, run), sac.ROUND)
    actor = jax.block_until_ready(run[0][0]["actor"])
    return lambda x: agent.greedy_policy(actor, state.timestep.replace(observation=x), None)[1]


def their_sac(library: Any, seed: int) -> Actor:
    model = library.SAC(
        "MlpPolicy",
        gymnasium.make("Pendulum-v1"),
        learning_rate=sac.LEARNING_RATE,
        buffer_size=sac.CAPACITY,
        learning_starts=sac.WARM_UP,
        batch_size=sac.BATCH,
        tau=sac.TARGET_RATE,
        gamma=sac.DISCOUNT,
        policy_kwargs={"net_arch": [sac.HIDDEN] * 2},
        device="cpu",
        seed=seed,
    ).learn(sac.WARM_UP + SAC_UPDATES)
    return lambda x: model.predict(x, deterministic=True)[0]


def run_sac(name: str, seed: int) -> dict[str, Any]:
    """Trains, and then plays the same starts for every library, with Gymnasium alone."""
    module = LIBRARIES[name]
    library = module and importlib.import_module(module)
    start = time.perf_counter()
    act = their_sac(library, seed) if library else our_sac(seed)
    seconds = time.perf_counter() - start
    env = gymnasium.make_vec("Pendulum-v1", EPISODES)
    observation, returns = env.reset(seed=1000)[0], np.zeros(EPISODES)
    for _ in range(gymnasium.spec("Pendulum-v1").max_episode_steps):
        observation, reward, *_ = env.step(np.asarray(act(observation)))
        returns += reward
    return dict(score=returns.mean(), seconds=seconds)


def results(agent: str, names: list[str], folder: Path) -> dict[str, list[Any]]:
    """Each name's runs, made on all cores at once."""
    cores: queue.Queue[int] = queue.Queue()
    for core in os.sched_getaffinity(0):
        cores.put(core)

    def result(name: str, seed: int) -> Any:
        if not (path := folder / f"{name}-{seed}.npz").exists():
            core = cores.get()
            command = ["taskset", "-c", core, sys.executable, "-m", "benchmarks.scores", agent]
            command += ["--folder", folder, "--run", name, seed]
            try:
                subprocess.run([str(word) for word in command], check=True)
            finally:
                cores.put(core)
        return np.load(path)

    seeds = range(SEEDS[agent])
    with ThreadPoolExecutor(cores.qsize()) as pool:
        runs = {name: [pool.submit(result, name, seed) for seed in seeds] for name in names}
        return {name: [run.result() for run in runs[name]] for name in names}


def draw(runs: dict[str, list[Any]]) -> None:
    figure = Figure((10, 3.6), layout="constrained")
    for axes, (env, (mean, deviation)) in zip(
        figure.subplots(1, len(PUBLISHED)), PUBLISHED.items(), strict=True
    ):
        axes.axhspan(mean - deviation, mean + deviation, color="0.85", label="CleanRL's final")
        for seed, run in enumerate(runs[env]):
            curve = np.convolve(run["returns"], np.full(EPISODES, 1 / EPISODES), "valid")
            axes.plot(run["ends"][EPISODES - 1 :] / 1e6, curve, label=f"seed {seed}")
        axes.set(title=env, xlabel="million steps", xlim=(0, 1))
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set(ylabel=f"mean return of the last {EPISODES} episodes")
    legend = figure.axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(PICTURE, dpi=100)


def main(agent: str, folder: Path, run: list[str] | None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if run:
        name, seed = run
        found = (run_ppo if agent == "ppo" else run_sac)(name, int(seed))
        np.savez(folder / f"{name}-{seed}.npz", **found)
        return
    runs = results(agent, list(PUBLISHED if agent == "ppo" else LIBRARIES), folder)
    for name, each in runs.items():
        scores, seconds = (np.array([run[key] for run in each]) for key in ("score", "seconds"))
        summary = f"{scores.mean():.1f} ± {scores.std():.1f}"
        print(f"{name}: {summary}; scores {scores.round(1)}; seconds {seconds.round()}")
    if agent == "ppo":
        draw(runs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scores", description=__doc__)
    parser.add_argument("agent", choices=SEEDS)
    parser.add_argument("--folder", type=Path, default=Path(".scores"))
    parser.add_argument("--run", nargs=2, metavar=("NAME", "SEED"), help="makes only this one")
    main(**vars(parser.parse_args()))
