"""`envs.check` finds each planted fault, and says nothing of sound environments."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja
from tests.envs import compiled_suites, host_suites

pytestmark = pytest.mark.lenient


def seen(place):
    return {"place": place[None], "action_mask": jnp.array([False, True, place < 0.5])}


def reset(key, params):
    place = jax.random.uniform(key, maxval=0.1)
    return (place, 0), seen(place)


def step(key, state, action, params):
    place, clock = state[0] + 0.1 * action, state[1] + 1
    is_legal = seen(state[0])["action_mask"][action]
    return (place, clock), seen(place), jnp.where(is_legal, 1, jnp.nan), place > 0.9, clock > 7, {}


DECLARED = {
    "place": ja.specs.BoundedTensorSpec((1,), np.float32, 0, 1.1),
    "action_mask": ja.specs.TensorSpec((3,), bool),
}
SOUND = ja.envs.Env(
    reset, step, ja.specs.BoundedTensorSpec((), np.int32, 0, 2), observation_spec=DECLARED
)


def changed(**changes):
    """`SOUND`, with each named result of its step replaced by a function of its new state."""

    def other(*args):
        names = ("state", "seen", "reward", "terminated", "truncated", "info")
        result = dict(zip(names, step(*args), strict=True))
        return tuple((result | {k: f(*result["state"]) for k, f in changes.items()}).values())

    return SOUND.replace(step=other)


def declaring(place):
    return SOUND.replace(observation_spec=DECLARED | {"place": place})


def never(*_):
    return False


@pytest.mark.parametrize(
    ("maximum", "mask", "legal"),
    [
        ([2, 3], [[0, 1, 0], [1, 0, 0]], [2, 1]),  # A row for each entry.
        ([3, 2], [[0, 0], [0, 0], [0, 1]], [3, 2]),  # A flag for each combination.
    ],
)
def test_actions_keep_to_the_mask_of_two_entries(maximum, mask, legal):
    def begin(key, params):
        return 0, {"noise": jax.random.uniform(key), "action_mask": jnp.array(mask, bool)}

    spec = ja.specs.BoundedTensorSpec((2,), np.int32, 1, maximum)
    env = ja.envs.Env(begin, lambda key, *_: (*begin(key, None), 0.0, True, False, {}), spec)
    assert (ja.envs.check(env, num_steps=4).action == np.array(legal)).all()


def test_a_sound_environment_gets_no_word_and_legal_actions():
    steps = ja.envs.check(SOUND, num_steps=40)
    assert steps.shape == (40, 8) and set(np.unique(steps.action)) == {1, 2}


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (changed(reward=lambda _, t: 1 / (t - 3)), "reward in lane 0 at step 2: .*finite.*inf"),
        (
            declaring(ja.specs.BoundedTensorSpec((1,), np.float32, 0, 0.9)),
            r"next_observation\['place'\]\[0\] in lane \d at step \d: .*from 0.0 to 0.9",
        ),
        (declaring(ja.specs.TensorSpec((2,))), r"\['place'\].*float32\[2\], found float32\[1\]"),
    ],
)
def test_what_is_certainly_wrong_is_an_error(env, message):
    with pytest.raises(ValueError, match=message):
        ja.envs.check(env, num_steps=40)


def resets_itself(key, state, action, params):
    state, _, *rest = step(key, state, action, params)
    return state, seen(jnp.where(rest[1] | rest[2], 0.0, state[0])), *rest


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (SOUND.replace(reset=lambda *_: reset(jax.random.key(0), None)), "starts alike"),
        (changed(terminated=never, truncated=never).replace(observation_spec=None), "no episode"),
        (changed(terminated=lambda _, t: t == 3), "terminates after 3 steps.*truncated"),
        (SOUND.replace(restart=lambda k, s, _: ((0.0, 9), reset(k, None)[1])), "at once"),
        (
            SOUND.replace(step=resets_itself, restart=lambda *_: ((0, 0), seen(jnp.zeros(())))),
            "final observation equals",
        ),
    ],
)
def test_what_is_probably_wrong_gets_one_warning(env, message):
    with pytest.warns(UserWarning, match=message) as caught:
        ja.envs.check(env, num_steps=40)
    assert len(caught) == 1 and caught[0].filename == __file__


def test_a_host_environment_that_ignores_its_seed_is_an_error():
    gymnasium = pytest.importorskip("gymnasium")

    class Unseeded(gymnasium.Wrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset()

    with pytest.raises(ValueError, match=r"observation\[0\] in lane 0 at step 0.*seed"):
        ja.envs.check(Unseeded(gymnasium.make("CartPole-v1")), num_steps=40)
    for name in ("CartPole-v1", "FrozenLake-v1", "Pendulum-v1"):
        ja.envs.check(gymnasium.make_vec(name, 2), num_steps=250)


SAMPLE = [compiled_suites.gymnax, compiled_suites.jumanji_agents, compiled_suites.pgx_turns]
SAMPLE += [compiled_suites.jaxmarl_wrapped, *host_suites.CASES[3:]]


@pytest.mark.suites
@pytest.mark.parametrize("case", SAMPLE)
def test_the_suites_get_no_false_error(case):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert ja.envs.check(case()[0], num_steps=40).valid.any()
    said = [str(x.message) for x in caught if "envs.check" in str(x.message)]
    assert all("terminates after" in text for text in said)
