"""From rewards to learning targets: plain `[T, ...]` arrays in and out.

Each equation holds within a *run*: a stretch of valid rows that ends at a terminated or truncated
row, before an invalid one, or at the last row. `next_values` counts as zero where `terminated`.
From `Steps`, `**steps.ends` gives `terminated`, `truncated` and `valid`.

- **Shapes.** All arrays have the shape of the rewards, and none is broadcast. Flags alone may
  have just its first two axes or more: `[T, B]` beside rewards of `[T, B, agents]`. For quantiles
  or an ensemble of values, `vmap` the target over that axis.
- **Precision.** Sums run in float32, or in float64 for float64 inputs. A NaN in one run reaches no
  other's result. Within its own run, an infinity may turn into NaN.
- **Traced values** cannot be refused. A flag that is neither 0 nor 1, or a negative ratio or clip,
  gives NaN instead. A traced `discount` or `lambda_` is used as it is.
- **Turns.** Where a target takes `active`, each active row absorbs the inactive rows that follow
  it in its run. It adds their rewards to its own, undiscounted, and the last of them supplies the
  end flags, `next_values`, `discount` and `lambda_`. Their `values` are never read.
- **Methods.** The two agree to rounding, and both run on any device. `"sequential"` is a scan in
  place, which solves one long lane in eight parts side by side. `"parallel"` unrolls scans over
  blocks of eight rows, and then over blocks of blocks. `"auto"` goes by the platform that is
  being compiled for.
"""

from jaxagents.targets.advantages import gae, retrace, vtrace
from jaxagents.targets.returns import discounted_returns, lambda_returns, n_step_returns

__all__ = ["discounted_returns", "gae", "lambda_returns", "n_step_returns", "retrace", "vtrace"]
