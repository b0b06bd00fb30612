"""One PPO for any suite, with discrete, masked or continuous actions.

Try --env brax/inverted_pendulum, playground/CartpoleBalance, jumanji/Snake-v1,
craftax/Craftax-Classic-Symbolic-v1, gymnax/Acrobot-v1 or gymnasium/Hopper-v5.
"""

import argparse
from functools import partial
from importlib import import_module
from operator import itemgetter

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jax.flatten_util import ravel_pytree
from jax.scipy.stats import norm
from matplotlib.figure import Figure
from PIL import Image
from tqdm import trange

import jaxagents as ja

LANES, ROLLOUT, EPOCHS, MINIBATCHES, HIDDEN = 64, 64, 4, 8, 128
DISCOUNT, LAMBDA, CLIP, ENTROPY = 0.99, 0.9, 0.2, 0.01
LONGEST = 10_000  # Steps that an evaluation episode may take.
LONGEST_FILM = 500

# Training knows one suite from another only here.
SUITES = {
    "brax": lambda name: import_module("brax.envs").create(name, backend="spring"),
    "craftax": lambda name: import_module("craftax.craftax_env").make_craftax_env_from_name(
        name, auto_reset=False
    ),
    "gymnasium": lambda name: import_module("gymnasium").make_vec(name, LANES),
    "gymnax": lambda name: import_module("gymnax").make(name)[0],
    "jumanji": lambda name: import_module("jumanji").make(name),
    # Its default back end, Warp, is made for GPUs.
    "playground": lambda name: import_module("mujoco_playground").registry.load(
        name, config_overrides={"impl": "jax"}
    ),
}


def film_craftax(name, play, path):
    game = "craftax_classic" if "Classic" in name else "craftax"
    draw = import_module(f"craftax.{game}.renderer").make_craftax_pixel_renderer(16)
    write_gif(play(SUITES["craftax"](name), lambda state: draw(state).astype(jnp.uint8)), path)


def film_gymnasium(name, play, path):
    env = import_module("gymnasium").make(name, render_mode="rgb_array")
    write_gif(play(env, lambda env: env.render()), path)


def film_jumanji(name, play, path):
    env = SUITES["jumanji"](name)
    env.animate(play(env, lambda state: state), save_path=str(path))


def write_gif(frames, path):
    first, *rest = map(Image.fromarray, frames)
    first.save(path, save_all=True, append_images=rest, duration=50, loop=0)


# The suites that can draw without a screen.
FILMS = {"craftax": film_craftax, "gymnasium": film_gymnasium, "jumanji": film_jumanji}


def episode(key, policy, agent, env, view):
    """The view of each state of one episode, the final one included."""
    collector = ja.envs.make_collector(env, 1)
    film = jax.device_get(collector.record(key, policy, agent, view, max_steps=LONGEST_FILM))
    later = [(film.next_observation, t) for t in range(film.valid.sum())]
    return [jax.tree.map(itemgetter((t, 0)), x) for x, t in [(film.observation, 0), *later]]


def features(observation):
    """One lane's observation as a vector, whatever its structure."""
    return ravel_pytree(jax.tree.map(lambda x: x.astype(float), observation))[0]


class Choice:
    """One action out of several, or out of those that the observation's mask allows."""

    def __init__(self, spec):
        self.spec, self.size = spec, int(spec.maximum) + 1

    def sample(self, key, logits, scale):
        draw = jax.random.categorical(key, logits)
        return draw, draw.astype(jax.dtypes.canonicalize_dtype(self.spec.dtype))

    def score(self, draw, logits, scale):
        """The draw's log-probability, and the entropy."""
        logs = nn.log_softmax(logits)
        return (logs * nn.one_hot(draw, self.size)).sum(-1), -(jnp.exp(logs) * logs).sum(-1)


class Gaussian:
    """A vector of numbers. The environment gets it clipped; the loss needs the draw itself."""

    def __init__(self, spec):
        self.spec, (self.size,) = spec, spec.shape

    def sample(self, key, mean, scale):
        draw = mean + scale * jax.random.normal(key, mean.shape)
        return draw, ja.specs.scale_from_unit(self.spec, draw.clip(-1, 1))

    def score(self, draw, mean, scale):
        return norm.logpdf(draw, mean, scale).sum(-1), 0.0


class Networks(nn.Module):
    size: int

    @nn.compact
    def __call__(self, x, legal):
        def mlp(outputs):
            hidden = nn.tanh(nn.Dense(HIDDEN)(nn.tanh(nn.Dense(HIDDEN)(x))))
            return nn.Dense(outputs, kernel_init=nn.initializers.zeros)(hidden)

        actor = mlp(self.size) if legal is None else jnp.where(legal, mlp(self.size), -1e9)
        scale = jnp.exp(self.param("log_scale", nn.initializers.zeros, (self.size,)))
        return (actor, scale), mlp(1)[..., 0]


