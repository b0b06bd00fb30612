"""A contextual bandit with per-arm features, learnt by LinUCB.

Each round offers a user and between one and ten items. Specs describe the round, draw it, check
it, and pick among the items on offer for the random baseline. Run: python examples/bandit.py
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxagents import specs
from jaxagents.specs import bandit_spec_utils as bandit

MAX_ARMS = 10
NOISE = 0.3

OBSERVATION_SPEC = bandit.create_per_arm_observation_spec(
    global_dim=4, per_arm_dim=5, max_num_actions=MAX_ARMS, add_num_actions_feature=True
)
ACTION_SPEC = specs.BoundedTensorSpec((), np.int32, 0, MAX_ARMS - 1)
USER_DIM, ITEM_DIM = bandit.get_context_dims_from_spec(OBSERVATION_SPEC, True)
NUM_FEATURES = USER_DIM * ITEM_DIM


def observe(key):
    """One round. The limits keep the features in [-1, 1]; the arm count has bounds of its own."""
    features_key, count_key = jax.random.split(key)
    features = dict(OBSERVATION_SPEC)
    count = features.pop(bandit.NUM_ACTIONS_FEATURE_KEY)
    observation = specs.sample_spec_nest(features, features_key, minimum=-1, maximum=1)
    observation[bandit.NUM_ACTIONS_FEATURE_KEY] = specs.sample_spec_nest(count, count_key)
    return observation


def arm_features(observation):
    """`[MAX_ARMS, NUM_FEATURES]` products, so that the best item depends on the user."""
    user, items = observation[bandit.GLOBAL_FEATURE_KEY], observation[bandit.PER_ARM_FEATURE_KEY]
    return jnp.einsum("u,ai->aui", user, items).reshape(MAX_ARMS, NUM_FEATURES)


def choose(model, features, on_offer):
    """The arm whose reward could plausibly be highest: the estimate plus its uncertainty."""
    covariance, moment = model
    estimate = features @ covariance @ moment
    uncertainty = jnp.sqrt(jnp.sum(features @ covariance * features, axis=1))
    return jnp.argmax(jnp.where(on_offer, estimate + uncertainty, -jnp.inf))


def learn(model, feature, reward):
    """One step of ridge regression, by the Sherman-Morrison formula."""
    covariance, moment = model
    gain = covariance @ feature
    return covariance - jnp.outer(gain, gain) / (1 + feature @ gain), moment + reward * feature


@functools.partial(jax.jit, static_argnames="num_rounds")
def run(key, num_rounds):
    """Returns the regret of each round, `[num_rounds]`, for LinUCB and for a random choice."""
    taste_key, rounds_key = jax.random.split(key)
    taste = jax.random.normal(taste_key, (NUM_FEATURES,))  # What the learner has to find out.

    def play(model, key):
        observe_key, noise_key, random_key = jax.random.split(key, 3)
        observation = observe(observe_key)
        features = arm_features(observation)
        on_offer = jnp.arange(MAX_ARMS) < observation[bandit.NUM_ACTIONS_FEATURE_KEY]
        worth = jnp.where(on_offer, features @ taste, -jnp.inf)

        arm = choose(model, features, on_offer)
        reward = worth[arm] + NOISE * jax.random.normal(noise_key)
        # The spec promises one arm at least, so the mask needs no check.
        random_arm = specs.sample_masked(ACTION_SPEC, on_offer, random_key, check=False)
        regrets = worth.max() - worth[arm], worth.max() - worth[random_arm]
        return learn(model, features[arm], reward), regrets

    model = jnp.eye(NUM_FEATURES), jnp.zeros(NUM_FEATURES)
    return jax.lax.scan(play, model, jax.random.split(rounds_key, num_rounds))[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    key = jax.random.key(parser.parse_args().seed)
    specs.validate(OBSERVATION_SPEC, observe(key))

    regret, random_regret = (np.asarray(x) for x in run(key, num_rounds=2000))
    print("Mean regret a round\n     rounds  LinUCB  random")
    for start, stop in (0, 20), (20, 100), (100, 500), (500, 2000):
        means = regret[start:stop].mean(), random_regret[start:stop].mean()
        print(f"{f'{start + 1}-{stop}':>11}  {means[0]:6.3f}  {means[1]:6.3f}")


if __name__ == "__main__":
    main()
