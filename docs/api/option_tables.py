"""A Griffe extension that shows an options dataclass as a table of its defaults and descriptions.

Static analysis sees `option(...)` calls in place of the defaults, and no description for a field
that a subclass repeats, so the defaults are read from the class itself.
"""

from pkgutil import resolve_name

import griffe

from avl_prompts.config.options import Options
from avl_prompts.config.training import PromptOptions, TrainingOptions


class OptionTables(griffe.Extension):
    def on_package(self, *, pkg, **kwargs):
        if pkg.name != "avl_prompts":
            return
        modules = [*pkg["config"].modules.values(), *pkg["methods"].modules.values()]
        for cls in (cls for module in modules for cls in _classes(module)):
            options = resolve_name(cls.path)
            if issubclass(options, Options):
                cls.members.pop("__init__", None)
                if options.specs():
                    own = cls.docstring.value if cls.docstring else ""
                    text = "\n\n".join([own, *_table(cls, options)]).strip()
                    cls.docstring = griffe.Docstring(text, parent=cls)


def _classes(module):
    return [] if module.is_alias else [c for c in module.members.values() if _is_own_class(c)]


def _is_own_class(member):
    return not member.is_alias and member.is_class


def _table(cls, options):
    """Without the fields that it takes unchanged from a shared base, which it links to."""
    base = next((b for b in (PromptOptions, TrainingOptions) if b in options.__mro__[1:]), None)
    shared = {name: spec.default for name, spec in base.specs().items()} if base else {}
    rows = [
        f"| `{name}` | {_default(spec)} | {_description(cls, name)} |"
        for name, spec in options.specs().items()
        if spec.default != shared.get(name, ...) and spec.flag in (None, *options.flags())
    ]
    yield "\n".join(["| Option | Default | Description |", "|---|---|---|", *rows])
    if base:
        path = "avl_prompts" if base is PromptOptions else base.__module__
        yield f"It also has the options of [`{base.__name__}`][{path}.{base.__name__}]."


def _default(spec):
    wide = "" if spec.wide_default is ... else f", or `{spec.wide_default!r}` from ViT-B's width"
    return f"`{spec.default!r}`{wide}"


def _description(cls, name):
    fields = (owner.members[name] for owner in (cls, *cls.mro()) if name in owner.members)
    return next((" ".join(f.docstring.value.split()) for f in fields if f.docstring), "")
