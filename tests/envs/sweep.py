"""Tries every registered environment of every suite through `make_collector`.

    python -m tests.envs.sweep [suite ...] [--sample N]

JAX environments are traced, and those on the host take a few steps. Each comes out as
  taken;
  refused: jaxagents raised one of its own errors, which says why;
  unavailable: the suite cannot make, reset or step it here even without jaxagents;
  left out: making it would start a download;
  failed: anything else, which makes the exit code 1.
"""

import argparse
import faulthandler
import multiprocessing
import os
import random
import re
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from functools import partial

import jax
import numpy as np

import jaxagents as ja

LANES, STEPS, PATIENCE = 2, 4, 300  # The last is in seconds, for one environment.
VERDICTS = ("taken", "refused", "unavailable", "left out", "failed")

# A registry gives each name's maker, or None for one that would download something.


def gymnax_registry():
    import gymnax

    def make(name):
        return gymnax.make(name)[0]

    return {x: None if "MNIST" in x else partial(make, x) for x in gymnax.registered_envs}


def brax_registry():
    from brax import envs

    return {x: partial(envs.create, x) for x in envs._envs}


def playground_registry():
    from mujoco_playground import dm_control_suite, registry

    # Its locomotion and manipulation suites clone MuJoCo Menagerie.
    offline = dm_control_suite.ALL_ENVS
    return {x: partial(registry.load, x) if x in offline else None for x in registry.ALL_ENVS}


def craftax_registry():
    from craftax.craftax_env import make_craftax_env_from_name as make

    names = [f"Craftax-{x}{y}-v1" for x in ("", "Classic-") for y in ("Symbolic", "Pixels")]
    return {f"{x}, auto_reset={y}": partial(make, x, y) for x in names for y in (True, False)}


def jumanji_registry():
    import jumanji

    names = jumanji.registered_environments()
    return {x: None if "Sokoban" in x else partial(jumanji.make, x) for x in names}


def pgx_registry():
    import pgx

    # Bridge needs a download, so pgx leaves it out of its list.
    return {x: partial(pgx.make, x) for x in pgx.available_envs()} | {"bridge_bidding": None}


def jaxmarl_registry():
    import jaxmarl

    return {x: partial(jaxmarl.make, x) for x in jaxmarl.registered_envs}


def gymnasium_registry(vector, atari):
    import gymnasium

    if atari:
        import ale_py  # noqa: F401  It registers its games.

    make = partial(gymnasium.make_vec, num_envs=LANES) if vector else gymnasium.make
    specs = [x for x in gymnasium.registry.values() if ("ale_py" in str(x.entry_point)) == atari]
    if atari and vector:  # Only its newest names lead to ALE's own vector environment.
        specs = [x for x in specs if x.vector_entry_point]
    return {x.id: partial(make, x.id) for x in specs}


def envpool_registry():
    import envpool

    make = partial(envpool.make_gymnasium, num_envs=LANES, num_threads=1)
    return {x: partial(make, x) for x in envpool.list_all_envs()}


def dm_control_registry():
    from dm_control import manipulation, suite

    tasks = {"-".join(x): partial(suite.load, *x) for x in suite.ALL_TASKS}
    return tasks | {x: partial(manipulation.load, x) for x in manipulation.ALL}


def pettingzoo_registry():
    import mpe2  # noqa: F401  It registers its games.
    import pettingzoo

    kinds = dict.fromkeys(pettingzoo.aec_registry, "aec")
    kinds |= dict.fromkeys(pettingzoo.parallel_registry, "parallel")
    return {x: partial(pettingzoo.make, kind, x) for x, kind in kinds.items()}


# Each suite's own reset and step, which use nothing of ours.


def play_gymnax(env, key):
    params = env.default_params
    env.step(key, env.reset(key, params)[1], env.action_space(params).sample(key), params)


def play_brax(env, key):
    env.step(env.reset(key), jax.numpy.zeros(env.action_size))


def play_jumanji(env, key):
    env.step(env.reset(key)[0], env.action_spec.generate_value())


def play_pgx(env, key):
    state = env.init(key)
    env.step(state, state.legal_action_mask.argmax(), key)


def play_jaxmarl(env, key):
    env.step(key, env.reset(key)[1], {x: env.action_space(x).sample(key) for x in env.agents})


def play_gymnasium(env):
    env.reset()
    env.step(env.action_space.sample())


def play_envpool(env):
    env.reset()
    env.step(jax.tree.map(lambda x: np.stack([x] * LANES), env.action_space.sample()))


def play_dm_env(env):
    env.reset()
    env.step(env.action_spec().generate_value())


def play_pettingzoo(env):
    env.reset()
    if hasattr(env, "agent_iter"):  # Its agents take turns.
        seen = env.last()[0]
        mask = seen.get("action_mask") if isinstance(seen, dict) else None
        env.step(env.action_space(env.agent_selection).sample(mask))
    else:
        env.step({x: env.action_space(x).sample() for x in env.agents})


TRACED = {
    "gymnax": (gymnax_registry, play_gymnax),
    "brax": (brax_registry, play_brax),
    "playground": (playground_registry, play_brax),
    "craftax": (craftax_registry, play_gymnax),
    "jumanji": (jumanji_registry, play_jumanji),
    "pgx": (pgx_registry, play_pgx),
    "jaxmarl": (jaxmarl_registry, play_jaxmarl),
}
SUITES = TRACED | {
    "gymnasium": (partial(gymnasium_registry, vector=False, atari=False), play_gymnasium),
    "gymnasium-vector": (partial(gymnasium_registry, vector=True, atari=False), play_gymnasium),
    "ale": (partial(gymnasium_registry, vector=False, atari=True), play_gymnasium),
    "ale-vector": (partial(gymnasium_registry, vector=True, atari=True), play_gymnasium),
    "envpool": (envpool_registry, play_envpool),
    "dm_control": (dm_control_registry, play_dm_env),
    "pettingzoo": (pettingzoo_registry, play_pettingzoo),
}


