"""One PPO for every single-agent suite, in JAX or on the host, whatever the actions.

Try --env brax/inverted_pendulum, playground/CartpoleBalance, jumanji/Snake-v1, pgx/2048,
craftax/Craftax-Classic-Symbolic-v1, gymnax/Acrobot-v1, gymnasium/Pendulum-v1,
envpool/Hopper-v4 or dm_control/cartpole-balance.
"""

import argparse
from importlib import import_module as load

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from flax.training.train_state import TrainState
from matplotlib.figure import Figure
from tqdm import trange

import jaxagents as ja

LANES, ROLLOUT, EPOCHS, MINIBATCHES, HIDDEN = 64, 64, 4, 8, 128
DISCOUNT, LAMBDA, CLIP, ENTROPY = 0.99, 0.9, 0.2, 0.01
LONGEST = 10_000  # Steps that an evaluation episode may take.
MASK = "action_mask"  # Where an observation holds the legal actions, if it does.


def make_jumanji(name):
    """Some games mask whole combinations of entries. Their action becomes a combination's index."""
    env = ja.envs.adapt(load("jumanji").make(name))
    counts, mask = env.action_spec.num_values, getattr(env.observation_spec, MASK, None)
    if mask is None or counts.ndim != 1 or mask.shape != tuple(counts):
        return env

    def flat(state, seen, *rest):
        return state, seen._replace(action_mask=seen.action_mask.ravel()), *rest

    def step(key, state, index, params):
        return flat(*env.step(key, state, jnp.array(jnp.unravel_index(index, mask.shape)), params))

    spec = ja.specs.BoundedTensorSpec((), "int32", 0, counts.prod() - 1)
    return ja.envs.Env(lambda key, params: flat(*env.reset(key, params)), step, spec)


# Training knows one suite from another only here.
SUITES = {
    "brax": lambda name: load("brax.envs").create(name, backend="spring"),
    "craftax": lambda name: load("craftax.craftax_env").make_craftax_env_from_name(name, False),
    "dm_control": lambda x: [load("dm_control.suite").load(*x.split("-")) for _ in range(LANES)],
    "envpool": lambda name: load("envpool").make_gymnasium(name, num_envs=LANES),
    "gymnasium": lambda name: load("gymnasium").make_vec(name, LANES),
    "gymnax": lambda name: load("gymnax").make(name)[0],
    "jumanji": make_jumanji,
    "pgx": lambda name: load("pgx").make(name),
    # Its default back end, Warp, is made for GPUs.
    "playground": lambda name: load("mujoco_playground").registry.load(name, None, {"impl": "jax"}),
}


class Networks(nn.Module):
    head: ja.ActionHead

    @nn.compact
    def __call__(self, x, mask):
        def mlp(outputs):
            hidden = nn.tanh(nn.Dense(HIDDEN)(nn.tanh(nn.Dense(HIDDEN)(x))))
            return nn.Dense(outputs, kernel_init=nn.initializers.zeros)(hidden)

        log_scale = self.param("log_scale", nn.initializers.zeros, (self.head.num_scales,))
        return self.head(mlp(self.head.size), log_scale=log_scale, mask=mask), mlp(1)[..., 0]


