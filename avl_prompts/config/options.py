"""The base class of every options dataclass, and the metadata of its fields."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from functools import cache
from inspect import get_annotations
from numbers import Integral, Real
from types import NoneType
from typing import Any, ClassVar, Literal, Self, Union, get_args, get_origin, get_type_hints

from avl_prompts.checks import check_choice

Kind = Literal["model", "training", "indirect", "incidental"]
WIDE = 768
"""The width of ViT-B, from which an option's `wide_default` holds."""


@dataclass(frozen=True)
class Spec:
    """The type, the default and the metadata of one option.

    Attributes:
        kind: How `load` treats a value that differs from the checkpoint's. For a "model" option,
            which is the default, it refuses the checkpoint. For a "training" option it accepts the
            value if `allow` names the option. It does not compare an "indirect" option, which acts
            through a plugin or another option, or an "incidental" one, which changes no result.
        check: A function that raises `ValueError` for a bad value. It is called with the option as
            a keyword, as in `check(rank=4)`, unless the value is None.
        grows: Whether the option may be larger than in a checkpoint.
        absent: The value to assume for a stored file that lacks the option. By default it is the
            option's default.
        inherits: Whether `load` takes the checkpoint's value if the user has set none. This suits
            an option whose default has changed.
        wide_default: The default on a ViT that is at least as wide as ViT-B, where it differs.
            Such an option also `inherits`.
        flag: The dotted name on the command line and in `results.json`, or None for no flag.
        notable: Whether a report names the option beside the method when it is not at its default.
        shapes: What the option changes: the "model", the "protocol" that the model is tested in, or
            "nothing", which is the default for an incidental option. Runs of different protocols
            share no table and do not compete in a sweep.
    """

    type: Any
    default: Any
    flag: str | None
    kind: Kind = "model"
    check: Callable[..., None] | None = None
    grows: bool = False
    absent: Any = ...
    inherits: bool = False
    wide_default: Any = ...
    notable: bool = False
    shapes: Literal["model", "protocol", "nothing"] = "model"


def wide_defaults(specs: Mapping[str, Spec], width: int = WIDE) -> dict[str, Any]:
    """The `wide_default`s that hold at this width, under the keys of `specs`."""
    found = {key: spec.wide_default for key, spec in specs.items() if spec.wide_default is not ...}
    return found if is_wide(width) else {}


def is_wide(width: int) -> bool:
    return width >= WIDE


def option(default: Any, **spec: Any) -> Any:
    """Declare a field of an options dataclass, with a default and metadata.

    A subclass that repeats the field to change its default keeps the metadata, except for
    `wide_default`.

    Args:
        default: The option's default.
        **spec: Any of the attributes of `Spec`, such as `kind`, `check` or `absent`.
    """
    return field(default=default, metadata=spec)


@dataclass(frozen=True)
class Options:
    """The base class of the frozen dataclasses that hold a method's or a plugin's options.

    Fields hold numbers, strings, None and sequences of these, so that checkpoints can store them.
    """

    GROUP: ClassVar[str] = ""
    """The prefix of its fields' flags, such as "prompts" in `--prompts.top-k`."""

    def __post_init__(self) -> None:
        for name, spec in self.specs().items():
            value = getattr(self, name)
            _check_literal(name, value, spec.type)
            if spec.check is not None and value is not None:
                spec.check(**{name: value})
            if spec.kind != "incidental" and not is_plain(value):
                raise TypeError(
                    f"The option {name} must be a number, a string, None or a sequence of these, "
                    f"so that a checkpoint can hold it. Got {value!r}."
                )

    @classmethod
    def specs(cls) -> dict[str, Spec]:
        return _specs(cls)  # type: ignore[arg-type]

    @classmethod
    def flags(cls) -> dict[str, str]:
        """The name of the field that each flag sets."""
        return {spec.flag: name for name, spec in cls.specs().items() if spec.flag}

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """Build the options from a user's keywords. An unknown keyword raises `TypeError`."""
        for name in given.keys() - cls.specs().keys():
            raise TypeError(f"Unknown keyword {name!r}.{nearest(name, [*cls.specs()])}")
        return cls(**given)

    @classmethod
    def at_width(cls, width: int, given: Mapping[str, Any]) -> Self:
        """`of`, with the defaults for features of this width."""
        return cls.of({**wide_defaults(cls.specs(), width), **given})

    @classmethod
    def absent(cls) -> dict[str, Any]:
        """What each option was in a file that was stored before the option existed."""
        specs = cls.specs().items()
        return cls().values() | {k: spec.absent for k, spec in specs if spec.absent is not ...}

    @classmethod
    def inherited(cls, given: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
        """The values that a checkpoint's options `saved` impose on a user who has set `given`."""
        names = [name for name, spec in cls.specs().items() if spec.inherits]
        names += wide_defaults(cls.specs())
        return {name: saved[name] for name in names if name in saved and name not in given}

    def values(self) -> dict[str, Any]:
        """The values by name, in their JSON form and without the incidental options."""
        specs = self.specs().items()
        return {k: _stored(getattr(self, k)) for k, spec in specs if spec.kind != "incidental"}

    def by_flag(self) -> dict[str, Any]:
        values = self.values()
        return {flag: values[name] for flag, name in self.flags().items() if name in values}

    def _set(self, **values: Any) -> None:
        """Set an option that follows from others, in `__post_init__`."""
        vars(self).update(values)


def is_plain(value: Any) -> bool:
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return all(map(is_plain, value))
    return value is None or isinstance(value, str | Real)


def as_typed(flag: str) -> str:
    return "--" + flag.replace("_", "-")


def nearest(name: str, known: Sequence[str]) -> str:
    """A sentence to follow an error about a name, if a known one is close to it."""
    return "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, known, 1))


def _check_literal(name: str, value: Any, kind: Any) -> None:
    """Check a value whose type is `Literal[...]` or `Literal[...] | None`."""
    parts = get_args(kind) if get_origin(kind) is Union else (kind,)
    if all(get_origin(part) is Literal or part is NoneType for part in parts):
        choices = [c for part in parts for c in get_args(part) or [None]]
        check_choice(name, value, choices)


def _stored(value: Any) -> Any:
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Real):  # NumPy's too.
        return int(value) if isinstance(value, Integral) else float(value)
    return [_stored(item) for item in value]


@cache
def _specs(cls: type[Options]) -> dict[str, Spec]:
    types, specs = get_type_hints(cls), {}
    for base in cls.__mro__:
        if get_annotations(base) and "__dataclass_fields__" not in vars(base):
            raise TypeError(f"{base.__name__} needs the decorator @dataclass(frozen=True)")
        for name in {own.name for own in fields(cls)} & vars(base).keys() - {
            *get_annotations(base)
        }:
            raise TypeError(f"{base.__name__}.{name} needs a type, as in `{name}: float = ...`")
    for own in fields(cls):
        said: dict[str, Any] = {"flag": f"{cls.GROUP}.{own.name}".lstrip(".")}
        for base in reversed(cls.__mro__):
            if declared := vars(base).get("__dataclass_fields__", {}).get(own.name):
                said |= {"wide_default": ..., **declared.metadata}
        default = own.default if own.default_factory is MISSING else own.default_factory()
        if default is MISSING:
            raise TypeError(f"The option {own.name} of {cls.__name__} needs a default")
        if said.get("kind") == "incidental":
            said.setdefault("shapes", "nothing")
        specs[own.name] = Spec(types[own.name], default, **said)
        check_choice("kind", specs[own.name].kind, get_args(Kind))
    return specs
