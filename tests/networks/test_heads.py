import itertools
import pickle
from collections import OrderedDict
from operator import itemgetter
from statistics import NormalDist

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import chi2

import jaxagents as ja
from jaxagents import specs
from jaxagents.specs import BoundedArraySpec, BoundedTensorSpec, TensorSpec

KEY, ROWS, DRAWS = jax.random.key(0), 5, 20_000
GEAR = BoundedTensorSpec((), np.int32, -1, 2)
KEYS = BoundedTensorSpec((2, 2), np.int16, [[0, 5], [-3, 1]], [[1, 7], [-3, 4]])
STICK = BoundedTensorSpec((2,), np.float32, [0, -3], [10, -1])
NEST = {"stick": STICK, "gear": GEAR, "more": (TensorSpec((2,), bool), KEYS)}
# Each discrete entry of NEST in the outputs' order: its first output, its minimum and its count.
ENTRIES = [(0, -1, 4), (4, 0, 2), (6, 0, 2), (8, 0, 2), (10, 5, 3), (13, -3, 1), (14, 1, 4)]


def close(found, due, tolerance=2e-5):
    np.testing.assert_allclose(found, due, rtol=tolerance, atol=tolerance, equal_nan=False)


def random_case(seed):
    """Outputs, log scales and a mask for NEST. Every entry may take its minimum."""
    rng = np.random.default_rng(seed)
    gear, keys = (rng.random((ROWS, *shape, 4)) < 0.6 for shape in [(), (2, 2)])
    gear[..., 0] = keys[..., 0] = True
    mask = {"stick": None, "gear": gear, "more": (None, keys)}
    return rng.normal(size=(ROWS, 20)), rng.normal(size=(ROWS, 2)) / 2, mask


def chances(outputs, mask, row):
    """Each discrete entry's chances in one row of NEST, in float64."""
    flags = [mask["gear"][row], [1, 1], [1, 1], *mask["more"][1][row].reshape(4, 4)]
    for (first, _, count), allowed in zip(ENTRIES, flags, strict=True):
        weights = np.exp(outputs[row, first : first + count]) * allowed[:count]
        yield weights / weights.sum()


def discrete_values(action, row):
    return np.concatenate([np.ravel(x[row]) for x in (action["gear"], *action["more"])])


@jax.jit
def figures(choice, other):
    action, draw = choice.sample(KEY)
    return action, draw, choice.log_prob(draw), choice.entropy(KEY), choice.kl(other), choice.mode()


def assert_chi_square(values, due):
    counts, due = np.bincount(np.ravel(values), minlength=len(due)), np.asarray(due)
    assert not counts[due == 0].any()
    counts, due = counts[due > 0], due[due > 0] / due.sum() * counts.sum()
    assert chi2.sf(((counts - due) ** 2 / due).sum(), len(due) - 1.0) > 1e-3


def divergence(p, q):
    return sum(a * np.log(a / b) for a, b in zip(p, q, strict=True) if a)


