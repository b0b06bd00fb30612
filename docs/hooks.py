"""Puts the README, the changelog and the examples on the site, so that the guides' links hold."""

import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]


def on_files(files, config):
    pages = {"index.md": (ROOT / "README.md").read_text().replace("](docs/", "](")}
    pages["CHANGELOG.md"] = (ROOT / "CHANGELOG.md").read_text().replace("](docs/", "](")
    for path in ROOT.glob("examples/*.py"):
        pages[f"examples/{path.stem}.md"] = f"# {path.name}\n\n```python\n{path.read_text()}```\n"
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))


def on_page_markdown(markdown, **_):
    markdown = re.sub(r"\]\((?:\.\./)?(examples/\w+)\.py\)", r"](\1.md)", markdown)
    return markdown.replace("](../README.md", "](index.md").replace("](../CHANGELOG", "](CHANGELOG")
