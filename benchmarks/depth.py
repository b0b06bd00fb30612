"""Counts the sequential steps of the parallel method, in the program lowered for CUDA."""

import math
from typing import Any

import jax
import numpy as np

import jaxagents as ja


def _blank(shape: tuple[int, ...]) -> ja.Steps:
    numbers, flags = (jax.ShapeDtypeStruct(shape, dtype) for dtype in (np.float32, bool))
    return ja.Steps(numbers, numbers, numbers, flags)


def pack(shape: tuple[int, ...]) -> Any:
    return jax.jit(ja.pack_history).trace(_blank(shape), 0.99)


def gae(shape: tuple[int, ...]) -> Any:
    def advantages(s: ja.Steps) -> Any:
        ends = {"terminated": s.terminated, "truncated": s.truncated, "discount": 0.99}
        return ja.gae(s.reward, values=s.action, next_values=s.observation, lambda_=0.95, **ends)

    return jax.jit(advantages).trace(_blank(shape))


def sequential_steps(traced: Any) -> int:
    """The longest chain of steps that each wait for the one before.

    A float addition is one step: each link of the recurrence has one, unrolled or not. A sort or a
    running sum of `n` items counts `log2(n)`. The program must have no loop.
    """
    module = traced.lower(lowering_platforms=("cuda",)).compiler_ir("stablehlo")
    functions = {function.name.value: function for function in module.body.operations}

    def walk(block: Any, inputs: list[int], outer: dict[Any, int]) -> list[int]:
        depth = outer | dict(zip(block.arguments, inputs, strict=True))
        for view in block.operations:
            op, name = view.operation, view.operation.name.partition(".")[2]
            before = [depth[operand] for operand in op.operands]
            if name == "return":
                break
            if name == "while":
                raise ValueError("the program has a loop")
            if name == "call":
                after = walk(functions[op.attributes["callee"].value].entry_block, before, {})
            elif name == "case":
                after = list(
                    np.max([walk(branch.blocks[0], [], depth) for branch in op.regions], 0)
                )
            else:
                cost = int(name == "add" and "f32" in str(op.result.type))
                if name == "sort":
                    cost = math.ceil(math.log2(op.results[0].type.shape[0]))
                elif name == "reduce_window":
                    cost = math.ceil(math.log2(max(op.attributes["window_dimensions"])))
                after = [max(before, default=0) + cost] * len(op.results)
            depth |= zip(op.results, after, strict=True)
        return before

    entry = functions["main"].entry_block
    return max(walk(entry, [0] * len(entry.arguments), {}))


def main() -> None:
    workloads = [(pack, (128, 64)), (pack, (256, 1024)), (pack, (2**20, 1))]
    for program, shape in [*workloads, (gae, (128, 8192)), (gae, (1024, 1024)), (gae, (2**20, 1))]:
        print(f"{program.__name__} {shape}: {sequential_steps(program(shape))} sequential steps")