@pytest.mark.parametrize("squash", [False, True])
def test_a_nest_agrees_with_float64_formulas(squash, x64):
    head, tolerance = ja.ActionHead(NEST, squash=squash), 1e-11 if x64 else 2e-5
    assert (head.size, head.num_scales) == (20, 2)
    (outputs, log_scale, mask), (theirs, their_scale, _) = random_case(0), random_case(1)
    choice = head(outputs, log_scale=log_scale, mask=mask)
    found = figures(choice, head(theirs, log_scale=their_scale, mask=mask))
    action, draw, log_prob, entropy, kl, mode = jax.device_get(found)
    specs.validate(NEST, action), specs.validate(NEST, mode)

    def act(x):
        return np.array([5, -2]) + np.array([5, 1]) * (np.tanh(x) if squash else x.clip(-1, 1))

    for row in range(ROWS):
        ours, others = (list(chances(x, mask, row)) for x in (outputs, theirs))
        lows = np.array([low for _, low, _ in ENTRIES])
        columns = discrete_values(action, row) - lows
        assert (discrete_values(mode, row) - lows).tolist() == [p.argmax() for p in ours]
        x, mean, scale = draw["stick"]["raw"][row], outputs[row, 18:], np.exp(log_scale[row])
        close(action["stick"][row], act(x))
        close(mode["stick"][row], act(mean))

        slope = np.log(1 - np.tanh(np.float64(x)) ** 2).sum() * squash
        due = sum(np.log(p[i]) for p, i in zip(ours, columns, strict=True))
        due += np.log([NormalDist(mean[i], scale[i]).pdf(float(x[i])) for i in range(2)]).sum()
        close(log_prob[row], due - slope, tolerance)
        due = -sum(divergence(p, np.ones_like(p)) for p in ours)
        due += np.log(2 * np.pi * np.e * scale**2).sum() / 2
        close(entropy[row], due + slope, tolerance)
        spread, shift = np.exp(their_scale[row]), mean - theirs[row, 18:]
        due = np.log(spread / scale) + (scale**2 + shift**2) / (2 * spread**2) - 0.5
        close(kl[row], due.sum() + sum(map(divergence, ours, others)), tolerance)


@pytest.mark.lenient
@pytest.mark.parametrize("kind", ["categorical", "epsilon-greedy", "normal", "squashed"])
def test_it_agrees_with_distrax(kind):
    distrax = pytest.importorskip("distrax")
    discrete = kind in ("categorical", "epsilon-greedy")
    spec = BoundedTensorSpec((), int, 0, 3) if discrete else BoundedTensorSpec(4, float, -1, 1)
    head = ja.ActionHead(spec, squash=kind == "squashed")

    def both(x, log_scale):
        if kind == "categorical":
            return head(x), distrax.Categorical(x)
        if kind == "epsilon-greedy":  # Rounding makes ties.
            return head.epsilon_greedy(x.round(), 0.2), distrax.EpsilonGreedy(x.round(), 0.2)
        theirs = distrax.MultivariateNormalDiag(x, jnp.exp(log_scale))
        if kind == "squashed":
            theirs = distrax.Transformed(theirs, distrax.Block(distrax.Tanh(), 1))
        return head(x, log_scale=log_scale), theirs

    @jax.jit
    def compare(numbers):
        (p, their_p), (q, their_q) = both(*numbers[:2]), both(*numbers[2:])
        action, _ = q.sample(KEY)
        pairs = [(p.log_prob(head.draw_of(action)), their_p.log_prob(action))]
        if kind != "squashed":
            pairs += [(p.entropy(), their_p.entropy()), (p.kl(q), their_p.kl_divergence(their_q))]
        return pairs

    for ours, theirs in compare(np.random.default_rng(0).normal(size=(4, ROWS, 4)) / 2):
        close(ours, theirs, 1e-4)


def test_entries_are_drawn_by_their_chances_and_independently():
    outputs, _, mask = random_case(2)
    mask = jax.tree.map(itemgetter(0), mask)  # With no batch axes, it serves every row.
    choice = ja.ActionHead(NEST)(np.tile(outputs[0], (DRAWS, 1)), log_scale=[0, -1], mask=mask)
    action, draw = jax.device_get(choice.sample(KEY))
    due = list(chances(outputs, jax.tree.map(itemgetter(None), mask), 0))
    values = np.column_stack([x.reshape(DRAWS, -1) for x in (action["gear"], *action["more"])])
    columns = list((values - [low for _, low, _ in ENTRIES]).T)
    for noise in ((draw["stick"]["raw"] - outputs[0, 18:]) / np.exp([0, -1])).T:
        columns.append(np.searchsorted(NormalDist().quantiles(4), noise))  # Its quartile.
        due.append(np.full(4, 0.25))
    for (x, p), (y, q) in itertools.combinations(zip(columns, due, strict=True), 2):
        if np.count_nonzero(joint := np.outer(p, q).ravel()) > 1:
            assert_chi_square(x * len(q) + y, joint)


