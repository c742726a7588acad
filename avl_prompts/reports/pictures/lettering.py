"""Users' names in a picture: the fonts that have their characters, and their width in inches."""

import textwrap
from functools import cache

from matplotlib.font_manager import findfont, fontManager, get_font

from avl_prompts.text import printable

FONT = "DejaVu Sans"  # It comes with matplotlib.


def drawable(text: str) -> str:
    """A character that no font has becomes its code, since empty boxes would all look alike."""
    return "".join(c if _font_with(c) else ascii(c)[1:-1] for c in printable(text))


def families(text: str) -> list[str]:
    return [*dict.fromkeys([FONT, *(font[0] for font in map(_font_with, text) if font)])]


def width_of(text: str, size: float) -> float:
    return sum(map(_advance, drawable(text))) * size / 72


def wrapped(text: str, size: float, width: float) -> list[str]:
    """The whole of it, in drawable lines no wider than `width`."""
    text = drawable(text)
    narrowest = size / 72 / 4
    for count in range(min(len(text), int(width / narrowest)), 0, -1):
        lines = textwrap.wrap(text, count, break_on_hyphens=False)
        if all(width_of(line, size) <= width for line in lines):
            return lines or [text]
    return [text]


@cache
def _font_with(character: str) -> tuple[str, str] | None:
    """Its family and its file."""
    if ord(character) in _characters(path := findfont(FONT)):
        return FONT, path
    for font in sorted(fontManager.ttflist, key=lambda font: (font.name, font.fname)):
        is_regular = (font.style, font.weight, font.stretch) == ("normal", 400, "normal")
        is_boxes = font.name.startswith(("Last Resort", "LastResort", ".LastResort"))
        if is_regular and not is_boxes and ord(character) in _characters(font.fname):
            return font.name, font.fname
    return None


@cache
def _characters(path: str) -> frozenset[int]:
    """None unless it has TrueType outlines, as which a PDF embeds it."""
    try:
        font = get_font(path)
    except (OSError, RuntimeError):  # It was removed after matplotlib listed it.
        return frozenset()
    profile = font.get_sfnt_table("maxp")
    is_truetype = font.scalable and profile is not None and profile["version"] == (1, 0)
    return frozenset(font.get_charmap() if is_truetype else ())


@cache
def _advance(character: str) -> float:
    """As a share of the font's size."""
    found = _font_with(character)
    assert found is not None
    font = get_font(found[1])
    font.set_size(100, 72)
    return font.load_char(ord(character)).linearHoriAdvance / 2**16 / 100