def policy(spec, _, timestep, key):
    """Draws from the action spec, and within the mask of a game with agents."""
    seen = timestep.observation
    if isinstance(seen, dict) and seen.keys() >= {"active", "action_mask"}:
        return None, ja.specs.sample_masked(spec, seen["action_mask"], key, check=False), None
    return None, ja.specs.sample_spec_nest(spec, key, timestep.valid.shape), None


def collect(env, key=None):
    """Given a key, which is traced, `env` is a JAX environment."""
    collector = ja.envs.make_collector(env, None if key is None else LANES)
    state = collector.init(jax.random.key(0) if key is None else key)
    steps = collector.collect(state, partial(policy, collector.action_spec), None, STEPS)[2]
    assert steps.shape == (STEPS, collector.num_envs), steps.shape


def is_refusal(error):
    """Whether jaxagents raised it in the words of `mistake`, and not at this file's policy."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return (
        isinstance(error, ValueError | TypeError)
        and frames[-1].f_globals["__name__"].startswith("jaxagents.")
        and re.search(r"(?s): expected .*, found ", str(error)) is not None
        and all(frame.f_code is not policy.__code__ for frame in frames)
    )


def trace(use, env):
    jax.eval_shape(partial(use, env), jax.random.key(0))


def run(use, env):
    use(env, jax.random.key(0))


def attempt(registry, name, use):
    """Makes one environment and uses it. Gives a verdict and its reason."""
    faulthandler.dump_traceback_later(PATIENCE, exit=True)
    try:
        env = registry()[name]()
        use(env)
        getattr(env, "close", lambda: None)()
        return "taken", ""
    except Exception as error:
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        return "refused" if is_refusal(error) else "failed", reason[:400]
    finally:
        faulthandler.cancel_dump_traceback_later()


def listed(registry):
    """Each name, and whether it can be made without a download."""
    return {name: make is not None for name, make in registry().items()}


def isolate(folder):
    """Suites chatter, and some leave files where they run."""
    os.chdir(folder)
    jax.config.update("jax_disable_most_optimizations", True)  # Each program runs a few times.
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)


class Worker:
    """A process that is replaced when it dies, so that a crash costs one environment."""

    def __init__(self, folder):
        context = multiprocessing.get_context("spawn")
        self._new = partial(ProcessPoolExecutor, 1, context, isolate, (folder,))
        self._pool = self._new()

    def call(self, *call):
        return self._pool.submit(*call).result()

    def attempt(self, *arguments):
        try:
            return self.call(attempt, *arguments)
        except BrokenExecutor:
            self.stop()
            return "failed", f"The process crashed, or hung for {PATIENCE} seconds."

    def stop(self):
        """Ends the process. The next call starts another."""
        self._pool.shutdown()
        self._pool = self._new()


def sweep(worker, registry, play, traced, sample=None):
    """Yields the name, verdict and reason of each environment."""
    offline = worker.call(listed, registry)
    yield from ((name, "left out", "") for name in sorted(offline) if not offline[name])
    names = sorted(filter(offline.get, offline))
    if sample is not None:
        # This seed's first of Craftax has no pixels, whose textures take a minute to make.
        random.Random(1).shuffle(names)
    ours = partial(trace, collect) if traced else collect
    # A trace is quick, but one that fails does not show that the suite cannot run it.
    theirs = [partial(trace, play), partial(run, play)] if traced else [play]
    tried = 0
    for name in names:
        if tried == sample:
            return
        verdict, reason = worker.attempt(registry, name, ours)
        if verdict != "taken":
            for use in theirs:
                own_verdict, own_reason = worker.attempt(registry, name, use)
                if own_verdict == "taken":
                    break
            else:
                verdict, reason = "unavailable", own_reason
        tried += verdict != "unavailable"  # Such a one tests nothing of ours.
        yield name, verdict, reason


def main(suites=(), sample=None):
    """Prints the reasons as they come, and then the table. Gives the exit code."""
    table = [["Suite", *map(str.capitalize, VERDICTS), "Seconds"], ["---"] * (len(VERDICTS) + 2)]
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        worker = Worker(folder)
        for suite in suites or SUITES:
            counts, start = Counter(), time.monotonic()
            for name, verdict, reason in sweep(worker, *SUITES[suite], suite in TRACED, sample):
                counts[verdict] += 1
                if reason:
                    print(f"{verdict}: {suite} {name}: {reason}", flush=True)
            table.append([suite, *(counts[x] for x in VERDICTS), round(time.monotonic() - start)])
            failures += counts["failed"]
            if sample is None:  # For a sample, starting a process would be most of the time.
                worker.stop()
        worker.stop()
    print("", *(f"| {' | '.join(map(str, row))} |" for row in table), sep="\n")
    return int(failures > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suites", nargs="*", help=f"by default all of: {', '.join(SUITES)}")
    parser.add_argument("--sample", type=int, metavar="N", help="N available ones of each suite")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite is named {', '.join(unknown)}. Choose from {', '.join(SUITES)}.")
    sys.exit(main(**vars(options)))