def test_two_like_leaves_get_different_noise():
    (a, b), _ = ja.ActionHead((GEAR, GEAR))(np.zeros((DRAWS, 8))).sample(KEY)
    assert_chi_square(4 * (np.asarray(a) + 1) + np.asarray(b) + 1, np.ones(16))


@pytest.mark.parametrize(
    ("epsilon", "due"),
    [(0, [0, 0.5, 0, 0.5]), (0.3, [0.1, 0.45, 0, 0.45]), (1, [1 / 3, 1 / 3, 0, 1 / 3])],
)
def test_epsilon_greedy_shares_ties_and_explores_only_what_is_legal(epsilon, due):
    q_values = np.tile([-np.inf, 2, np.nan, 2], (DRAWS, 1))
    choice = ja.ActionHead(GEAR).epsilon_greedy(q_values, epsilon, mask=np.array([1, 1, 0, 1]))
    assert_chi_square(np.asarray(choice.sample(KEY)[0]) + 1, due)
    close(np.exp(choice.log_prob(np.arange(DRAWS) % 4 - 1))[:4], due)
    assert not choice.mode().any()  # The first of the best, even where all are as likely.


def test_each_row_may_have_its_own_epsilon(x64):
    head = ja.ActionHead(BoundedTensorSpec((2,), int, 0, [1, 2]))
    epsilon, q_values = np.array([0.0, 0.6]), np.array([[0, 1, 0, 0, 1]] * 2, np.int8)
    choice = head.epsilon_greedy(q_values, epsilon)
    assert choice.mode().tolist() == [[1, 2]] * 2
    close(np.exp(choice.log_prob(choice.mode())), [1, 0.7 * 0.6])


def total(outputs, log_scale, mask, head):
    """A sum of every figure and of the continuous action, to differentiate."""
    choice = head(outputs, log_scale=log_scale, mask=mask)
    action, _, *numbers, _ = figures(choice, head(2 * outputs, log_scale=0.5, mask=mask))
    return sum(numbers).sum() + action["stick"].sum()


gradients = jax.jit(jax.value_and_grad(total, (0, 1)))  # The head is a pytree with no leaves.


def test_what_is_behind_a_mask_reaches_nothing():
    head, (outputs, log_scale, mask) = ja.ActionHead(NEST, squash=True), random_case(3)
    hidden = np.zeros((ROWS, 20), bool)
    hidden[:, :18] = [np.concatenate(list(chances(outputs, mask, i))) == 0 for i in range(ROWS)]
    due = gradients(outputs, log_scale, mask, head)
    assert hidden.any() and not np.asarray(due[1][0])[hidden].any()
    for poison in (np.nan, np.inf, -np.inf, 1e30):
        found = gradients(np.where(hidden, poison, outputs), log_scale, mask, head)
        chex.assert_trees_all_equal(found, due)


@pytest.mark.parametrize(("size", "log_scale"), [(1e4, 0), (30, -20), (1, 10)])
def test_gradients_are_finite_at_saturation(size, log_scale):
    outputs, scales, mask = random_case(4)
    head = ja.ActionHead(NEST, squash=True)
    chex.assert_tree_all_finite(gradients(size * outputs, scales + log_scale, mask, head))


def test_gradients_agree_with_differences():
    outputs, log_scale, mask = random_case(5)
    head, (along, up, _) = ja.ActionHead(NEST, squash=True), random_case(6)
    _, (by_outputs, by_scale) = gradients(outputs, log_scale, mask, head)
    ends = [gradients(outputs + h * along, log_scale + h * up, mask, head) for h in (1e-3, -1e-3)]
    slope = np.vdot(by_outputs, along) + np.vdot(by_scale, up)
    close(slope, (ends[0][0] - ends[1][0]) / 2e-3, 5e-3)


