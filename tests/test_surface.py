"""What is public stays as it is, and is all that an import loads."""

import ast
import dataclasses
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import jaxagents as ja
from jaxagents.specs.distribution_spec import Deterministic

ROOT = Path(__file__).parents[1]
MODULES = ["", ".data", ".envs", ".history", ".networks", ".networks.utils", ".specs", ".targets"]
MODULES += [".utils", ".utils.common", ".utils.eager_utils"]
MODULES += [
    f".specs.{name}"
    for name in ("array_spec", "tensor_spec", "bandit_spec_utils", "distribution_spec")
]
# Results that users read but never construct.
RESULTS = [ja.history.Episodes, Deterministic]
# Names that users only annotate with, so their arguments and members are not promised.
ANNOTATIONS = {"DatasetIterator", "Episodes", "Policy", "ReplayState", "Spec"}
# The data classes that users build.
SETTINGS = [ja.ActionHead, ja.BatchSquash, ja.FrameStack, ja.ReplayBuffer]
LAYERS = [
    {"_core"},
    {"specs", "targets", "compiling"},
    {"history"},
    {"networks", "envs", "replay"},
    {"data"},
    {"stored"},
    {"utils"},
    {"__init__"},
]
RANK = {package: rank for rank, layer in enumerate(LAYERS) for package in layer}


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if not p.name.startswith("_")]
    return str(inspect.Signature(plain))


def members(cls):
    for base in cls.__mro__:
        if base.__module__.startswith("jaxagents"):
            yield from (
                n for n in [*vars(base), *inspect.get_annotations(base)] if not n.startswith("_")
            )


def exports():
    for suffix in MODULES:
        module = importlib.import_module("jaxagents" + suffix)
        yield from ((f"{module.__name__}.{name}", getattr(module, name)) for name in module.__all__)


def describe(path, value):
    """One line for a public name and for each of its members, with their arguments."""
    if not callable(value) or path.rpartition(".")[2] in ANNOTATIONS:
        yield path
    elif not inspect.isclass(value):
        yield path + signature(value)
    else:
        # States and results are handed out, not constructed.
        built = not issubclass(value, tuple | Exception | ja.Lanes)
        built &= not (dataclasses.is_dataclass(value) and value not in SETTINGS)
        built &= not getattr(value, "_is_protocol", False)
        yield path + (signature(value) if built else "")
        for member in sorted(set(members(value))):
            found = getattr(value, member, None)
            own = inspect.isroutine(found) and found.__module__.startswith("jaxagents")
            yield f"{path}.{member}" + (signature(found) if own else "")


def surface(repeat=False):
    """Unless `repeat`, something with several paths is described only at its first."""
    seen = set()
    for path, value in exports():
        yield from describe(path, value) if repeat or id(value) not in seen else [path]
        seen.add(id(value))
    for result in RESULTS:
        yield from (f"<{result.__name__}>.{member}" for member in sorted(set(members(result))))


def parameters(line):
    """Those that may be passed by position, and the rest. Each is as written, with its default."""
    written = [p for p in line.partition("(")[2][:-1].split(", ") if p]
    star = next((i for i, p in enumerate(written) if p.startswith("*")), len(written))
    return written[:star], [p for p in written[star:] if p != "*"]


def still_takes(released, today):
    """Whether the released parameters are as they were, and any new ones are optional."""
    if "(" not in released:
        return True
    (old_positional, old_rest), (positional, rest) = parameters(released), parameters(today)
    added = positional[len(old_positional) :] + [p for p in rest if p not in old_rest]
    takes_any_number = any(p[0] == "*" and p[1] != "*" for p in old_rest)
    return (
        "(" in today
        and (positional if takes_any_number else positional[: len(old_positional)])
        == old_positional
        and [p for p in rest if p in old_rest] == old_rest
        and all("=" in p or p.startswith("*") for p in added)
    )


def test_the_public_surface_is_pinned():
    """surface.txt lists today's surface, so that a change to it shows in a diff."""
    assert list(surface()) == (ROOT / "tests/surface.txt").read_text().splitlines()


def test_what_was_released_still_works():
    """released.txt is surface.txt as released. A line changes only with a step in CHANGELOG.md."""
    today = {line.partition("(")[0]: line for line in surface(repeat=True)}
    for line in (ROOT / "tests/released.txt").read_text().splitlines():
        assert still_takes(line, today[line.partition("(")[0]]), line


@pytest.mark.parametrize(
    ("today", "allowed"),
    [
        ("f(a, b=1, *, c, d=2)", True),
        ("f(a, b=1, e=0, *, c, g=(), d=2)", True),
        ("f(a, b=1, *, c, d=2, e)", False),
        ("f(a, e=0, b=1, *, c, d=2)", False),
        ("f(x, b=1, *, c, d=2)", False),
        ("f(a, b=0, *, c, d=2)", False),
        ("f(a, b=1, *, c, d=3)", False),
        ("f(a, b=1, *, d=2, c)", False),
        ("f(a, b=1, *, c)", False),
        ("f(a, *, b=1, c, d=2)", False),
        ("f(a, b=1, /, *, c, d=2)", False),
        ("f", False),
    ],
)
def test_a_released_function_may_only_gain_optional_arguments(today, allowed):
    assert still_takes("f(a, b=1, *, c, d=2)", today) == allowed


def wrong_imports(package, source):
    """What `source` imports from another package of its own layer or above."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "Imports are absolute."
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for name in (prefix + alias.name for alias in node.names):
                root, *rest = name.split(".")
                target = rest[0] if rest and rest[0] in RANK else "__init__"
                if root == "jaxagents" and target != package and RANK[target] >= RANK[package]:
                    yield name


def test_imports_point_one_way():
    root = Path(ja.__file__).parent
    packages = {f: f.relative_to(root).parts[0].removesuffix(".py") for f in root.rglob("*.py")}
    assert set(packages.values()) == set(RANK)
    for file, package in packages.items():
        assert list(wrong_imports(package, file.read_text())) == [], file


@pytest.mark.parametrize(
    "source",
    [
        "from jaxagents.data.minari import reading",
        "def f(): import jaxagents.envs.policy",
        "from jaxagents import Steps",
        "import jaxagents as ja",
    ],
)
def test_an_import_from_above_or_beside_is_found(source):
    assert len(list(wrong_imports("replay", source))) == 1


def test_importing_loads_no_optional_library_and_starts_no_back_end():
    script = """
import sys, jax, jaxagents
optional = "gymnax gymnasium minari dm_env distrax torch tqdm pandas h5py pyarrow google.protobuf"
optional += " flax.nnx"
assert not set(optional.split()) & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)  # Refused once a back end has started.
assert len(jax.devices("cpu")) == 3
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_editors_find_the_source_of_every_public_class():
    for path, value in exports():
        if inspect.isclass(value):
            assert f"class {value.__name__}" in inspect.getsource(value), path
