import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxagents import envs, specs
from jaxagents.specs import BoundedArraySpec, BoundedTensorSpec, TensorSpec, array_spec, tensor_spec
from jaxagents.specs.sampling import read_mask

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "bfloat16", "float32", "float64"]
DRAWS = 300


def device_draws(spec, compiled=True):
    def draw(seed):
        return specs.sample_spec_nest(spec, seed, (DRAWS,))

    key = jax.random.key(4, impl="unsafe_rbg")  # It compiles far sooner than the default.
    for sample in [draw(3), jax.jit(draw)(key)] if compiled else [draw(3)]:
        chex.assert_shape(sample, (DRAWS, *spec.shape))
        assert sample.dtype == jax.dtypes.canonicalize_dtype(spec.dtype)
        assert specs.contains(spec, sample)
        yield np.asarray(sample)


def host_draws(spec):
    for rng in np.random.RandomState(0), np.random.default_rng(0):
        sample = array_spec.sample_spec_nest(spec, rng, (DRAWS,))
        assert sample.dtype == spec.dtype and sample.shape == (DRAWS, *spec.shape)
        yield sample


def integer_ranges(dtype):
    """Narrow ranges at both ends of the dtype and at random places, then wide ones."""
    least, most = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    rng = np.random.default_rng(most % 1009)
    points = rng.integers(least, most - 4, 16, dtype).tolist()
    narrow = [(least, least + 2), (most - 2, most), (most, most), (least, least)]
    narrow += [(point, point + int(rng.integers(5))) for point in points[:8]]
    wide = [(least, most), (least + 1, most), (least, most - 1)]
    return narrow, wide + [tuple(sorted(points[i : i + 2])) for i in range(8, 16, 2)]


def check_integers(sample, ranges):
    for column, (low, high) in zip(sample.T.tolist(), ranges, strict=True):
        slack = (high - low) // 10  # None on narrow ranges, where both ends must be hit.
        assert low <= min(column) <= low + slack and high - slack <= max(column) <= high


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_samples_conform_and_reach_both_ends(dtype, x64):
    narrow, wide = integer_ranges(jax.dtypes.canonicalize_dtype(dtype))
    for ranges in narrow, narrow + wide:
        spec = BoundedTensorSpec((len(ranges),), dtype, *zip(*ranges, strict=True))
        for sample in [*device_draws(spec, ranges is not narrow), *host_draws(spec)]:
            check_integers(sample, ranges)


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_samples_are_finite_and_conform(dtype, x64):
    info = jnp.finfo(jax.dtypes.canonicalize_dtype(dtype))
    most, tiny = float(info.max), float(info.tiny)
    ranges = [(0, np.inf), (-np.inf, np.inf), (-most, most), (most / 2, most), (most, most)]
    ranges += [(-np.inf, -most), (7, 7), (tiny / 4, tiny / 2), (-2, 3)]
    rng = np.random.default_rng(0)
    ranges += np.sort(rng.uniform(-1, 1, (20, 2)) * most ** rng.uniform(-0.5, 1, (20, 1))).tolist()
    spec = BoundedTensorSpec((len(ranges),), dtype, *zip(*ranges, strict=True))
    for sample in [*device_draws(spec), *host_draws(spec)]:
        low, high = (x.astype(sample.dtype).astype(float) for x in (spec.minimum, spec.maximum))
        sample = sample.astype(float)
        assert np.all(np.isfinite(sample) & (sample >= low) & (sample <= high))
        assert sample[:, 1].min() < -most / 2 and sample[:, 1].max() > most / 2
        assert sample[:, 8].min() < -1.8 and sample[:, 8].max() > 2.8


def test_booleans_complex_numbers_and_narrow_types():
    flags = BoundedTensorSpec((3,), bool, [0, 0, 1], [0, 1, 1])
    for sample in [*device_draws(flags), *host_draws(flags)]:
        assert (sample.min(0).tolist(), sample.max(0).tolist()) == ([0, 0, 1], [0, 1, 1])
    waves = TensorSpec((), np.complex64)
    for sample in [*device_draws(waves), *host_draws(waves)]:
        assert np.isfinite(sample).all() and sample.imag.min() < 0 < sample.real.max()
    for spec in TensorSpec((), jnp.int4), BoundedTensorSpec((), jnp.float8_e4m3fn, -8, 7):
        for sample in [*device_draws(spec, False), *host_draws(spec)]:
            assert sample.astype(float).min() == -8 and sample.astype(float).max() == 7


