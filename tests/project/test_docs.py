"""Every link, path, command and config key in the docs exists."""

import ast
import re
import shlex
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from sut import __version__
from sut.cli.arguments import parse
from sut.config.files import load_config

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
CHANGELOG = ROOT / "CHANGELOG.md"  # It also names what is gone.


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def tokens(page):
    blocks = MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def code_spans(page):
    return [token.content for token in tokens(page) if token.type == "code_inline"]


def anchors(page):
    """As GitHub makes them from headings."""
    found = tokens(page)
    titles = (found[n + 1].content for n, x in enumerate(found) if x.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    for token in tokens(page):
        if token.type in ("link_open", "image"):
            yield token.attrs.get("href") or token.attrs["src"]
        elif token.type == "html_block":
            yield from re.findall(r'src="([^"]+)"', token.content)


def defined_names(path):
    names = set()
    for node in ast.parse(path.read_text(encoding="utf-8")).body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            methods = (x.name for x in node.body if isinstance(x, ast.FunctionDef))
            names |= {node.name, *(f"{node.name}.{method}" for method in methods)}
    return names


@each([*MANUAL, CHANGELOG])
def test_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for link in links(page):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        is_found = target.exists() and (not anchor or anchor in anchors(target))
        if not (is_found or link.startswith("https://")):
            broken.append(link)
    assert broken == []


@each(MANUAL)
def test_paths_and_the_functions_in_them_exist(page):
    folders = ("sut/", "tests/", "benchmarks/", "configs/", "examples/", ".ci/")
    paths = [span for span in code_spans(page) if span.startswith(folders)]
    assert [path for path in paths if not (ROOT / path).exists()] == []
    places = re.findall(r"`([\w.]+)` in \[.*?\]\((\S+\.py)\)", page.read_text(encoding="utf-8"))
    assert [name for name, path in places if name not in defined_names(page.parent / path)] == []


def test_the_architecture_names_every_package_and_only_its_files():
    package, named = None, set()
    text = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    for first, last in re.findall(r"(?m)^\|(.*?)\|.*\|(.*?)\|$", text.split("## Invariants")[0]):
        for name in re.findall(r"`(.+?)`", first):
            named.add(package := ROOT / name)
        for name in re.findall(r"`(.+?)`", last):
            assert (package / name).exists()
    assert named == {ROOT / "sut", *(path.parent for path in ROOT.glob("sut/*/__init__.py"))}


def test_the_readme_lists_every_page():
    assert {ROOT / link for link in links(ROOT / "README.md")} >= set(ROOT.glob("docs/*.md"))


def test_pages_that_the_source_names_exist():
    patterns = ("sut/**/*.py", "benchmarks/*.py", "examples/*.py", "configs/*.yaml")
    texts = (path.read_text(encoding="utf-8") for x in patterns for path in ROOT.glob(x))
    named = {name for text in texts for name in re.findall(r"docs/\w+\.md", text)}
    assert {name for name in named if not (ROOT / name).exists()} == set()


def test_the_changelog_has_this_version():
    assert f"\n## {__version__}\n" in CHANGELOG.read_text(encoding="utf-8")


def test_commands_parse_and_their_configs_load():
    scripts = (x.content for page in MANUAL for x in tokens(page) if x.info == "sh")
    commands = re.findall(r"(?m)\bsut ([^<#\n]+)", "".join(scripts).replace("\\\n", ""))
    assert len(commands) > 40
    for command in commands:
        if "[" in command or "://" in command:  # A synopsis, or a bucket.
            continue
        arguments = parse(shlex.split(command))
        config = getattr(arguments, "config", None)
        if config and not arguments.plugin:
            is_stored = str(config).endswith("/config.yaml")  # An earlier command wrote it.
            load_config("lm-small" if is_stored else config, arguments.overrides)


def test_config_keys_are_in_the_reference():
    sections = "data|model|loss|optimizer|train|decode|eval|mesh"
    key = re.compile(rf"(?:^| )((?:{sections})\.(?!py\b|[ct]sv\b)[\w.-]+)")
    reference = " ".join(code_spans(ROOT / "docs/configuration.md"))
    named = {name for page in MANUAL for span in code_spans(page) for name in key.findall(span)}
    assert {name for name in named if name not in reference} == set()
