import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxagents import Steps, specs
from jaxagents.specs import (
    BoundedTensorSpec,
    TensorSpec,
    bandit_spec_utils,
)

EXAMPLE = Path(__file__).parents[2] / "examples" / "bandit.py"


def test_bandit_specs():
    spec = bandit_spec_utils.create_per_arm_observation_spec(3, 2, 7, True)
    counts = BoundedTensorSpec((), np.int32, 1, 7)
    assert spec == {"global": TensorSpec(3), "per_arm": TensorSpec((7, 2)), "num_actions": counts}
    assert bandit_spec_utils.get_context_dims_from_spec(spec, True) == (3, 2)
    assert bandit_spec_utils.get_context_dims_from_spec(counts, False) == (1, 0)
    with pytest.raises(TypeError, match="accepts_per_arm_features=True"):
        bandit_spec_utils.get_context_dims_from_spec(spec, False)
    with pytest.raises(ValueError, match="max_num_actions"):
        bandit_spec_utils.create_per_arm_observation_spec(3, 2, None, True)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_dropping_arms_from_steps(wrap):
    seen = specs.zero_spec_nest(bandit_spec_utils.create_per_arm_observation_spec(3, 2, 7), (4,))
    steps = Steps(seen, np.zeros(4), np.ones(4), np.ones(4, bool), next_observation=dict(seen))
    dropped = wrap(bandit_spec_utils.drop_arm_observation)(steps)
    assert list(dropped.observation) == list(dropped.next_observation) == ["global"]
    assert "per_arm" in steps.observation
    with pytest.raises(KeyError, match="per_arm"):
        bandit_spec_utils.drop_arm_observation(dropped)


def test_regret_falls_on_every_seed_and_that_of_a_random_choice_does_not(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["bandit.py"])
    script = runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = [float(line.split()[1]) for line in capsys.readouterr().out.splitlines()[2:]]
    assert len(printed) == 4 and printed == sorted(printed, reverse=True)

    for seed in range(1, 6):
        regret, random = np.asarray(script["run"](jax.random.key(seed), num_rounds=2000))
        assert np.isfinite(regret).all() and np.isfinite(random).all()  # No arm off the menu.
        assert regret[-500:].mean() < min(regret[:20].mean(), random[-500:].mean()) / 20
