"""What is public stays as it is, is documented, and is all that an import loads."""

import ast
import dataclasses
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import jaxagents as ja
from jaxagents.history.statistics.tracker import Episodes
from jaxagents.specs.distribution_spec import Deterministic

ROOT = Path(__file__).parents[1]
MODULES = ["", ".data", ".envs", ".history", ".networks", ".networks.utils", ".specs", ".targets"]
MODULES += [".utils", ".utils.common", ".utils.eager_utils"]
MODULES += [
    f".specs.{name}"
    for name in ("array_spec", "tensor_spec", "bandit_spec_utils", "distribution_spec")
]
# Results that users read but never name.
RESULTS = [Episodes, Deterministic]
SETTINGS = [ja.BatchSquash, ja.ReplayBuffer]  # The data classes that users build.
LAYERS = [{"_core"}, {"specs", "targets"}, {"history"}, {"networks", "data", "envs"}, {"utils"}]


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


def surface():
    """One line for each public name and member, with its arguments."""
    seen = set()
    for suffix in MODULES:
        module = importlib.import_module("jaxagents" + suffix)
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if id(value) in seen or not callable(value):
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
            seen.add(id(value))
    for result in RESULTS:
        yield from (f"<{result.__name__}>.{member}" for member in sorted(set(members(result))))


def test_the_public_surface_is_pinned():
    """Add lines to surface.txt freely. Changing or removing one may break users' programs."""
    assert list(surface()) == (ROOT / "tests/surface.txt").read_text().splitlines()


def test_every_public_name_has_a_reference_entry():
    code = " ".join(
        re.findall(r"`[^`\n]+`", "".join(p.read_text() for p in ROOT.glob("docs/*.md")))
    )
    names = {line.partition("(")[0].rpartition(".")[2] for line in surface()}
    assert names - set(re.findall(r"\w+", code)) == set()


def test_imports_point_one_way():
    rank = {package: i for i, layer in enumerate(LAYERS) for package in layer}
    files = list(Path(ja.__file__).parent.glob("*/*.py"))
    assert {file.parent.name for file in files} == set(rank)
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), file
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for root, *rest in ((prefix + alias.name).split(".") for alias in node.names):
                    if root == "jaxagents" and rest[0] != file.parent.name:
                        assert rank[rest[0]] < rank[file.parent.name], (file, rest)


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
