"""DQN on an Atari game from pixels, with prioritised replay in host memory.

Each frame is stored once, so a step takes 7.1 kB: 0.7 GB at the default capacity, and 7.1 GB for a
million steps. The rest of the process takes under 1 GB. The default run shows that the loop works.
Learning a game takes millions of steps, and an accelerator.
"""

import argparse

import jax
import jax.numpy as jnp
import optax
from ale_py.vector_env import AtariVectorEnv
from flax import linen as nn
from tqdm import trange

import jaxagents as ja

LANES, STACK, BATCH, N_STEP, DISCOUNT = 4, 4, 32, 3, 0.99
WARM_UP, EXPLORATION, TARGET_PERIOD = 2000, 250_000, 8000  # In steps.
optimizer = optax.adam(1e-4, eps=1.5e-4)


class QNetwork(nn.Module):
    actions: int

    @nn.compact
    def __call__(self, frames):  # [batch, STACK, 1, 84, 84]
        x = jnp.moveaxis(frames[:, :, 0], 1, -1) / 255
        for features, size, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)]:
            x = nn.relu(nn.Conv(features, (size, size), stride, "VALID")(x))
        return nn.Dense(self.actions)(nn.relu(nn.Dense(512)(x.reshape(len(x), -1))))


def pick(values, action):
    return jnp.take_along_axis(values, action[:, None], 1)[:, 0]


@jax.jit
def for_learning(steps):
    """Clips the rewards, and ends the run where a life is lost, though the game goes on."""
    lost_life = steps.info < steps.extras
    return steps.replace(
        reward=jnp.sign(steps.reward),
        terminated=steps.terminated | lost_life,
        extras=None,
        info=None,
    )


def main(game="breakout", seed=0, steps=20_000, capacity=100_000, directory=None):
    # The environment gives single frames. The actor stacks them, and so does the replay.
    env = AtariVectorEnv(game, LANES, stack_num=1, reward_clipping=False, autoreset_mode="SameStep")
    collector = ja.envs.make_collector(env, info_fn=lambda info: info["lives"])
    head = ja.ActionHead(collector.action_spec)
    network, stack = QNetwork(head.size), ja.FrameStack(STACK)

    def policy(actor, timestep, key):
        params, epsilon, frames = actor
        frames = stack.push(frames, timestep)
        action, _ = head.epsilon_greedy(network.apply(params, frames), epsilon).sample(key)
        return (params, epsilon, frames), action, timestep.info  # The lives before the step.

    def loss(params, target_params, batch):
        best = network.apply(params, batch.next_observation).argmax(-1)
        future = pick(network.apply(target_params, batch.next_observation), best)
        now = pick(network.apply(params, batch.observation), batch.action)
        errors = batch.reward + batch.discount * future - now
        losses = batch.importance_weights(0.5) * optax.huber_loss(errors)
        return ja.masked_mean(losses, batch.valid), abs(errors) + 1e-3

    @jax.jit
    def learn(params, target_params, optimizer_state, batch):
        grads, priorities = jax.grad(loss, has_aux=True)(params, target_params, batch)
        changes, optimizer_state = optimizer.update(grads, optimizer_state)
        return optax.apply_updates(params, changes), optimizer_state, priorities

    params_key, env_key, key = jax.random.split(jax.random.key(seed), 3)
    state = collector.init(env_key)
    frames = stack.init(state.timestep)
    params = target_params = network.init(params_key, frames)
    optimizer_state = optimizer.init(params)
    tracker, track, scores = ja.EpisodeTracker.init(LANES), jax.jit(ja.EpisodeTracker.update), []

    buffer = ja.ReplayBuffer(capacity, LANES, priority_exponent=0.6, share_observations=True)
    example = for_learning.eval_shape(collector.steps_spec(state, policy, (params, 1.0, frames)))
    replay = ja.HostReplay(buffer, example, directory=directory)

    for step in (bar := trange(0, steps, LANES, unit_scale=LANES)):
        epsilon = max(0.01, 1 - step / EXPLORATION)
        state, (_, _, frames), rows = collector.collect(state, policy, (params, epsilon, frames), 1)
        replay.add(for_learning(rows))
        tracker, episodes = track(tracker, rows)  # Whole games, with their true scores.
        if episodes.valid.any():
            scores += episodes.returns[episodes.valid].tolist()
            bar.set_description(f"score {sum(scores[-20:]) / len(scores[-20:]):.1f}")
        if step >= WARM_UP:
            batch = replay.sample_transitions(
                jax.random.fold_in(key, step), BATCH, discount=DISCOUNT, n=N_STEP, stack=STACK
            )
            params, optimizer_state, errors = learn(params, target_params, optimizer_state, batch)
            replay.set_priorities(batch.indices, errors)
        if step % TARGET_PERIOD == 0:
            target_params = params

    print(f"{len(scores)} games ended, and the replay holds {replay.size():,} steps.")
    if scores:
        first, last = (sum(games) / len(games) for games in (scores[:20], scores[-20:]))
        print(f"Mean score of the first 20 games: {first:.1f}; of the last 20: {last:.1f}")
    return scores, replay


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--game", default="breakout")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--capacity", type=int, default=100_000, help="in steps")
    parser.add_argument("--directory", help="keeps the replay on disk there, not in memory")
    main(**vars(parser.parse_args()))
