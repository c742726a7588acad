"""The page of each method and plugin names every option of its own."""

import pytest

from avl_prompts.config.method import PLUGINS
from avl_prompts.config.registry import METHODS
from avl_prompts.config.training import PromptOptions
from avl_prompts.methods.single import SinglePromptOptions
from manual.pages import text_of

_PAGES = {
    "zero-shot": "clip",
    "projection": "gradient-projection",
    "statistics": "class-statistics",
}


def unnamed(options, page, shared):
    """A shared option is a method's own where its default differs."""
    text, defaults = text_of(f"docs/methods/{page}.md"), {k: s.default for k, s in shared.items()}
    own = [k for k, spec in options.specs().items() if spec.default != defaults.get(k, ...)]
    return [name for name in own if f"`{name}`" not in text]


@pytest.mark.parametrize("name", [name for name, method in METHODS.items() if not method.plugins])
def test_a_methods_page_names_its_options(name):
    method = METHODS[name]
    page = "baselines" if method.is_baseline else _PAGES.get(name, name)
    shared = SinglePromptOptions if name == "best" else PromptOptions
    assert unnamed(method.options, page, shared.specs()) == []


@pytest.mark.parametrize("name", PLUGINS)
def test_a_plugins_page_names_its_options(name):
    assert unnamed(PLUGINS[name][0], _PAGES.get(name, name), {}) == []