def test_an_entry_that_is_allowed_nothing_takes_its_minimum_and_adds_nothing():
    head, (outputs, log_scale, mask) = ja.ActionHead(NEST, squash=True), random_case(7)
    forced = mask | {"gear": np.tile([True, False, False, False], (ROWS, 1))}
    idle, poisoned = mask | {"gear": np.zeros((ROWS, 4), bool)}, outputs.copy()
    poisoned[:, :4] = np.nan
    due = gradients(outputs, log_scale, forced, head)
    chex.assert_trees_all_close(gradients(poisoned, log_scale, idle, head), due, atol=1e-5)

    head, nothing = ja.ActionHead(GEAR), np.zeros(4, bool)
    for choice in (
        head(poisoned[0, :4], mask=nothing),
        head.epsilon_greedy([0] * 4, 0, mask=nothing),
    ):
        assert choice.sample(KEY)[0] == choice.mode() == -1
        assert choice.log_prob(99) == choice.entropy() == 0
        assert choice.kl(head(np.ones(4))) == head(np.ones(4)).kl(choice) == 0


def test_what_cannot_be_drawn_has_no_chance():
    head = ja.ActionHead(BoundedTensorSpec((), np.int8, 3, 5))
    choice = head(np.tile([0, -np.inf, 0], (5, 1)))  # A logit of -inf is as good as a mask.
    assert np.exp(choice.log_prob(np.array([2, 3, 4, 6, 259]))).tolist() == [0, 0.5, 0, 0, 0]
    close(choice.entropy(), np.log(2))
    assert np.isposinf(head(np.zeros((5, 3))).kl(choice)).all()


def test_a_legal_nan_spoils_its_own_row_and_still_gives_a_legal_action():
    head, outputs = ja.ActionHead(GEAR), np.array([[0, 0, np.nan, 0], [0, 0, 0, 0]])
    mask = np.array([False, True, True, True])
    for choice in head(outputs, mask=mask), head.epsilon_greedy(outputs, 0.1, mask=mask):
        action, draw = choice.sample(KEY)
        assert (action > -1).all()
        assert np.isnan([choice.log_prob(draw), choice.entropy()]).tolist() == [[True, False]] * 2


def test_a_squashed_density_has_mass_one_and_its_entropy_is_unbiased():
    head = ja.ActionHead(BoundedTensorSpec((), np.float32, 2, 8), squash=True)
    choice = head(np.full((DRAWS, 1), 0.4), log_scale=-0.3)
    unit = (np.arange(DRAWS) + 0.5) / DRAWS * 2 - 1
    logs = np.float64(choice.log_prob(head.draw_of(5 + 3 * unit)))
    close(2 * np.exp(logs).mean(), 1, 1e-4)
    close(choice.entropy(KEY).mean(), -2 * (np.exp(logs) * logs).mean(), 0.015)


def test_the_draw_is_scored_and_not_the_clipped_action():
    choice = ja.ActionHead(STICK)(np.array([9.0, -9.0]))
    action, draw = choice.sample(KEY)
    assert action.tolist() == [10, -3] and choice.log_prob(draw) > -10
    with pytest.raises(TypeError, match=r"draw: expected a draw, found a continuous.*draw_of"):
        choice.log_prob(action)


@pytest.mark.parametrize("kind", [BoundedTensorSpec, BoundedArraySpec])
def test_an_entry_has_its_own_units_unless_both_bounds_are_finite(kind, x64):
    largest = np.finfo(np.float32).max
    spec = kind((5,), np.float64, [0, 0, -np.inf, -largest, 3], [4, np.inf, 1, largest, 3])
    head = ja.ActionHead(spec)
    actions = head(np.array([[0.5] * 5, [7] * 5, [-7] * 5])).mode()
    assert actions.tolist() == [[3, 0.5, 0.5, 0.5, 3], [4, 7, 1, 7, 3], [0, 0, -7, -7, 3]]
    assert head.draw_of(actions)["raw"][1].tolist() == [1, 7, 1, 7, 0]


