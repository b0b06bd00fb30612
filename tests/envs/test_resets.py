"""Lazy resets give the steps of eager ones, however they are transformed."""

import copy
import pickle
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxagents as ja
from jaxagents.envs import resets

KEY, LANES, ROWS = jax.random.key(0), 32, 12
SPEC = ja.specs.TensorSpec(())
# Each step's chance of an end: none, a few, most and all of the lanes end at once.
CHANCES = np.float32([0, 0.03, 0.1, 0.1, 0.7, 1, 0.03, 0.1, 1, 1, 0.4, 0])


def reset(key, scale):
    key, own = jax.random.split(key)
    x = scale * jax.random.normal(key, (2,))
    return {"x": x, "key": own}, x


def step(key, state, chance, scale):
    x = state["x"] * (1 + chance)
    return state | {"x": x}, x, x.sum(), jax.random.uniform(key) < chance, False, {}


def policy(t, timestep, key):
    return t + 1, jnp.full(len(timestep.valid), jnp.asarray(CHANCES)[t]), None


def rollout(how, key=KEY, scale=1.0, lanes=LANES, **options):
    collector = ja.envs.Collector(reset, step, lanes, action_spec=SPEC, resets=how, **options)
    state, _, steps = collector.collect(collector.init(key, scale), policy, 0, ROWS)
    return steps, state.env_state["x"], jax.random.key_data(state.env_state["key"])


@pytest.fixture(params=["cpu", "accelerator"])
def platform(request, monkeypatch):
    if request.param == "accelerator":
        monkeypatch.setattr(resets, "dispatch", lambda _, cpu, other, *args: other(*args))


def assert_lazy_is_eager(run):
    chex.assert_trees_all_close(*jax.device_get((run("lazy"), run("eager"))), atol=1e-5)


@pytest.mark.optimized
def test_however_many_lanes_end(platform):
    assert_lazy_is_eager(rollout)
    steps = rollout("lazy")[0]
    ends = steps.terminated.sum(1)
    assert {0, LANES} < set(ends.tolist()) and ((ends > 2) & (ends <= 4)).any()
    assert len(np.unique(steps.observation[steps.is_first], axis=0)) == steps.is_first.sum()


@pytest.mark.usefixtures("on_cpu")
def test_only_the_lanes_that_end_are_reset():
    calls = []

    def counted(key, scale):
        jax.debug.callback(lambda _: calls.append(1), jax.random.key_data(key))
        return reset(key, scale)

    collector = ja.envs.Collector(counted, step, LANES, action_spec=SPEC, resets="lazy")
    steps = collector.collect(collector.init(KEY, 1.0), policy, 0, 4)[2]
    jax.effects_barrier()
    assert len(calls) - LANES == steps.terminated.sum() > 0


@pytest.mark.optimized
def test_the_compiler_leaves_resets_inside_their_loops(platform):
    # A callback, as above, would itself keep them from being moved.
    def costly(key, scale):
        state, x = reset(key, scale)
        return state, jnp.cos(x)

    collector = ja.envs.Collector(costly, step, LANES, action_spec=SPEC, resets="lazy")
    run = jax.jit(lambda state: collector.collect(state, policy, 0, ROWS))
    program = run.lower(collector.init(KEY, 1.0)).compile().as_text()
    bodies = dict(re.findall(r"(?ms)^(?:ENTRY )?%(\S+) \(.*?\{$(.*?)^\}", program))

    def depths(name, loops):
        """How many loops enclose each cosine."""
        yield from [loops] * bodies[name].count(" cosine(")
        for how, inner in re.findall(r"(body|calls|to_apply)=%([\w.-]+)", bodies[name]):
            yield from depths(inner, loops + (how == "body"))

    assert min(depths(re.search(r"ENTRY %(\S+)", program)[1], 0)) == 2


def test_mapped_over_seeds_and_parameters(platform):
    keys, scales = jax.random.split(KEY, 2), jnp.array([1.0, 2.0, 3.0])

    def run(how):
        over_scales = jax.vmap(lambda key, scale: rollout(how, key, scale), (None, 0))
        return jax.jit(jax.vmap(over_scales, (0, None)))(keys, scales)

    assert_lazy_is_eager(run)


def test_each_lane_has_its_own_parameters(platform):
    scales = jnp.arange(1.0, LANES + 1)
    found = rollout("lazy", scale=scales, env_params_axes=0)[0].observation
    due = np.asarray(rollout("eager")[0].observation) * np.asarray(scales)[:, None]
    np.testing.assert_allclose(found, due, rtol=1e-5)


def test_gradients_flow_through_resets():
    def run(how):
        return jax.jit(jax.grad(lambda scale: rollout(how, scale=scale)[0].reward.sum()))(2.0)

    # Rewards are proportional to the scale.
    np.testing.assert_allclose(run("lazy"), rollout("eager")[0].reward.sum(), rtol=1e-4)


