"""Two `jax.distributed` processes on loopback agree with one. This file is also their script."""

import json
import os
import re
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import jaxagents as ja


def summary():
    def reset(key, params):
        return (jax.random.normal(key),) * 2

    def step(key, x, action, params):
        return x + action, x + action, x, abs(x + action) > 2, False, {}

    def policy(state, timestep, key):
        return state, jax.random.normal(key, (3,)), None

    spec = ja.specs.TensorSpec(())
    collector = ja.envs.Collector(reset, step, 3, action_spec=spec, max_episode_steps=5)
    mesh = jax.make_mesh((2,), ("lanes",), devices=jax.devices("cpu")[:2])

    @jax.jit
    @partial(jax.shard_map, mesh=mesh, in_specs=(), out_specs=PartitionSpec())
    def run():
        state = collector.init(jax.random.key(jax.lax.axis_index("lanes")))
        history = ja.pack_history(collector.collect(state, policy, None, 20)[2], 0.9)
        moments = ja.RunningMoments.init(0.0).update(
            history.returns, history.valid, axis_name="lanes"
        )
        return jnp.array([moments.count, moments.mean, moments.variance])

    return np.asarray(run().addressable_data(0)).tolist()


def recipe(last):
    """The names that docs/scaling.md defines in its first blocks about actors."""
    page, names = (Path(__file__).parents[1] / "docs/scaling.md").read_text(), {}
    blocks = re.findall(r"(?s)```python\n(.*?)```", page.split("## Acting while learning")[1])
    exec("".join(blocks[:last]), names)
    return names


def weights_of_the_recipe():
    names = recipe(2)
    with pytest.raises(ValueError, match="those of several"):
        names["collect"](names["state"], names["weights"])
    return np.asarray(names["weights"].addressable_data(0)).tolist()


def weights_from_one_process():
    names = recipe(1)
    collects, states = zip(*(names["actor"](i, 2) for i in range(2)), strict=True)
    weights = names["FIRST_WEIGHTS"]
    for _ in range(5):
        results = [collect(x, weights) for collect, x in zip(collects, states, strict=True)]
        states, _, rollouts = zip(*results, strict=True)
        steps = jax.tree.map(lambda *x: jnp.concatenate(x, 1), *rollouts)
        weights = names["learn"](weights, steps)
    return weights


@pytest.mark.slow
@pytest.mark.usefixtures("on_cpu")
def test_two_processes_agree_with_one():
    pytest.importorskip("gymnasium")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    options = {
        "stdout": subprocess.PIPE,
        "text": True,
        "env": os.environ | {"JAX_PLATFORMS": "cpu"},
    }
    workers = [subprocess.Popen([sys.executable, __file__, address, i], **options) for i in "01"]
    try:
        found = [json.loads(w.communicate(timeout=200)[0].splitlines()[-1]) for w in workers]
    finally:
        for worker in workers:
            worker.kill()
    expected = summary()
    assert expected[0] == 2 * 3 * 20
    summaries, weights = zip(*found, strict=True)
    np.testing.assert_allclose(summaries, [expected] * 2, rtol=1e-6)
    np.testing.assert_allclose(weights, [weights_from_one_process()] * 2, rtol=1e-4, atol=1e-6)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 1)
    jax.distributed.initialize(
        sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1]
    )
    print(json.dumps([summary(), weights_of_the_recipe()]))