def test_recorded_actions_at_the_bounds_have_finite_draws(x64):
    head = ja.ActionHead(STICK, squash=True)
    recorded = np.array([[0, -1], [10.001, -3], [2.5, -1.5]])
    draw = head.draw_of(recorded)
    chex.assert_tree_all_finite(head(np.zeros((3, 2))).log_prob(draw))
    close(head(draw["raw"]).mode(), recorded.clip(STICK.minimum, STICK.maximum))


@pytest.mark.parametrize(
    "spec",
    [
        BoundedTensorSpec((), np.int8, -128, 127),
        BoundedTensorSpec((2,), np.uint32, 2**32 - 3, 2**32 - 1),
        BoundedTensorSpec((), np.int64, 5, 5),
        BoundedTensorSpec((0,), np.int32, 0, 1),
        BoundedTensorSpec((2,), bool, [False, True], True),
        TensorSpec((), np.uint8),
    ],
    ids=str,
)
def test_the_last_logit_is_the_maximum_in_any_dtype(spec):
    head = ja.ActionHead(spec)
    choice = head(100.0 * np.arange(head.size))
    action, draw = choice.sample(KEY)
    assert action.dtype == jax.dtypes.canonicalize_dtype(spec.dtype) and action.shape == spec.shape
    assert (np.asarray(action) == getattr(spec, "maximum", 255)).all()
    assert choice.log_prob(draw) == 0


def test_bfloat16_outputs_are_summed_in_float32():
    head = ja.ActionHead((TensorSpec((1000,), bool), TensorSpec((1000,), jnp.bfloat16)))
    choice = head(np.zeros(3000, jnp.bfloat16), log_scale=np.ones((), jnp.bfloat16))
    close(choice.entropy(), 1000 * (np.log(2) + np.log(2 * np.pi * np.e**3) / 2))
    assert choice.mode()[1].dtype == jnp.bfloat16


def test_gymnasiums_spaces_take_its_actions_and_it_takes_their_masks():
    spaces = pytest.importorskip("gymnasium").spaces
    parts = OrderedDict(
        turn=spaces.Discrete(3, start=-1),
        keys=spaces.MultiDiscrete([2, 3], start=[1, 4]),
        bits=spaces.MultiBinary(2),
        aim=spaces.Box(0, 2, (1,)),
    )
    head = ja.ActionHead(specs.from_gymnasium(space := spaces.Dict(parts)))
    turn, keys = np.int8([1, 0, 0]), (np.int8([0, 1]), np.int8([0, 0, 1]))
    mask = {"turn": turn, "keys": keys, "bits": np.int8([[0, 1], [1, 0]]), "aim": None}
    action, _ = jax.device_get(head(np.zeros(head.size), mask=mask).sample(KEY))
    due = space.sample(mask | {"bits": np.int8([1, 0])})
    assert action in space
    assert all(np.array_equal(action[name], due[name]) for name in ("turn", "keys", "bits"))


def test_outputs_follow_the_leaves_in_jaxs_order():
    head = ja.ActionHead(OrderedDict(b=TensorSpec(()), a={"z": GEAR, "y": TensorSpec((2, 2))}))
    mode = head(np.arange(9.0), mask={"a": {"y": None, "z": [1, 1, 0, 0]}, "b": None}).mode()
    assert (mode["b"], mode["a"]["y"].tolist(), mode["a"]["z"]) == (0, [[1, 2], [3, 4]], 0)


