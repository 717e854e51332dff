"""Every example in the docs and docstrings runs, every link leads somewhere, and the API page is whole."""

import doctest
import inspect
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import pytest

import lightning_tasks
import torchkreg

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
PUBLIC = [
    "",
    ".datasets",
    ".diagnostics",
    ".embeddings",
    ".functional",
    ".manifolds",
    ".metrics",
    ".plot",
    ".sklearn",
    ".distributed",
]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "example"}
    for number, example in enumerate(examples(page), 1):
        exec(compile(example, f"{page.name}, example {number}", "exec"), namespace)
    assert len(namespace) > 2


def test_docstring_examples_give_what_they_show():
    names = [
        module.name
        for package in (torchkreg, lightning_tasks)
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        if "_loop" not in module.name and "__main__" not in module.name
    ]
    results = [doctest.testmod(import_module(name)) for name in names]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


def test_links_lead_somewhere():
    links = [
        (page, link) for page in PAGES for link in re.findall(r"\]\(([^):#]+)[)#]", page.read_text("utf-8"))
    ]
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("name", [*(f"torchkreg{suffix}" for suffix in PUBLIC), "lightning_tasks"])
def test_every_public_name_is_documented(name):
    module, page = import_module(name), (ROOT / "docs" / "api.md").read_text("utf-8")
    members = {member: getattr(module, member) for member in module.__all__}
    assert [member for member, value in members.items() if not value.__doc__] == []
    assert [m for m, value in members.items() if not inspect.ismodule(value) and f"`{m}" not in page] == []
