"""The Python in the README and in docs/ runs, top to bottom for each page."""

import re
from pathlib import Path

import pytest

from tests.oracles import import_nnx

ROOT = Path(__file__).parents[1]
PAGES = {
    path: re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL)
    for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


def marked(page):
    """A page that imports an environment suite runs only where the suites are installed."""
    needs_suites = re.search("import (navix|ale_py)|from mujoco_playground", "".join(PAGES[page]))
    marks = [pytest.mark.suites] if needs_suites else []
    if needs_suites or "import gymnax" in "".join(PAGES[page]):
        marks.append(pytest.mark.lenient)
    return pytest.param(page, id=page.name, marks=marks)


@pytest.mark.parametrize("page", [marked(page) for page in PAGES if PAGES[page]])
def test_the_code_runs(page, tmp_path, monkeypatch):
    code = "\n".join(PAGES[page])
    for library in ("gymnax", "gymnasium", "minari", "distrax", "dm_env"):
        if re.search(rf"import {library}|_{library}\(", code):
            pytest.importorskip(library)
    if "import nnx" in code:
        import_nnx()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    exec(compile(code, str(page), "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\(([\w./]+)(?:#[\w-]+)?\)", page.read_text()):
        assert (page.parent / link).exists(), link
