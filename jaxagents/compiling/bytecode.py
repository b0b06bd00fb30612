"""Which variables a function's code reads, and which of their attributes and items."""

import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

Token = tuple[str, Any]

_KINDS = {
    "LOAD_GLOBAL": "global",
    "LOAD_DEREF": "local",
    "LOAD_ATTR": "attribute",
    "LOAD_METHOD": "attribute",
    "LOAD_SUPER_ATTR": "attribute",
    "LOAD_CONST": "constant",
    "LOAD_SMALL_INT": "constant",
    "STORE_ATTR": "store",
    "STORE_SUBSCR": "[]=",
    "BINARY_SUBSCR": "[]",
}


class Read(NamedTuple):
    """`self.rates["actor"]` reads the local `self`, with an attribute and an item as its steps.

    The scope is None for the result of an expression, as in `f().x`.
    """

    scope: str | None
    name: str
    steps: tuple[Token, ...]


@functools.lru_cache(maxsize=4096)
def reads_in(code: CodeType) -> tuple[Read, ...]:
    """What `code` and its nested functions read. The target of `=` or of `+= 1` is left out."""
    found, tokens, i = [], [*_tokens(code), *[("end", None)] * 2], 0
    while i < len(tokens) - 2:
        kind, name = tokens[i]
        scope = kind if kind in ("global", "local") else None
        steps = [tokens[i]] if kind == "attribute" else []
        i += 1
        while scope or steps:
            ahead = tokens[i][0], tokens[i + 1][0]
            if ahead[0] == "attribute":
                steps.append(tokens[i])
                i += 1
            elif ahead == ("constant", "[]"):
                steps.append(("item", tokens[i][1]))
                i += 2
            else:
                if ahead[0] != "store" and ahead not in [("constant", "[]="), ("constant", "+=")]:
                    found.append(Read(scope, str(name), tuple(steps)))
                break
    if "super" in code.co_names and code.co_argcount:
        found.append(Read("local", code.co_varnames[0], ()))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            found += reads_in(constant)
        elif isinstance(constant, str) and "getattr" in code.co_names:
            found.append(Read(None, "", (("attribute", constant),)))
    return tuple(found)


def _tokens(code: CodeType) -> Iterator[Token]:
    """The instructions, in terms that are the same for every version of Python."""
    cells = code.co_cellvars + code.co_freevars
    for op in dis.get_instructions(code):
        if "LOAD_FAST" in op.opname:  # One instruction may store a variable and load one, or two.
            names = op.argval if isinstance(op.argval, tuple) else (op.argval,)
            for name in names[op.opname.startswith("STORE") :]:
                # A cell is loaded this way only to hand it to a nested function.
                yield "cell" if name in cells else "local", name
        elif op.opname == "BINARY_OP":
            yield op.argrepr, None
        elif op.opname not in ("COPY", "EXTENDED_ARG"):
            yield _KINDS.get(op.opname, "other"), op.argval
