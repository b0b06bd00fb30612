"""The MuJoCo example's updates equal a plain PPO's, in PyTorch and float64, on the same steps."""

import jax
import numpy as np
import pytest

pytestmark = [pytest.mark.lenient, pytest.mark.suites]
ROLLOUT, EPOCHS, UPDATES = 200, 8, 3


def recorded_hopper(log):
    import gymnasium

    class Recorded(gymnasium.Wrapper):
        def reset(self, **options):
            self.seen, info = super().reset(**options)
            return self.seen, info

        def step(self, action):
            result = super().step(action)
            log.append((self.seen, np.array(action), *result[:4]))
            self.seen = result[0]
            return result

    # ClipAction takes any action, so the log has each draw as it was before clipping.
    return Recorded(
        gymnasium.wrappers.ClipAction(gymnasium.make("Hopper-v5", max_episode_steps=18))
    )


def judge(torch, weights, inputs, actions):
    def layer(number, x):
        return x @ weights[f"Dense_{number}"]["kernel"] + weights[f"Dense_{number}"]["bias"]

    def mlp(first):  # Flax numbers the outer of two nested layers first.
        return layer(first + 2, layer(first, layer(first + 1, inputs).tanh()).tanh())

    normal = torch.distributions.Normal(mlp(0), weights["log_scale"].exp())
    return normal.log_prob(actions).sum(1), mlp(3)[:, 0]


def advantages_of(rewards, values, next_values, fell, timed_out):
    found, later = np.zeros(len(rewards)), 0
    for t in reversed(range(len(rewards))):
        error = rewards[t] + 0.99 * next_values[t] * (not fell[t]) - values[t]
        found[t] = later = error + 0.99 * 0.95 * later * (not (fell[t] or timed_out[t]))
    return found


def test_three_updates():
    torch = pytest.importorskip("torch")
    from examples import ppo_mujoco

    log = []
    with pytest.MonkeyPatch.context() as patch:
        # With one minibatch, the shuffle does not matter.
        for name, size in {"ROLLOUT": ROLLOUT, "EPOCHS": EPOCHS, "MINIBATCHES": 1}.items():
            patch.setattr(ppo_mujoco, name, size)
        run, update = ppo_mujoco.build(recorded_hopper(log), UPDATES, jax.random.key(0))
        first = jax.tree.map(np.float64, jax.device_get(run[0][0]["params"]))
        for _ in range(UPDATES):
            run, _ = jax.block_until_ready(update(run))
    seen, actions, successors, rewards, fell, timed_out = map(np.array, zip(*log, strict=True))
    assert fell.sum() > 3 and (timed_out & ~fell).sum() > 3

    returns, total = [], 0
    for reward, ended in zip(rewards, fell | timed_out, strict=True):
        returns.append(total := 0.99 * total + reward)
        total *= not ended

    weights = jax.tree.map(lambda x: torch.tensor(x, requires_grad=True), first)
    adam = torch.optim.Adam(jax.tree.leaves(weights), eps=1e-5)
    for i in range(UPDATES):
        now, earlier = slice(i * ROLLOUT, (i + 1) * ROLLOUT), seen[: i * ROLLOUT]
        mean, variance = (earlier.mean(0), earlier.var(0)) if i else (0, 1)
        inputs, next_inputs = (
            torch.tensor((x[now] - mean) / np.sqrt(variance + 1e-8)).clip(-10, 10)
            for x in (seen, successors)
        )
        draws, scaled = torch.tensor(actions[now]), rewards[now] / np.std(returns[: now.stop])
        with torch.no_grad():
            old_log_probability, old_values = judge(torch, weights, inputs, draws)
            next_values = judge(torch, weights, next_inputs, draws)[1]
        arrays = scaled.clip(-10, 10), old_values.numpy(), next_values.numpy()
        advantages = torch.tensor(advantages_of(*arrays, fell[now], timed_out[now]))
        targets = advantages + old_values
        advantages = (advantages - advantages.mean()) / advantages.std(correction=0)
        for epoch in range(EPOCHS):
            log_probability, values = judge(torch, weights, inputs, draws)
            ratio = (log_probability - old_log_probability).exp()
            gain = torch.minimum(ratio * advantages, ratio.clip(0.8, 1.2) * advantages)
            near = old_values + (values - old_values).clip(-0.2, 0.2)
            error = torch.maximum((values - targets) ** 2, (near - targets) ** 2)
            adam.zero_grad()
            (0.25 * error - gain).mean().backward()
            torch.nn.utils.clip_grad_norm_(jax.tree.leaves(weights), 0.5)
            adam.param_groups[0]["lr"] = 3e-4 * (1 - (i * EPOCHS + epoch) / (UPDATES * EPOCHS))
            adam.step()

    ours = jax.device_get(run[0][0]["params"])
    for start, found, due in zip(*map(jax.tree.leaves, (first, ours, weights)), strict=True):
        change = due.detach().numpy() - start
        assert np.linalg.norm(found - start - change) < 1e-3 * np.linalg.norm(change)
