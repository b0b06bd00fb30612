"""The GRPO example learns. docs/examples.md has its scores at full length."""

import pytest

pytest.importorskip("tqdm")
from examples import grpo

pytestmark = [pytest.mark.lenient, pytest.mark.slow]


def test_grpo_learns_to_use_its_tool():
    # Guessing scores 0.25, and copying the reply to a random query 0.44.
    before, after = grpo.main(updates=200)
    assert before < 0.3 and after > 0.6