class PPO:
    def __init__(self, action_spec, updates):
        discrete = ja.specs.is_discrete(action_spec)
        if len(action_spec.shape) != (0 if discrete else 1):
            raise ValueError(f"This agent takes one choice or one vector, not {action_spec}.")
        self.head = (Choice if discrete else Gaussian)(action_spec)
        self.networks = Networks(self.head.size)
        rate = optax.linear_schedule(1e-3, 0, updates * EPOCHS * MINIBATCHES)
        self.optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(rate, eps=1e-5))

    def init(self, key, observation):
        moments = ja.RunningMoments.init(jax.vmap(features)(observation)[0])
        params = self.networks.init(key, *self.inputs(moments, observation))
        return (params, self.optimizer.init(params)), moments, ja.ReturnScaler.init(LANES)

    def inputs(self, moments, observation):
        x = moments.normalize(jax.vmap(features)(observation), epsilon=1e-2, clip=5)
        return x, getattr(observation, "action_mask", None)

    def policy(self, agent, timestep, key):
        (params, _), moments, _ = agent
        outputs, value = self.networks.apply(params, *self.inputs(moments, timestep.observation))
        draw, action = self.head.sample(key, *outputs)
        return agent, action, (draw, self.head.score(draw, *outputs)[0], value)

    def random_policy(self, agent, timestep, key):
        if (legal := getattr(timestep.observation, "action_mask", None)) is not None:
            return agent, self.head.sample(key, jnp.where(legal, 0, -1e9), None)[1], None
        return agent, ja.specs.sample_spec_nest(self.head.spec, key, (LANES,)), None

    def loss(self, params, inputs, draw, old_log_probability, advantages, targets, valid):
        outputs, values = self.networks.apply(params, *inputs)
        log_probability, entropy = self.head.score(draw, *outputs)
        ratio = jnp.exp(log_probability - old_log_probability)
        gain = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages)
        return ja.masked_mean(0.5 * (values - targets) ** 2 - gain - ENTROPY * entropy, valid)

    def descend(self, learner, batch):
        params, state = learner
        changes, state = self.optimizer.update(jax.grad(self.loss)(params, *batch), state)
        return (optax.apply_updates(params, changes), state), None

    def update(self, agent, steps, key):
        learner, moments, scaler = agent
        inputs, next_inputs = (
            jax.vmap(self.inputs, (None, 0))(moments, x)
            for x in (steps.observation, steps.next_observation)
        )
        draw, log_probability, values = steps.extras
        scaler, rewards = scaler.update(steps, DISCOUNT)
        advantages, targets = ja.gae(
            rewards,
            values=values,
            next_values=self.networks.apply(learner[0], *next_inputs)[1],
            discount=DISCOUNT,
            lambda_=LAMBDA,
            **steps.ends,
        )
        advantages = ja.standardize(advantages, steps.valid)
        rows = (inputs, draw, log_probability, advantages, targets, steps.valid)

        def epoch(learner, key):
            batches = ja.minibatches(key, rows, MINIBATCHES, batch_dims=2)
            return jax.lax.scan(self.descend, learner, batches)

        learner, _ = jax.lax.scan(epoch, learner, jax.random.split(key, EPOCHS))
        seen = jax.vmap(jax.vmap(features))(steps.observation)
        return learner, moments.update(seen, steps.valid), scaler


def main(env, seed=0, updates=200, plot="ppo_suites.png", video=None):
    suite, _, name = env.partition("/")
    if suite not in SUITES:
        raise ValueError(f"Name the environment as suite/name, with a suite of {list(SUITES)}.")
    if video and suite not in FILMS:
        raise ValueError(f"--video needs a suite that can draw without a screen: {list(FILMS)}.")
    collector = ja.envs.make_collector(SUITES[suite](name), LANES)
    ppo = PPO(collector.action_spec, updates)

    @jax.jit  # The same program, whether the environment is written in JAX or runs on the host.
    def train(agent, state, tracker, key):
        state, _, steps = collector.collect(state, ppo.policy, agent, ROLLOUT)
        return ppo.update(agent, steps, key), state, *tracker.update(steps)

    params_key, env_key, judge_key, *keys = jax.random.split(jax.random.key(seed), 3 + updates)
    state, tracker, curve = collector.init(env_key), ja.EpisodeTracker.init(LANES), {}
    agent = ppo.init(params_key, state.timestep.observation)
    for i in (bar := trange(updates)):
        agent, state, tracker, episodes = train(agent, state, tracker, keys[i])
        if episodes.valid.any():
            score = float(episodes.mean_return)
            curve[(i + 1) * LANES * ROLLOUT] = score
            bar.set_description(f"return {score:.1f}")

    # Unlike mean_return, this also counts the episodes that LONGEST cuts short.
    random, trained = (
        float(collector.evaluate(judge_key, policy, agent, max_steps=LONGEST).returns.mean())
        for policy in (ppo.random_policy, ppo.policy)
    )
    print(f"Mean return over {LANES} episodes: {trained:.2f}; at random, {random:.2f}")
    axes = Figure(layout="constrained").subplots()
    axes.set(title=f"PPO on {env}", xlabel="environment steps", ylabel="mean episode return")
    axes.plot(curve.keys(), curve.values(), label="PPO")
    axes.axhline(random, color="grey", linestyle=":", label="random actions")
    axes.legend()
    axes.figure.savefig(plot)
    print(f"The learning curve is in {plot}")
    if video:
        FILMS[suite](name, partial(episode, judge_key, ppo.policy, agent), video)
        print(f"An episode is in {video}")
    return random, trained


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", required=True, metavar="SUITE/NAME")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--updates", type=int, default=200, help=f"of {LANES * ROLLOUT} steps each")
    parser.add_argument("--plot", default="ppo_suites.png")
    parser.add_argument(
        "--video",
        nargs="?",
        const="ppo_suites.gif",
        metavar="FILE",
        help="write an episode as a GIF",
    )
    main(**vars(parser.parse_args()))