def test_int8_reaches_its_top():
    sample = specs.sample_spec_nest(BoundedArraySpec((), np.int8, 125, 127), 0, (DRAWS,))
    assert np.unique(sample).tolist() == [125, 126, 127]


def test_a_wide_range_is_uniform():
    # A plain remainder of 32 random bits would put half of the draws in the first third.
    sample = specs.sample_spec_nest(BoundedTensorSpec((), np.uint32, 0, 3 * 2**30 - 1), 0, (9000,))
    np.testing.assert_allclose(np.bincount(np.asarray(sample) >> 30), 3000, atol=200)


def test_64_bit_bounds_are_clipped_or_refused_without_x64():
    with jax.enable_x64(False):
        spec = BoundedTensorSpec((), np.int64, 2**31 - 2, 2**40 + 5)
        assert np.unique(specs.sample_spec_nest(spec, 0, (99,))).tolist() == [2**31 - 2, 2**31 - 1]
        assert np.isfinite(specs.sample_spec_nest(BoundedArraySpec((99,), np.float64), 0)).all()
        for dtype, low in (np.int64, 2**40), (np.float64, 1e100):
            with pytest.raises(ValueError, match=r"spec\['t'\].*fit \w+32.*jax_enable_x64"):
                specs.sample_spec_nest({"t": BoundedArraySpec((), dtype, low)}, 0)


def test_seeds():
    pair = [BoundedTensorSpec((8,), np.float32, 0, 1)] * 2
    first = specs.sample_spec_nest(pair, 5)
    assert not np.array_equal(*first)
    for seed in np.int64(5), jax.random.key(5), jax.random.PRNGKey(5):
        chex.assert_trees_all_equal(specs.sample_spec_nest(pair, seed), first)
    mapped = jax.vmap(specs.sample_spec_nest, (None, 0))(pair, jnp.array([5, 6]))
    chex.assert_trees_all_close(mapped[0][0], first[0])
    assert not np.array_equal(*mapped[0])
    with pytest.raises(ValueError, match="no global generator"):
        specs.sample_spec_nest(pair)
    with pytest.raises(TypeError, match="array_spec"):
        specs.sample_spec_nest(pair, np.random.default_rng(0))
    with pytest.raises(ValueError, match="seed: expected one key"):
        specs.sample_spec_nest(pair, jax.random.split(jax.random.key(5)))
    with pytest.raises(TypeError, match="seed: expected a random key"):
        specs.sample_spec_nest(pair, np.array(0.5))
    with pytest.raises(TypeError, match="NumPy Generator"):
        array_spec.sample_spec_nest(pair, 0)


def test_limits_narrow_and_round_inwards():
    nest = [TensorSpec((), np.uint8), BoundedTensorSpec((), np.float32, 1, 9), TensorSpec((), bool)]
    whole, real, flag = specs.sample_spec_nest(nest, 0, (DRAWS,), minimum=0.5, maximum=2.5)
    assert np.unique(whole).tolist() == [1, 2] and np.unique(flag).tolist() == [False, True]
    assert 1 <= real.min() < 1.1 and 2.4 < real.max() <= 2.5
    for limits in {"minimum": 0.2, "maximum": 0.8}, {"minimum": 256}, {"maximum": -np.inf}:
        with pytest.raises(ValueError, match=r"spec\[0\]: expected a spec with values in"):
            specs.sample_spec_nest(nest, 0, **limits)


def test_host_draws_are_those_of_random_state():
    nest = {"b": BoundedArraySpec((9,), np.int32, -4, 4), "a": BoundedArraySpec((9,), "f", 1, 3)}
    rng = np.random.RandomState(7)
    expected = {"a": rng.uniform(1, 3, 9).astype("f"), "b": rng.randint(-4, 5, 9, np.int32)}
    found = array_spec.sample_spec_nest(nest, np.random.RandomState(7))
    chex.assert_trees_all_equal(found, expected, strict=True)


