"""The manual builds as a site, and no link is broken there or in the repository."""

import re
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

import avl_prompts
from manual.pages import PAGES, ROOT, text_of, tokens_of


def test_the_site_builds_without_a_warning_and_holds_every_public_name(tmp_path):
    build = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", tmp_path]
    built = subprocess.run(build, cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stderr
    reference = "".join(page.read_text("utf-8") for page in tmp_path.glob("api/**/*.html"))
    assert [n for n in avl_prompts.__all__ if f'id="avl_prompts.{n}"' not in reference] == []


def anchors_of(page):
    """As GitHub makes them from the headings."""
    prose = re.sub(r"```.*?```", "", text_of(page), flags=re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_work_in_the_repository(page):
    spans = [span for token in tokens_of(page) for span in token.children or ()]
    links = [urlsplit(span.attrs.get("href") or span.attrs.get("src") or "") for span in spans]
    broken = []
    for link in (link for link in links if not link.scheme and (link.path or link.fragment)):
        target = (ROOT / page).parent / link.path if link.path else ROOT / page
        if not target.exists() or (link.fragment and link.fragment not in anchors_of(target)):
            broken.append(link.geturl())
    assert broken == []


def test_the_code_names_only_pages_that_exist():
    folders = ("avl_prompts", "benchmarks", "strategies")
    code = "".join(p.read_text("utf-8") for f in folders for p in (ROOT / f).rglob("*.py"))
    assert {*re.findall(r"docs/[\w/-]+\.md", code)} - {*PAGES} == set()