def test_a_choice_can_be_mapped_sliced_and_pickled():
    head, (outputs, log_scale, mask) = ja.ActionHead(NEST), random_case(0)
    whole = head(outputs, log_scale=log_scale, mask=mask)
    mapped = jax.vmap(lambda x, s, m: head(x, log_scale=s, mask=m))(outputs, log_scale, mask)
    chex.assert_trees_all_equal(mapped, whole, pickle.loads(pickle.dumps(whole)))
    close(jax.tree.map(itemgetter(2), whole).entropy(), whole.entropy()[2])
    assert head(outputs[:0]).entropy().shape == (0,)


def test_a_changing_number_or_an_equal_head_compiles_nothing(caplog):
    def call(number):
        ja.ActionHead(GEAR).epsilon_greedy(np.zeros(4), number).sample(KEY)
        ja.ActionHead({"stick": STICK})(np.zeros(2), log_scale=number).entropy()

    call(0.5)
    with jax.log_compiles():
        call(0.25)
        assert not caplog.records
        ja.ActionHead(STICK.replace(maximum=77))(np.zeros(2))
    assert caplog.records


def test_heads_that_differ_only_in_bounds_or_squash_are_told_apart():
    heads = [ja.ActionHead(STICK), ja.ActionHead(STICK.replace(maximum=20))]
    heads.append(ja.ActionHead(STICK, squash=True))
    close([head(np.ones(2)).mode()[0] for head in heads], [10, 20, 5 + 5 * np.tanh(1)])


def test_a_traced_mask_of_other_numbers_gives_nan_and_needs_no_callback():
    entropy = jax.jit(lambda mask: ja.ActionHead(GEAR)(jnp.zeros(4), mask=mask).entropy())
    close(entropy(np.array([1.0, 0, 0, 1])), np.log(2))
    assert np.isnan(entropy(additive := np.array([0, -np.inf, -np.inf, 0])))
    assert "callback" not in entropy.lower(additive).as_text()


def real_game(suite):
    if suite == "pgx":
        return pytest.importorskip("pgx").make("tic_tac_toe")
    if suite == "jumanji":
        return pytest.importorskip("jumanji").make("Snake-v1")
    if suite == "jaxmarl":
        return pytest.importorskip("jaxmarl").make("hanabi")
    from pettingzoo import make
    from pettingzoo.utils.conversions import turn_based_aec_to_parallel

    return [turn_based_aec_to_parallel(make("aec", "classic/tictactoe-v3")) for _ in range(2)]


@pytest.mark.suites
@pytest.mark.lenient
@pytest.mark.parametrize("suite", ["pgx", "jumanji", "jaxmarl", "pettingzoo"])
def test_a_collectors_mask_gives_legal_actions_with_their_chances(suite):
    collector = ja.envs.make_collector(real_game(suite), 2)
    head = ja.ActionHead(collector.action_spec)

    def policy(_, timestep, key):
        seen = timestep.observation
        mask = seen["action_mask"] if isinstance(seen, dict) else seen.action_mask
        choice = head(jnp.zeros((2, head.size)), mask=mask)
        action, draw = choice.sample(key)
        return None, action, (mask, choice.log_prob(draw))

    steps = jax.device_get(collector.collect(collector.init(KEY), policy, None, 20)[2])
    mask, log_prob = steps.extras
    assert not mask.all()
    assert (np.take_along_axis(mask, steps.action[..., None], -1)[..., 0] == mask.any(-1)).all()
    close(log_prob, -np.log(mask.sum(-1).clip(1)).reshape(20, 2, -1).sum(-1))