def test_arrays_need_known_dimensions():
    nest = {"x": TensorSpec((None, 2))}
    makers = specs.zero_spec_nest, tensor_spec.to_nest_placeholder
    for make in *makers, lambda spec: specs.sample_spec_nest(spec, 0):
        with pytest.raises(ValueError, match=r"spec\['x'\]: expected known dimensions"):
            make(nest)


def test_zeros(x64):
    dims = jnp.array([3])
    nest = {"a": BoundedArraySpec((2,), np.int64, 5, 9), "b": None}
    zeros = jax.jit(lambda: specs.zero_spec_nest(nest, dims))()
    chex.assert_trees_all_equal(zeros, {"a": jnp.zeros((3, 2), int), "b": None}, strict=True)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_masked_draws_are_uniform_over_what_is_allowed(wrap, x64):
    spec = BoundedTensorSpec((), np.int64, 0, 3)
    draws = wrap(specs.sample_masked)(spec, np.tile([0, 1, 0, 1], (2000, 1)), 0)
    assert draws.dtype == jax.dtypes.canonicalize_dtype(np.int64)
    counts = np.bincount(draws, minlength=4)
    assert counts[0] == counts[2] == 0 and abs(counts[1] - 1000) < 100


def test_masks_count_from_the_minimum_and_ignore_surplus_columns():
    spec = {"a": BoundedTensorSpec((2,), np.int8, [-128, 5], [127, 6])}
    mask = np.zeros((DRAWS, 2, 256), bool)
    mask[..., [1, 255]] = True
    draws = specs.sample_masked(spec, {"a": mask}, 0)["a"]
    assert [np.unique(column).tolist() for column in draws.T] == [[-127, 127], [6]]


def test_bad_masks():
    spec, mask = BoundedTensorSpec((), np.int32, 4, 5), np.array([[0, 1], [0, 0]], bool)
    with pytest.raises(ValueError, match="allow nothing, found 1"):
        specs.sample_masked(spec, mask, 0)
    with pytest.raises(Exception, match="allow nothing"):
        jax.block_until_ready(jax.jit(specs.sample_masked)(spec, mask, 0))
    unchecked = jax.jit(lambda mask: specs.sample_masked(spec, mask, 0, check=False))
    assert unchecked(mask).tolist() == [5, 4]
    assert "callback" not in unchecked.lower(mask).as_text()
    with pytest.raises(ValueError, match=r"mask: expected shape \(2,\)"):
        specs.sample_masked(spec, np.ones(3, bool), 0)
    with pytest.raises(ValueError, match="bounded integers"):
        specs.sample_masked(TensorSpec(()), mask, 0)


def test_a_traced_mask_of_other_numbers_is_refused():
    spec = BoundedTensorSpec((), np.int32, 0, 2)
    draw = jax.jit(lambda mask: specs.sample_masked(spec, mask, 0))
    assert draw(np.float32([[0, 1, 0], [0, 0, 1]])).tolist() == [1, 2]
    for other in 0.01, 2, -np.inf, np.nan:
        with pytest.raises(Exception, match="mask: expected booleans, or 0 and 1, found 1 other"):
            draw(np.float32([[0, 1, other], [0, 0, 1]])).block_until_ready()
    unchecked = jax.jit(lambda mask: specs.sample_masked(spec, mask, 0, check=False))
    assert unchecked(np.float32([[0, 0.5, 0], [0, 0, 2]])).tolist() == [1, 2]