def main(env, seed=0, updates=200, plot="ppo.png"):
    suite, _, name = env.partition("/")
    if suite not in SUITES:
        raise ValueError(f"Name the environment as suite/name, with a suite of {list(SUITES)}.")
    collector = ja.envs.make_collector(SUITES[suite](name), LANES)
    if len(collector.agents) > 1:
        raise ValueError(f"{env} has several agents: start from mappo.py or self_play.py.")
    networks = Networks(ja.ActionHead(collector.action_spec))

    def features(observation):
        return ja.specs.spec_features(collector.observation_spec, observation, one_hot=False)

    def inputs(moments, seen):
        mask = seen.get(MASK) if isinstance(seen, dict) else getattr(seen, MASK, None)
        return moments.normalize(features(seen), epsilon=1e-2, clip=5), mask

    def policy(agent, timestep, key):
        params, moments = agent
        choice, value = networks.apply(params, *inputs(moments, timestep.observation))
        action, draw = choice.sample(key)
        return agent, action, (draw, choice.log_prob(draw), value)

    def loss(params, inputs, draw, old_log_prob, advantages, targets, valid):
        choice, values = networks.apply(params, *inputs)
        ratio = jnp.exp(choice.log_prob(draw) - old_log_prob)
        gain = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages)
        losses = 0.5 * (values - targets) ** 2 - gain - ENTROPY * choice.entropy()
        return ja.masked_mean(losses, valid)

    def descend(learner, batch):
        return learner.apply_gradients(grads=jax.grad(loss)(learner.params, *batch)), None

    @jax.jit  # The same program, whether the environment is written in JAX or runs on the host.
    def update(learner, moments, scaler, state, tracker, key):
        state, _, steps = collector.collect(state, policy, (learner.params, moments), ROLLOUT)
        draw, log_prob, values = steps.extras
        next_values = ja.successor_values(
            lambda seen: networks.apply(learner.params, *inputs(moments, seen))[1], steps, values
        )
        scaler, rewards = scaler.update(steps, DISCOUNT)
        advantages, targets = ja.gae(
            rewards,
            values=values,
            next_values=next_values,
            discount=DISCOUNT,
            lambda_=LAMBDA,
            **steps.ends,
        )
        advantages, seen = ja.standardize(advantages, steps.valid), steps.observation
        rows = (inputs(moments, seen), draw, log_prob, advantages, targets, steps.valid)

        def epoch(learner, key):
            batches = ja.minibatches(key, rows, MINIBATCHES, batch_dims=2)
            return jax.lax.scan(descend, learner, batches)

        learner, _ = jax.lax.scan(epoch, learner, jax.random.split(key, EPOCHS))
        moments = moments.update(features(seen), steps.valid)
        return learner, moments, scaler, state, *tracker.update(steps)

    def score(learner, moments, *_):
        result = collector.evaluate(judge_key, policy, (learner.params, moments), max_steps=LONGEST)
        return float(result.returns.mean())  # Unlike mean_return, this counts unfinished episodes.

    params_key, env_key, judge_key, *keys = jax.random.split(jax.random.key(seed), 3 + updates)
    blank = ja.specs.zero_spec_nest(collector.observation_spec)
    moments = ja.RunningMoments.init(features(blank))
    rate = optax.linear_schedule(1e-3, 0, updates * EPOCHS * MINIBATCHES)
    learner = TrainState.create(
        apply_fn=None,
        params=networks.init(params_key, *inputs(moments, blank)),
        tx=optax.chain(optax.clip_by_global_norm(0.5), optax.adam(rate, eps=1e-5)),
    )
    before, curve = score(learner, moments), {}
    scaler, tracker = ja.ReturnScaler.init(LANES), ja.EpisodeTracker.init(LANES)
    run = learner, moments, scaler, collector.init(env_key), tracker
    for i in (bar := trange(updates)):
        *run, episodes = update(*run, keys[i])
        if episodes.valid.any():
            curve[(i + 1) * LANES * ROLLOUT] = float(episodes.mean_return)
            bar.set_description(f"return {episodes.mean_return:.1f}")

    after = score(*run)
    print(f"Mean return over {LANES} episodes: {after:.2f}; untrained, {before:.2f}")
    axes = Figure(layout="constrained").subplots()
    axes.set(title=f"PPO on {env}", xlabel="environment steps", ylabel="mean episode return")
    axes.plot(curve.keys(), curve.values())
    axes.figure.savefig(plot)
    print(f"The learning curve is in {plot}")
    return before, after


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", required=True, metavar="SUITE/NAME")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=200, help=f"of {LANES * ROLLOUT} steps each")
    parser.add_argument("--plot", default="ppo.png")
    main(**vars(parser.parse_args()))
