"""Environments that run in Python, and that a collector steps eagerly or from compiled code.

**What the environment gives** is checked and copied at each step. An observation that does not fit
the declared space's shape or dtype is refused, and so is an end flag that is neither 0 nor 1.

`info_fn` is first tried on a reset's info, to learn its shapes and dtypes. A reward may have an
axis, which is declared in a `reward_space` or in dm_env's `reward_spec`. If one is declared, or the
reset's info lacks a key, `init` takes one step to learn the shapes, and resets again.

**Under a trace**, `collect` calls back to the host for each step. On a CPU the callback writes
straight into XLA's memory. On an accelerator, and in a process with several devices, it is JAX's
`io_callback`, which costs about 0.1 ms more a step. The steps land on the device where the program
runs; those of an eager call, on the default device. The environment runs on XLA's threads, and not
always the same one. They round floats below the least normal one, about 1e-38 in float32, to zero.

- `vmap` and `shard_map` are refused, since there is one environment.
- `grad` reaches the policy's extras. A gradient through a float action is refused: return
  `jax.lax.stop_gradient(action)`.
- `jax.checkpoint` under `grad`, and `jax_debug_nans` at a NaN, raise an error, since they would
  take the steps a second time.
- An environment or `info_fn` that calls JAX raises an error, since it might wait for the program
  that waits for it.
- `render_mode="human"`, any `render_mode` in MuJoCo, and dm_control's pixels are refused, since
  they draw only on their own thread.
- A stale state, or an error in the environment, raises a `JaxRuntimeError` that holds the original
  message. If a worker of an `AsyncVectorEnv` has failed, make a new vector.
- Ctrl-C stops the program within half a second and a step, and raises once: a `KeyboardInterrupt`,
  or a `JaxRuntimeError` that names one. To notice it, the collector sets `signal.set_wakeup_fd`
  when it is traced on the main thread. If an event loop holds that already, Ctrl-C may have to wait
  for the program's end.
"""