@pytest.mark.parametrize(
    ("spec", "squash", "error", "message"),
    [
        ({"a": TensorSpec(())}, True, ValueError, r"action_spec\['a'\]: expected finite bounds"),
        (STICK.replace(maximum=[1, np.inf]), True, ValueError, "finite bounds to squash"),
        (BoundedArraySpec((), np.float32, 0), True, ValueError, "finite bounds to squash"),
        (TensorSpec((), np.int32), False, ValueError, r"at most 2\*\*24 values.*Narrow"),
        (BoundedArraySpec((), np.uint64), False, ValueError, "values to list"),
        (BoundedTensorSpec(10**6, int, 0, 999), False, ValueError, "values to list"),
        (TensorSpec((None,)), False, ValueError, "known dimensions"),
        (TensorSpec((None,), bool), False, ValueError, "known dimensions"),
        (TensorSpec((), np.complex64), False, TypeError, "real floats"),
        ({}, False, ValueError, "at least one spec"),
        (4, False, TypeError, "action_spec: expected an ArraySpec"),
    ],
)
def test_a_bad_spec_is_refused(spec, squash, error, message):
    with pytest.raises(error, match=message):
        ja.ActionHead(spec, squash=squash)


GEARS, STICKS = ja.ActionHead(GEAR), ja.ActionHead(STICK, squash=True)
FAR = ja.ActionHead(BoundedTensorSpec((), np.int64, 2**31 - 2, 2**31 + 1))
X = np.zeros((3, 4))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: GEARS(X.T), ValueError, r"outputs: expected shape \[..., 4\], found \(4, 3\)"),
        (lambda: GEARS(0.0), ValueError, "outputs: expected shape"),
        (lambda: GEARS(X * 1j), TypeError, "outputs: expected real"),
        (lambda: GEARS(X, mask=np.ones((3, 5))), ValueError, r"mask: expected shape \(4,\)"),
        (lambda: GEARS(X, mask=np.ones((1, 4))), ValueError, r"mask: expected shape \(3, 4\)"),
        (lambda: GEARS(X[0], mask=X), ValueError, r"mask: expected shape \(4,\)"),
        (lambda: GEARS(X, mask=X - np.inf), ValueError, "mask: expected booleans"),
        (lambda: GEARS(X, mask={"a": X}), TypeError, "mask"),
        (lambda: STICKS(X[:, :2], mask=X), ValueError, "Only discrete actions can be masked"),
        (lambda: STICKS(X[:, :2], log_scale=X[:, 0]), ValueError, r"log_scale: .*\(3, 2\)"),
        (lambda: STICKS(X[0, :2], log_scale=X[:, :2]), ValueError, "log_scale"),
        (lambda: STICKS(X[:, :2]).entropy(), TypeError, "the key of a squashed entropy"),
        (lambda: STICKS.epsilon_greedy(X[:, :2], 0.1), ValueError, "a discrete action_spec"),
        (lambda: STICKS.draw_of(X), ValueError, r"action: .*shape \(2,\)"),
        (lambda: GEARS.epsilon_greedy(X.T, 0.1), ValueError, "q_values: expected shape"),
        (lambda: GEARS.epsilon_greedy(X, 1.5), ValueError, r"epsilon: .*\[0, 1\]"),
        (lambda: GEARS.epsilon_greedy(X, X[0]), ValueError, r"epsilon: expected shape \(3,\)"),
        (lambda: GEARS(X).sample(0), TypeError, "key: expected a random key"),
        (lambda: GEARS(X).log_prob(np.zeros((3, 1), int)), ValueError, r"draw: .*shape \(3,\)"),
        (lambda: GEARS(X).log_prob(X[:, 0]), TypeError, "draw: expected integers"),
        (lambda: GEARS(X[0]).log_prob(np.int64(2**32)), ValueError, "draw: .*fit int32"),
        (lambda: GEARS(X).kl(GEARS(X[:1])), ValueError, "other"),
        (lambda: GEARS(X).kl(ja.ActionHead(TensorSpec(2, bool))(X)), ValueError, "other"),
        (lambda: FAR(X).mode(), ValueError, "bounds of action_spec"),
    ],
)
def test_bad_input_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_traced_epsilon_that_decays_past_zero_acts_greedily():
    choice = jax.jit(ja.ActionHead(GEAR).epsilon_greedy)(jnp.array([0.0, 1, 5, 2]), -1e-7)
    assert choice.sample(KEY)[0] == choice.mode() == 1