@pytest.fixture
def uncached():
    """With its persistent cache on and several CPU devices, JAX 0.10 gets eager resets."""
    settings = {"jax_persistent_cache_min_compile_time_secs": float("inf")}
    settings["jax_compilation_cache_dir"] = None
    before = {name: jax.config.values[name] for name in settings}
    for name, value in settings.items():
        jax.config.update(name, value)
    yield
    for name, value in before.items():
        jax.config.update(name, value)


@pytest.mark.usefixtures("on_cpu")
def test_sharded_resets_are_eager_where_the_cache_could_hang_them():
    collector = ja.envs.Collector(reset, step, LANES, action_spec=SPEC, resets="lazy")
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    state = collector.init(KEY, 1.0)
    lanes = jax.device_put(state.env_state, jax.NamedSharding(mesh, jax.P("x")))
    program = jax.make_jaxpr(lambda state: collector.collect(state, policy, 0, 1))
    is_lazy = "while" in str(program(state.replace(env_state=lanes)))
    assert "while" in str(program(state)) and is_lazy == (jax.__version_info__ >= (0, 11))


@pytest.mark.slow
@pytest.mark.usefixtures("on_cpu", "uncached")
def test_sharded_lanes(platform):
    mesh = jax.make_mesh(
        (4,), ("lanes",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")
    )

    def by_shard(how):
        def own(keys):
            return rollout(how, keys[0], lanes=8)[0]

        run = jax.shard_map(own, mesh=mesh, in_specs=jax.P("lanes"), out_specs=jax.P(None, "lanes"))
        return jax.jit(run)(jax.random.split(KEY, 4))

    def automatically(how):
        collector = ja.envs.Collector(reset, step, LANES, action_spec=SPEC, resets=how)
        state = collector.init(KEY, 1.0)
        lanes = jax.device_put(state.env_state, jax.NamedSharding(mesh, jax.P("lanes")))
        return collector.collect(state.replace(env_state=lanes), policy, 0, ROWS)[2]

    assert_lazy_is_eager(by_shard)
    assert_lazy_is_eager(automatically)


def test_keys_whose_draws_depend_on_batching():
    assert_lazy_is_eager(lambda how: rollout(how, jax.random.key(0, impl="rbg")))


@pytest.mark.parametrize("how", ["eager", "lazy"])
def test_no_key_is_used_twice(how):
    def keyless(key, scale):  # The checker takes any select between two keys for a use of both.
        return {"x": (x := jax.random.normal(key, (2,)))}, x

    collector = ja.envs.Collector(keyless, step, LANES, action_spec=SPEC, resets=how)
    with jax.debug_key_reuse(True):
        state = collector.init(jax.random.key(0))
        assert collector.collect(state, policy, 0, ROWS)[2].terminated.any()


@pytest.mark.parametrize(("cells", "lazy"), [(4, False), (4096, True)])
def test_auto_is_lazy_where_a_reset_is_costly(uncached, cells, lazy):
    def costly(key, scale):
        return reset(key, jax.random.normal(jax.random.fold_in(key, 1), (cells,)).std())

    collector = ja.envs.Collector(costly, step, 2, action_spec=SPEC, resets="auto")
    state = jax.eval_shape(collector.init, KEY)
    program = jax.make_jaxpr(lambda state: collector.collect(state, policy, 0, 1))(state)
    assert ("while" in str(program)) == lazy


@pytest.mark.parametrize(
    ("options", "scale", "message"),
    [
        ({"resets": "pooled"}, 1.0, "resets: expected one of"),
        ({"env_params_axes": 0}, np.ones(3), r"env_params: expected 32 lanes along axis 0"),
        ({"env_params_axes": {"a": 0}}, 1.0, "env_params_axes: expected a prefix"),
    ],
)
def test_a_wrong_option_is_named(options, scale, message):
    with pytest.raises(ValueError, match=message):
        ja.envs.Collector(reset, step, LANES, action_spec=SPEC, **options).init(KEY, scale)


def test_a_collector_can_be_copied_and_its_first_state_donated():
    def same(key, scale):
        return (x := jax.random.normal(key, (2,))), x

    collector = ja.envs.Collector(reset, step, LANES, action_spec=SPEC)
    for twin in (copy.deepcopy(collector), pickle.loads(pickle.dumps(collector))):
        assert twin.init(KEY, 1.0).timestep.is_first.all()
    collector = ja.envs.Collector(same, lambda k, x, *_: (x, x, 0, 0, 0, {}), 2, action_spec=SPEC)
    advance = jax.jit(lambda s: collector.collect(s, policy, 0, 1)[0], donate_argnums=0)
    assert not advance(collector.init(KEY)).timestep.is_first.any()
