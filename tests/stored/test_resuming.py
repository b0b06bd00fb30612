"""A run on two processes is killed, and resumes. This file is also their script."""

import json
import os
import socket
import subprocess
import sys
import threading
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxagents as ja

UPDATES, SAVED, KILLED = 6, 2, 4


def train(folder, is_killed):
    """Gives the update that it began from, and this process's share of the final state."""

    def reset(key, params):
        return (jax.random.normal(key),) * 2

    def step(key, x, action, params):
        return x + action, x + action, x, abs(x + action) > 2, False, {}

    def policy(weight, timestep, key):
        return weight, jax.random.normal(key, (3,)) - weight * timestep.observation, None

    spec = ja.specs.TensorSpec(())
    collector = ja.envs.Collector(reset, step, 3, action_spec=spec, max_episode_steps=5)
    buffer = ja.ReplayBuffer(30, 3, priority_exponent=0.5)
    mesh = jax.make_mesh((2,), ("lanes",))
    specs = {"own": jax.P("lanes"), "shared": jax.P()}
    on_each = partial(jax.shard_map, mesh=mesh, out_specs=specs)

    @jax.jit
    @on_each(in_specs=())
    def init():
        state = collector.init(jax.random.key(jax.lax.axis_index("lanes")))
        own = state, buffer.init(collector.steps_spec(state, policy, 0.0))
        shared = jnp.zeros(()), ja.RunningMoments.init(0.0), jax.random.key(7)
        return {"own": jax.tree.map(lambda x: x[None], own), "shared": shared}

    @jax.jit
    @on_each(in_specs=(specs,))
    def update(run):
        (state, replay), (weight, moments, key) = (
            jax.tree.map(lambda x: x[0], run["own"]),
            run["shared"],
        )
        key, draw = jax.random.split(key)
        state, _, steps = collector.collect(state, policy, weight, 4)
        replay = buffer.add(replay, steps)
        batch = buffer.sample_transitions(replay, draw, 8, discount=0.9)
        replay = buffer.set_priorities(replay, batch.indices, abs(batch.reward))
        weight += 0.1 * ja.masked_mean(batch.reward, batch.valid, axis_name="lanes")
        moments = moments.update(steps.reward, steps.valid, axis_name="lanes")
        own = jax.tree.map(lambda x: x[None], (state, replay))
        return {"own": own, "shared": (weight, moments, key)}

    run, begun = init(), 0
    with ocp.CheckpointManager(folder) as manager:
        if manager.latest_step() is not None:
            run, begun = ja.restore(folder, run), manager.latest_step()
        for done in range(begun + 1, UPDATES + 1):
            run = jax.block_until_ready(update(run))
            if done == SAVED:
                manager.save(done, args=ocp.args.StandardSave(run))
                manager.wait_until_finished()
            if is_killed and done == KILLED:
                print("waiting", flush=True)
                threading.Event().wait(200)

    def numbers(x):
        is_key = jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
        return np.asarray((jax.random.key_data(x) if is_key else x).addressable_data(0)).tolist()

    return begun, [numbers(x) for x in jax.tree.leaves(run)]


def on_two_processes(folder, fate):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        command = [sys.executable, __file__, f"127.0.0.1:{probe.getsockname()[1]}", folder, fate]
    options = {
        "stdout": subprocess.PIPE,
        "text": True,
        "env": os.environ | {"JAX_PLATFORMS": "cpu"},
    }
    workers = [subprocess.Popen([*command, rank], **options) for rank in "01"]
    try:
        if fate == "killed":
            return ["waiting\n" in worker.stdout for worker in workers]
        return [json.loads(x.communicate(timeout=200)[0].splitlines()[-1]) for x in workers]
    finally:
        for worker in workers:
            worker.kill()
            worker.communicate()


@pytest.mark.slow
def test_a_killed_run_resumes_with_the_same_numbers(tmp_path):
    whole = on_two_processes(tmp_path / "whole", "spared")
    assert on_two_processes(tmp_path / "killed", "killed") == [True, True]
    resumed = on_two_processes(tmp_path / "killed", "spared")
    assert [begun for begun, _ in whole + resumed] == [0, 0, SAVED, SAVED]
    assert [x for _, x in resumed] == [x for _, x in whole]
    assert whole[0][1] != whole[1][1]  # Each process has lanes of its own.


if __name__ == "__main__":
    address, folder, fate, rank = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 1)
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    print(json.dumps(train(folder, fate == "killed")))