@pytest.mark.parametrize("sizes", [[3, 3], [2, 4], [[2, 3], [4, 2]]])
def test_gymnasiums_tuples_allow_what_its_own_sample_does(sizes):
    spaces, rng = pytest.importorskip("gymnasium.spaces"), np.random.default_rng(0)
    space = spaces.MultiDiscrete(sizes, start=np.full_like(sizes, -1), seed=0)

    def random_mask(size):
        if isinstance(size, list):
            return tuple(map(random_mask, size))
        return np.int8(rng.permutation(size) < (size + 1) // 2)

    # Two lanes of two agents, as a collector stacks them. Every axis could pass for another.
    masks = [random_mask(sizes) for _ in range(4)]
    stacked = jax.tree.map(lambda *x: np.tile(np.reshape(x, (2, 2, -1)), (99, 1, 1, 1)), *masks)
    spec = tensor_spec.add_outer_dim(specs.from_gymnasium(space), 2)
    draws = np.reshape(jax.jit(specs.sample_masked)(spec, stacked, 0), (99, 4, -1))
    for agent, mask in enumerate(masks):
        theirs = {tuple(space.sample(mask).ravel()) for _ in range(99)}
        assert set(map(tuple, draws[:, agent].tolist())) == theirs


@pytest.mark.suites
def test_a_pettingzoo_collectors_own_mask_gives_legal_actions():
    pettingzoo = pytest.importorskip("pettingzoo")
    spaces = pytest.importorskip("gymnasium.spaces")
    space = spaces.Dict(keys=spaces.MultiDiscrete([3, 3]), aim=spaces.Box(2, 3, (1,)))
    legal = {"left": [0, 2], "right": [1, 0]}

    class Game(pettingzoo.ParallelEnv):
        possible_agents = agents = tuple(legal)

        def observation_space(self, agent):
            return spaces.Discrete(1)

        def action_space(self, agent):
            return space

        def reset(self, seed=None, options=None):
            masks = {a: {"keys": tuple(np.eye(3)[x]), "aim": None} for a, x in legal.items()}
            return dict.fromkeys(legal, 0), {a: {"action_mask": x} for a, x in masks.items()}

    collector = envs.make_collector([Game(), Game()])
    mask = collector.init(jax.random.key(0)).timestep.observation["action_mask"]
    actions = specs.sample_masked(collector.action_spec, mask, 0)
    specs.validate(collector.action_spec, actions)
    assert actions["keys"].tolist() == [list(legal.values())] * 2


MIXED = {
    "aim": BoundedTensorSpec((), np.float32, 2, 3),
    "free": (BoundedTensorSpec((2,), np.int32, 0, [1, 2]),),
    "keys": BoundedTensorSpec((2,), np.int32, 0, [1, 2]),
}


def test_a_part_with_no_mask_is_drawn_freely_for_each_row():
    keys = np.tile([0, 1], (DRAWS, 1)), np.tile([1, 0, 1], (DRAWS, 1))
    draws = specs.sample_masked(MIXED, {"aim": None, "free": None, "keys": keys}, 0)
    specs.validate(MIXED, draws)
    assert len(np.unique(draws["free"][0], axis=0)) == 6 and draws["aim"].std() > 0.2
    assert np.unique(draws["keys"], axis=0).tolist() == [[1, 0], [1, 2]]


def test_every_form_of_a_mask_reads_as_the_same_booleans():
    rows = [[False, True, False], [False, False, False]]
    for keys in ([0, 1], [0, 0, 0]), ((0, 1, 1), (0, 0, 0)), np.float32([[0, 1, 1], [0, 0, 0]]):
        mask = {"aim": None, "free": (None,), "keys": keys}
        expected = {"aim": None, "free": (None,), "keys": np.array(rows)}
        chex.assert_trees_all_equal(read_mask(MIXED, mask), expected, strict=True)
        chex.assert_trees_all_equal(jax.jit(read_mask)(MIXED, mask), expected)
    assert read_mask(MIXED, None)["keys"] is None
    closed_over = jnp.array([0, 1]), jnp.zeros(3)
    assert jax.jit(lambda: read_mask(MIXED["keys"], closed_over))().tolist() == rows


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (([1, 1],), r"mask: expected an array, or tuples.*shape \(2,\), found 1 parts"),
        ((([1, 1], [1, 1]), [1, 1, 1]), "mask: expected an array, or tuples"),
        (([1, 1], [1, 1]), r"mask\[1\]: expected shape \(3,\)"),
        ((np.ones((4, 2)), np.ones((5, 3))), r"mask\[1\]: expected batch axes \(4,\)"),
        (([1, 2], [1, 1, 1]), r"mask\[0\]: expected booleans"),
        (([1, 1], [0, 0, 0]), "mask: expected 0 rows that allow nothing"),
        ([[1, 1], [1, 1, 1]], r"mask: .*ragged"),
        (np.ones(5), r"mask: expected shape \(2, 3\)"),
    ],
)
def test_a_bad_mask_of_several_parts_is_named(mask, message):
    with pytest.raises(ValueError, match=message):
        specs.sample_masked(MIXED["keys"], mask, 0)
