"""MkDocs hooks that add CHANGELOG.md to the site, although it lies outside docs/."""

from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

CHANGELOG = Path(__file__).parents[1] / "CHANGELOG.md"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Put it beside index.md, where its links no longer begin with `docs/`."""
    text = CHANGELOG.read_text(encoding="utf-8").replace("](docs/", "](")
    files.append(File.generated(config, CHANGELOG.name, content=text))
    return files


def on_page_markdown(markdown: str, **_: object) -> str:
    """A link to it climbs one folder fewer on the site than in the repository."""
    return markdown.replace("../CHANGELOG.md", "CHANGELOG.md")
