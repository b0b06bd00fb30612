"""How much of an example's update is spent outside its environment and its networks.

The whole update is timed beside the library's calls alone, on arrays of the same shapes. For those,
the collector runs an environment and a policy that do nothing.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxagents as ja
from benchmarks.timing import Contenders, can_run, race

KEY = jax.random.key(0)


def idle_collection(steps: ja.Steps) -> Callable[[], Any]:
    """Fills arrays like those of these steps."""
    row = jax.tree.map(lambda x: x[0], steps)

    def reset(key: jax.Array, params: None) -> Any:
        return row.observation[0], row.observation[0]

    def step(key: jax.Array, state: jax.Array, action: jax.Array, params: None) -> Any:
        state += 1  # Or the compiler would fill the arrays without a loop.
        return state, state, state[0], state[0] > 100, False, {}

    def policy(state: None, timestep: ja.envs.TimeStep, key: jax.Array) -> Any:
        return None, row.action, row.extras

    spec = ja.specs.TensorSpec((), row.action.dtype)
    collector = ja.envs.Collector(reset, step, steps.shape[1], action_spec=spec)
    return partial(collector.collect, collector.init(KEY), policy, None, steps.shape[0])


@jax.jit
def statistics(steps: ja.Steps, values: jax.Array) -> Any:
    advantages, targets = ja.gae(
        steps.reward, values=values, next_values=values, discount=0.99, lambda_=0.9, **steps.ends
    )
    tracked = ja.EpisodeTracker.init(steps.shape[1]).update(steps)
    return ja.standardize(advantages, steps.valid), targets, tracked


def shuffles(rows: Any, epochs: int, parts: int, **options: Any) -> Callable[[], Any]:
    @jax.jit
    def run(rows: Any, keys: jax.Array) -> Any:
        def epoch(_: Any, key: jax.Array) -> Any:
            return ja.minibatches(key, rows, parts, **options), None

        return jax.lax.scan(epoch, epoch(None, keys[0])[0], keys[1:])[0]

    return partial(run, rows, jax.random.split(KEY, epochs))


def craftax() -> Contenders:
    from examples import ppo_suites

    env = ppo_suites.SUITES["craftax"]("Craftax-Classic-Symbolic-v1")
    collector = ja.envs.make_collector(env, ppo_suites.LANES)
    ppo, state = ppo_suites.PPO(collector.action_spec, 100), collector.init(KEY)
    agent, update = ppo.init(KEY, state.timestep.observation), jax.jit(ppo.update)
    for _ in range(4):  # Until episodes end.
        state, _, steps = collector.collect(state, ppo.policy, agent, ppo_suites.ROLLOUT)

    def whole() -> Any:
        return update(agent, collector.collect(state, ppo.policy, agent, steps.shape[0])[2], KEY)

    @jax.jit
    def normalisers(moments: ja.RunningMoments, scaler: ja.ReturnScaler, steps: ja.Steps) -> Any:
        inputs = [moments.normalize(x, clip=5) for x in (steps.observation, steps.next_observation)]
        return inputs, moments.update(steps.observation, steps.valid), scaler.update(steps, 0.99)

    rows = (steps.observation, steps.extras, steps.reward, steps.valid)
    return {
        "whole": whole,
        "collecting": idle_collection(steps),
        "normalisers": partial(normalisers, *agent[1:], steps),
        "targets and tracker": partial(statistics, steps, steps.reward),
        "minibatches": shuffles(rows, ppo_suites.EPOCHS, ppo_suites.MINIBATCHES, batch_dims=2),
    }


def recurrent() -> Contenders:
    import gymnax

    from examples import ppo_recurrent

    env, example = gymnax.make("CartPole-v1")[0], ppo_recurrent
    init, update, policy = example.build(env, 100, True)
    learner, carry, state, tracker = init(KEY, KEY)
    collector = ja.envs.make_collector(env, example.LANES)
    steps = collector.collect(state, policy, (learner[0], carry), example.ROLLOUT)[2]
    return {
        "whole": partial(update, learner, carry, state, tracker, KEY),
        "collecting": idle_collection(steps),
        "targets and tracker": partial(statistics, steps, steps.reward),
        "minibatches": shuffles((carry, steps), example.EPOCHS, example.MINIBATCHES, axis=(0, 1)),
    }


def soft_actor_critic() -> Contenders:
    import gymnasium

    from examples import sac

    class IdleHopper(gymnasium.Wrapper):
        def step(self, action: np.ndarray) -> Any:
            return np.zeros(self.observation_space.shape), 0.0, False, False, {}

    collector, agent, buffer, state, run = sac.start("Hopper-v5", 0)
    steps = collector.collect(state, agent.policy, run[0][0]["actor"], 1)[2]
    state, replay = collector.init(KEY), jax.tree.map(jnp.copy, run[1])
    idle = ja.envs.make_collector(IdleHopper(gymnasium.make("Hopper-v5")))
    idle_state, action = idle.init(KEY), steps.action[0]

    def whole() -> Any:
        nonlocal state, run
        (state, run), episodes = sac.train(collector, agent, buffer, (state, run), sac.ROUND)
        return episodes

    def in_a_round(step: Callable[..., Any], carry: Any) -> Callable[[], Any]:
        scan = jax.jit(partial(jax.lax.scan, step), donate_argnums=0)
        keys = jax.random.split(KEY, sac.ROUND)

        def call() -> Any:
            nonlocal carry
            carry, results = scan(carry, keys)
            return results

        return call

    def policy(state: None, timestep: ja.envs.TimeStep, key: jax.Array) -> Any:
        return None, action, action

    def collect(state: Any, _: jax.Array) -> Any:
        return idle.collect(state, policy, None, 1)[::2]

    def add_and_sample(replay: Any, key: jax.Array) -> Any:
        replay = buffer.add(replay, steps)
        return replay, buffer.sample_transitions(replay, key, sac.BATCH, discount=0.99)

    collecting, replaying = in_a_round(collect, idle_state), in_a_round(add_and_sample, replay)
    return {"whole": whole, "collecting": collecting, "adding and sampling": replaying}


def main() -> None:
    loops = {
        "Craftax PPO": (craftax, "craftax", "matplotlib", "tqdm"),
        "recurrent PPO": (recurrent, "gymnax", "tqdm"),
        "SAC": (soft_actor_critic, "gymnasium", "mujoco", "imageio", "matplotlib", "tqdm"),
    }
    for name, (make, *needs) in loops.items():
        if not can_run(f"{name} in shares", *needs):
            continue
        parts = make()
        jax.block_until_ready([part() for part in parts.values()])
        times = race(parts, 5)
        whole = times.pop("whole")
        each = ", ".join(f"{part} {time / whole:.1%}" for part, time in times.items())
        print(f"{name}: {sum(times.values()) / whole:.1%} of {whole * 1e3:.1f} ms ({each})")
