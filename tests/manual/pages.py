"""The manual's pages, and the blocks of code in them."""

from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted(
    path.relative_to(ROOT).as_posix() for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"))
)


class Block(NamedTuple):
    language: str
    """Empty for an indented block."""
    code: str
    line: int


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def tokens_of(page):
    return MarkdownIt().enable("table").parse(text_of(page))


def blocks_of(page, language=None):
    blocks = [
        Block(token.info.strip(), token.content, token.map[0] + 1)
        for token in tokens_of(page)
        # An indented block after ::: holds mkdocstrings' options.
        if token.type == "fence" or (token.type == "code_block" and ":::" not in text_of(page))
    ]
    return [block for block in blocks if language in (None, block.language)]
