import chex
import jax
import numpy as np
import pytest

import jaxagents as ja
from jaxagents._core.devices import dispatch
from jaxagents.history import windows as drawing
from tests.oracles import assert_windows, random_steps, runs_of

KEY = jax.random.key(0)


@pytest.fixture(params=["cpu", "accelerator"])
def platform(request, monkeypatch):
    if request.param == "accelerator":
        monkeypatch.setattr(drawing, "dispatch", lambda _, *args: dispatch("parallel", *args))
        # A new function, so that no cached program is reused or left behind.
        plain = drawing._sample.__wrapped__
        fresh = jax.jit(lambda *args: plain(*args), static_argnums=(2, 3, 4))
        monkeypatch.setattr(drawing, "_sample", fresh)


@pytest.mark.parametrize(("shape", "first"), [((14, 3), None), ((30,), 0.2)])
def test_windows_stay_in_their_run_and_start_uniformly(shape, first, x64, platform):
    steps = random_steps(0, shape, first=first)
    steps = steps.replace(action=steps.action + 1)
    windows = ja.sample_windows(KEY, steps, num_windows=4000, length=4, before=2)
    s = jax.device_get(steps.replace(is_first=steps.is_first))
    runs = [
        [(s.action[r], s.terminated[r], s.truncated[r], s.is_first[r]) for r in run]
        for run in runs_of(steps)
    ]
    assert_windows(windows, runs, before=2)
    chex.assert_tree_all_finite(windows)
    counts = np.unique(windows.action[2], return_counts=True)[1]
    assert len(counts) == steps.valid.sum()
    assert abs(counts - counts.mean()).max() < 4 * counts.mean() ** 0.5


@pytest.mark.parametrize("shape", [(0,), (3, 2)])
def test_no_valid_steps_give_invalid_windows(shape, platform):
    windows = ja.sample_windows(KEY, random_steps(0, shape, hole=1), num_windows=5, length=2)
    chex.assert_shape(windows.observation, (2, 5, 3))
    assert not any(x.any() for x in jax.tree.leaves(windows))


def test_n_step_transitions_give_the_known_returns():
    flags = {"terminated": [0, 0, 0, 1], "truncated": [0, 1, 0, 0]}
    steps = ja.Steps(None, np.arange(4), [1, 2, 3, 4], **flags)
    steps = steps.replace(observation=np.zeros(4), next_observation=np.array([4.0, 8, 6, 99]))
    windows = ja.sample_windows(KEY, steps, num_windows=50, length=3, before=1)
    reward, discount, successor = ja.n_step_transition(windows, 0.5, before=1)
    found = zip(windows.action[1].tolist(), (reward + discount * successor).tolist(), strict=True)
    assert set(found) == {(0, 4), (1, 6), (2, 5), (3, 4)}
    # Rows after an end belong to another episode, even in a window cut by hand.
    assert [x.item() for x in ja.n_step_transition(steps, 0.5)] == [2, 0.25, 8]
    assert not np.any(ja.n_step_transition(steps.replace(valid=[0, 1, 1, 1]), 0.5))
    with pytest.raises(ValueError, match="with_successors"):
        ja.n_step_transition(steps.replace(next_observation=None), 0.5)
