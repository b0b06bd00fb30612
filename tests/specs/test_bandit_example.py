import runpy
import sys
from pathlib import Path

import jax
import numpy as np

EXAMPLE = Path(__file__).parents[2] / "examples" / "bandit.py"


def test_regret_falls_on_every_seed_and_that_of_a_random_choice_does_not(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["bandit.py"])
    script = runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = [float(line.split()[1]) for line in capsys.readouterr().out.splitlines()[2:]]
    assert len(printed) == 4 and printed == sorted(printed, reverse=True)

    for seed in range(1, 6):
        regret, random = np.asarray(script["run"](jax.random.key(seed), num_rounds=2000))
        assert np.isfinite(regret).all() and np.isfinite(random).all()  # No arm off the menu.
        assert regret[-500:].mean() < min(regret[:20].mean(), random[-500:].mean()) / 20
