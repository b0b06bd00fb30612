"""The Python in the README, docs/ and docstrings runs, and prints what they show."""

import ast
import doctest
import importlib
import re
from pathlib import Path

import pytest

from tests.oracles import import_nnx

ROOT = Path(__file__).parents[1]
PAGES = {
    path: re.findall(r"(?s)```python\n(.*?)```(?:\n\n```output\n(.*?)```)?", path.read_text())
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


def code_of(page):
    return "\n".join(block for block, _ in PAGES[page])


def skip_unless_installed(code):
    for library in ("gymnax", "gymnasium", "minari", "distrax", "dm_env", "matplotlib"):
        if re.search(rf"(import|from) {library}|_{library}\(", code):
            pytest.importorskip(library)
    if "import nnx" in code:
        import_nnx()


def marked(page):
    """A page that imports an environment suite runs only where the suites are installed."""
    needs_suites = re.search("import (navix|ale_py|pgx)|from mujoco_playground", code_of(page))
    marks = [pytest.mark.suites] if needs_suites else []
    if needs_suites or re.search("import (gymnax|optax)", code_of(page)):
        marks.append(pytest.mark.lenient)
    if page.stem == "tutorial":
        marks.append(pytest.mark.slow)
    return pytest.param(page, id=page.name, marks=marks)


# The page of formats needs files, so tests/history/test_formats.py runs it.
@pytest.mark.parametrize("page", [marked(x) for x in PAGES if PAGES[x] and x.stem != "formats"])
@pytest.mark.usefixtures("on_cpu")
def test_the_code_runs(page, tmp_path, monkeypatch, capsys):
    skip_unless_installed(code_of(page))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    names = {"__name__": "__main__"}
    for block, shown in PAGES[page]:
        exec(compile(block, str(page), "exec"), names)
        assert capsys.readouterr().out.endswith(shown)


def docstrings_with_examples():
    for path in sorted(ROOT.glob("jaxagents/**/*.py")):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                text, name = ast.get_docstring(node) or "", getattr(node, "name", "")
                if ">>>" in text:
                    yield pytest.param(module, text, id=f"{module}:{name}")


@pytest.mark.parametrize(("module", "text"), list(docstrings_with_examples()))
@pytest.mark.usefixtures("on_cpu")
def test_a_docstrings_example_runs(module, text):
    skip_unless_installed(text)
    names = dict(vars(importlib.import_module(module)))
    examples = doctest.DocTestParser().get_doctest(text, names, module, None, 0)
    assert doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(examples).failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / link if link else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]
