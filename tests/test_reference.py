"""The site builds, and its reference explains every public name."""

import inspect
import re
import subprocess
import sys
from collections import defaultdict

import pytest

from tests.test_surface import ANNOTATIONS, ROOT, exports, members

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def entries(tmp_path_factory):
    """The HTML under each name's heading, up to the next name's."""
    pytest.importorskip("mkdocstrings")
    site = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "-qd", site], cwd=ROOT, check=True)
    text = "".join(page.read_text() for page in site.glob("reference/*.html"))
    parts = re.split(r'<h\d id="(jaxagents[\w.]*)"', text)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def missing(entries):
    explained = {path for path, x in entries.items() if re.search(r"doc-contents[^>]*>\s*<p>", x)}
    paths = defaultdict(set)
    for path, value in exports():
        if not inspect.ismodule(value):
            paths[id(value), path.rpartition(".")[2]].add(path)
    for path, value in exports():
        name = path.rpartition(".")[2]
        if inspect.ismodule(value):
            continue
        if not (shown := paths[id(value), name] & explained):
            yield path
        elif inspect.isclass(value) and name not in ANNOTATIONS:
            # A member has a heading or is among the attributes, in its class or in a base.
            owners = shown.union(*(paths[id(x), x.__name__] & explained for x in value.__mro__))
            for member in members(value):
                listed = rf"<code>(<[^>]*>)*{member}(</\w+>)*</code>"
                if not any(
                    f"{x}.{member}" in explained or re.search(listed, entries[x]) for x in owners
                ):
                    yield f"{min(shown)}.{member}"


def test_every_public_name_is_explained(entries):
    assert sorted(set(missing(entries))) == []


@pytest.mark.parametrize("name", ["jaxagents.gae", "jaxagents.ReplayBuffer.add"])
def test_a_name_that_is_left_out_is_found(entries, name):
    assert name in set(missing({path: x for path, x in entries.items() if path != name}))
