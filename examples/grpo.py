"""GRPO teaches a small transformer to use a tool, on sequences packed into lanes.

A prompt lists one to three keys. For each in turn the model writes a query, a tool replies with
that query's entry in a secret table, and the model writes an answer. It scores for each answer
that is its key's entry. With the model's own tokens in brackets, a perfect sequence is

    2 0 GO [2] 3 [3] [0] 1 [1]
"""

import argparse

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from tqdm import tqdm

import jaxagents as ja

DIGITS, GO, MOST_KEYS, ROWS = 4, 4, 3, 12
PROMPTS, GROUP, LANE_LENGTH, LANES, MINIBATCHES = 24, 8, 24, 64, 2
WIDTH, CLIP, ENTROPY = 32, 0.2, 0.03
head = ja.ActionHead(ja.specs.BoundedTensorSpec((), int, 0, DIGITS - 1))


class Transformer(nn.Module):
    """From `[T, B]` tokens to the logits of the digit that follows each."""

    @nn.compact
    def __call__(self, tokens, position, mask):
        x = nn.Embed(DIGITS + 1, WIDTH)(tokens.T) + nn.Embed(ROWS, WIDTH)(position.T)
        for _ in range(2):
            x += nn.MultiHeadAttention(num_heads=2)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(WIDTH)(nn.relu(nn.Dense(2 * WIDTH)(nn.LayerNorm()(x))))
        return nn.Dense(DIGITS, kernel_init=nn.initializers.zeros)(nn.LayerNorm()(x)).swapaxes(0, 1)


def logits(params, steps):
    mask = ja.attention_mask(steps.starts, valid=steps.valid)
    return Transformer().apply(params, steps.observation, steps.position, mask)


def pick(table, index):
    return jnp.take_along_axis(table, index[..., None], -1)[..., 0]


def generate(params, key, prompts, group):
    """Samples `group` sequences for each prompt. Row `t` sees token `t` and writes the next."""
    keys_key, table_key, key = jax.random.split(key, 3)
    size = (jnp.arange(prompts) % MOST_KEYS + 1).repeat(group)
    keys = jax.random.randint(keys_key, (prompts, MOST_KEYS), 0, DIGITS).repeat(group, 0)
    table = jax.random.randint(table_key, (prompts, DIGITS), 0, DIGITS).repeat(group, 0)

    time = jnp.arange(ROWS)[:, None]
    turn, part = jnp.divmod(time - size, 3)  # The parts of a turn: query, reply and answer.
    valid, last = turn < size, time == 4 * size - 1
    active = valid & (turn >= 0) & (part != 1)
    prompt = jnp.pad(keys.T, [(0, ROWS + 1 - MOST_KEYS), (0, 0)])
    prompt = jnp.where(jnp.arange(ROWS + 1)[:, None] < size, prompt, GO)
    blank = ja.Steps(prompt[:-1], prompt[1:], jnp.zeros(valid.shape), last, valid=valid)

    def write(tokens, row):
        t, key = row
        choice = head(logits(params, blank.replace(observation=tokens[:-1]))[t])
        given = jnp.where(turn[t] < 0, tokens[t + 1], pick(table, tokens[t] % DIGITS))
        drawn, _ = choice.sample(key)
        return tokens.at[t + 1].set(jnp.where(active[t], drawn, given)), choice.log_prob(drawn)

    tokens, log_p = jax.lax.scan(write, prompt, (time[:, 0], jax.random.split(key, ROWS)))
    due = jax.vmap(lambda i: pick(table, pick(keys, i)))(turn.clip(0, MOST_KEYS - 1))
    score = (active & (part == 2) & (tokens[1:] == due)).sum(0) / size
    steps = blank.replace(observation=tokens[:-1], action=tokens[1:], extras=log_p)
    return steps, active, score


def loss(params, lanes, active, advantages):
    choice = head(logits(params, lanes))
    ratio = jnp.exp(choice.log_prob(lanes.action) - lanes.extras)
    gain = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages)
    return -ja.masked_mean(gain + ENTROPY * choice.entropy(), active)


def main(seed=0, updates=600):
    rate = optax.linear_schedule(2e-3, 0, updates * MINIBATCHES)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(rate))

    def descend(learner, batch):
        params, optimizer_state = learner
        changes, optimizer_state = optimizer.update(jax.grad(loss)(params, *batch), optimizer_state)
        return (optax.apply_updates(params, changes), optimizer_state), None

    @jax.jit
    def update(learner, key):
        sample_key, order_key = jax.random.split(key)
        steps, active, score = generate(learner[0], sample_key, PROMPTS, GROUP)
        # Each score is measured against the others for its prompt, so there is no critic.
        groups = score.reshape(PROMPTS, GROUP)
        relative = jax.vmap(ja.standardize)(groups, jnp.ones_like(groups, bool)).ravel()
        advantages = ja.discounted_returns(
            jnp.where(steps.terminated, relative, 0), discount=1.0, active=active, **steps.ends
        )
        # Sequences of 4, 8 and 12 rows fill these lanes exactly: a third fewer rows than padded.
        lanes = ja.to_lanes(steps, length=LANE_LENGTH, num_lanes=LANES)
        rows = (lanes, *lanes.pack((active, advantages)))
        batches = ja.minibatches(order_key, rows, MINIBATCHES, axis=1)
        return jax.lax.scan(descend, learner, batches)[0], score.mean()

    params_key, judge_key, *keys = jax.random.split(jax.random.key(seed), 2 + updates)
    judge = jax.jit(lambda params: generate(params, judge_key, 900, 1)[2].mean())
    token = jnp.zeros((1, 1), int)
    params = Transformer().init(params_key, token, token, None)
    learner, before = (params, optimizer.init(params)), float(judge(params))
    for key in (bar := tqdm(keys)):
        learner, score = update(learner, key)
        bar.set_description(f"score {score:.2f}")
    after = float(judge(learner[0]))
    print(f"Share of right answers on 900 prompts: {before:.3f} before, {after:.3f} after")
    return before, after


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))
