"""A sample of each suite's registry, and the sweep's own verdicts."""

import os
from functools import partial

import numpy as np
import pytest

from tests.envs import sweep


@pytest.mark.suites
def test_a_sample_of_every_registry_is_taken_or_refused():
    assert sweep.main(sample=1) == 0


def odd_registry():
    import gymnasium

    class Odd(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Discrete(2)

        def __init__(self, seeded=lambda: 0, step=lambda: 0):
            self.seeded, self.stepped = seeded, step

        def reset(self, *, seed=None, options=None):
            return 0 if seed is None else self.seeded(), {}  # Only a collector gives a seed.

        def step(self, action):
            return self.stepped(), 0.0, False, False, {}

    def look_alike():
        raise ValueError("seed: expected none, found one.")

    return {
        "broken": partial(Odd, step=look_alike),
        "crashes for us": partial(Odd, seeded=partial(os._exit, 1)),
        "fine": Odd,
        "misshapen": partial(Odd, seeded=partial(np.zeros, 3, int)),
        "online": None,
        "raises for us": partial(Odd, seeded=look_alike),
    }


@pytest.mark.slow
def test_each_verdict_is_told_from_the_others(monkeypatch, capsys):
    pytest.importorskip("gymnasium")
    monkeypatch.setitem(sweep.SUITES, "odd", (odd_registry, sweep.play_gymnasium))
    assert sweep.main(["odd"]) == 1
    printed = capsys.readouterr().out
    assert "| odd | 1 | 1 | 1 | 1 | 2 |" in printed
    assert "unavailable: odd broken: ValueError: seed" in printed
    assert "refused: odd misshapen: ValueError: observation" in printed
