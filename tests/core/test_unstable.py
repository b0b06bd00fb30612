"""Each of JAX's unstable calls still does what it is there for, and none is needed to start."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxagents._core import unstable

WITHOUT_THEM = """
import sys
import chex, flax.serialization, jax, jax.extend.core, numpy as np

for owner, names in {
    jax: "make_user_context typeof no_execution custom_batching extend",
    jax.core: "eval_context eval_jaxpr",
    jax.lax: "pcast rng_bit_generator RandomAlgorithm",
}.items():
    for name in names.split():
        delattr(owner, name)
for name in "custom_batching extend extend.core experimental.buffer_callback".split():
    sys.modules["jax." + name] = None

import jaxagents as ja

for length in (4, 2**15):  # A long lane has a solver of its own.
    ones, ends = np.ones(length), np.arange(length) % 2 == 1
    flags = dict(terminated=ends, truncated=None)
    found = ja.gae(ones, values=ones, next_values=ones, discount=0.5, lambda_=1, **flags)
    assert found[0].tolist() == [0.5, 0] * (length // 2), found
"""


def test_importing_and_gae_need_none_of_them():
    subprocess.run([sys.executable, "-c", WITHOUT_THEM], check=True)


@pytest.mark.parametrize(
    ("wrap", "tracing", "compiling"),
    [(lambda f: f, False, False), (jax.vmap, True, False), (jax.jit, True, True)],
    ids=["eager", "vmap", "jit"],
)
def test_a_trace_is_noticed_without_a_tracer(wrap, tracing, compiling):
    outside, seen = unstable.current_trace(), []

    def look(x):
        seen.append((unstable.is_tracing(), unstable.is_compiling()))
        assert (unstable.current_trace() != outside) == tracing
        with unstable.outside_any_trace():
            assert int(jax.jit(lambda: 3)()) == 3
        return x

    wrap(look)(np.zeros(2))
    assert seen == [(tracing, compiling)]


def test_a_new_version_has_inner_functions_traced_again():
    constants, found = [1], []
    inner = jax.jit(lambda: constants[-1])
    for version in "aab":
        with unstable.traces_of(version):
            found.append(int(inner()))
        constants.append(constants[-1] + 1)
    assert found == [1, 1, 3]


def test_leaves_vary_alike_under_shard_map():
    mesh, seen = jax.sharding.Mesh(np.array(jax.devices("cpu")[:1]), "lanes"), []

    def look(x):
        for tree in ((x, jnp.zeros(2)), unstable.vary_alike((x, jnp.zeros(2)))):
            seen.append([set(unstable.varying_axes(leaf)) for leaf in tree])
        return x

    jax.eval_shape(
        jax.shard_map(look, mesh=mesh, in_specs=jax.P("lanes"), out_specs=jax.P("lanes")),
        np.zeros(2, np.float32),
    )
    assert seen == [[{"lanes"}, set()], [{"lanes"}, {"lanes"}]]


def test_vmap_follows_a_rule_or_takes_items_in_turn():
    assert unstable.has_vmap_rules()
    x = np.arange(3)
    ruled = unstable.with_vmap_rule(lambda x: x + 1, lambda size, _, x: (x + size, True))
    assert ruled(x).tolist() == [1, 2, 3] and jax.vmap(ruled)(x).tolist() == [3, 4, 5]
    in_turn = jax.vmap(unstable.mapped_in_turn(lambda x: x + 1))
    assert in_turn(x).tolist() == [1, 2, 3] and "scan" in str(jax.make_jaxpr(in_turn)(x))


def test_only_what_is_mapped_is_refused():
    add = jax.jit(lambda x, y: unstable.refuse_vmap(x, "Not mapped.") + y)
    assert jax.vmap(add, (None, 0))(1, np.arange(2)).tolist() == [1, 2]
    with pytest.raises(ValueError, match="Not mapped"):
        jax.vmap(add, (0, None))(np.arange(2), 1)


def test_philox_gives_the_published_words_and_reads_each_mapped_key(on_cpu):
    keys = jax.vmap(jax.random.key)(np.arange(2))
    zero, one = jax.vmap(lambda key: unstable.philox_bits(key, (4,)))(keys).tolist()
    # Random123's known answer for Philox4x32-10, with a key and a counter of zero.
    assert zero == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert one == unstable.philox_bits(keys[1], (4,)).tolist() != zero


def test_a_closure_becomes_arguments():
    table = jnp.arange(3)
    pure, constants = unstable.without_closure(lambda i: {"x": table[i]}, 0)
    assert pure(2, *constants) == {"x": 2} and pure(2, 10 * table) == {"x": 20}


def test_work_counts_each_pass_of_a_loop_and_weighs_random_numbers():
    def work(function, x):
        return unstable.work_of(jax.make_jaxpr(function)(x).jaxpr)

    assert work(lambda x: jax.lax.scan(lambda c, _: (-c, None), x, length=7), np.zeros(5)) == 35
    assert work(lambda key: jax.random.bits(key, (5,)), jax.random.key(0)) == 100


def test_dependence_is_followed_through_an_inner_jit():
    swap = jax.jit(lambda a, b: (b, a + 1))
    found = unstable.depends(lambda x: {"pair": swap(x, jnp.ones(2)), "own": 2 * x}, jnp.zeros(2))
    assert found == {"pair": (False, True), "own": True}


def test_jax_can_be_kept_from_running():
    negate = jax.jit(lambda x: -x)
    assert negate(1) == -1
    with unstable.refusing_jax(), pytest.raises(RuntimeError, match="no_execution"):
        negate(1)


@pytest.mark.parametrize("devices", [1, 2], ids=["in place", "by copy"])
def test_the_host_answers_compiled_code(devices, monkeypatch):
    monkeypatch.setattr(jax, "local_device_count", lambda: devices)
    ask = jax.jit(lambda x: unstable.call_host(lambda request: request[::-1] * 2, x, 4))
    assert ask(np.uint8([1, 2])).tolist() == [2, 1, 2, 1]
