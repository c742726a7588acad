"""Read a stored run or comparison as a request, to repeat or resume it. Imports no torch.

A stored file never has a module imported: it can only choose among the installed methods and those
that the user has named.
"""

import json
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from avl_prompts.config.method import Method
from avl_prompts.config.options import as_typed
from avl_prompts.config.registry import METHODS, method_names
from avl_prompts.config.values import Words, differences
from avl_prompts.experiments.config import GENERAL, OF_ONE_COMMAND, why_refused, without_defaults
from avl_prompts.experiments.request import (
    Entry,
    Request,
    option_of,
    read_entry,
    read_keywords,
    typed_value,
)
from avl_prompts.experiments.results import (
    INCIDENTAL,
    Results,
    backbone_of,
    recorded_defaults,
    with_absent,
    write_json,
)
from avl_prompts.experiments.scenarios import SCENARIOS
from avl_prompts.storage.files import REPLACEMENT, sole_writer
from avl_prompts.storage.upgrades import (
    SETTINGS_VERSION,
    upgraded_comparison,
    upgraded_run_settings,
)

COMPARISON = "comparison.json"
_NO_FLAGS = ("own_method", "former_defaults")
_MARK, _FORMAT = "avl_prompts_comparison", 1


def find_stored(out: Path, command: str) -> Path:
    """The file that says what `--resume` goes on with."""
    names = {
        "run": [f"{REPLACEMENT}/run.json", "run.json", "results.json"],
        "compare": [COMPARISON],
    }
    found = {c: [out / name for name in names[c] if (out / name).is_file()] for c in names}
    if found.get(command):
        return found[command][0]
    for other in filter(found.get, names):
        raise ValueError(
            f"{out} was written by avl-prompts {other}. Use avl-prompts {other} --resume."
        )
    raise ValueError(
        f"{out} has no {COMPARISON if command == 'compare' else 'run.json'} that says what "
        "to resume. Check --out, or give the whole command, with its method and its --data."
    )


def read_stored(path: Path, given: Request) -> Request:
    """Read run.json, results.json or comparison.json. `given` is the rest of the command."""
    try:
        content = json.loads(path.read_bytes())
        if _MARK in content:
            request = _comparison(content, given)
        elif "settings" in content:
            request = _run(Results.read(path).settings, given)
        else:
            request = _run(upgraded_run_settings(content), given)
    except (json.JSONDecodeError, UnicodeError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} is damaged, or is not a run.json, results.json or comparison.json ({error})"
        ) from error
    for entry in given.entries:
        if entry.flags or entry.method not in [own.method for own in request.entries]:
            held = ", ".join(dict.fromkeys(own.method.name for own in request.entries))
            raise ValueError(
                f"{path} is for {held}. Leave the methods out of the command, or name only these, "
                "without options in quotes."
            )
    return request


def write_comparison(out: Path, request: Request) -> None:
    methods = [
        {"name": e.method.name, "defined_in": e.method.defined_in, "words": e.words}
        | {"flags": _encoded(e.flags), "former_defaults": e.inherited.get("former_defaults", {})}
        for e in request.entries
    ]
    content = {"methods": methods, "flags": _encoded(request.flags)}
    with sole_writer(out, COMPARISON, wait=True):  # An array of jobs may share the folder.
        refuse_users_comparison(out)
        write_json(
            out / COMPARISON, {_MARK: _FORMAT, **content, "defaults_version": SETTINGS_VERSION}
        )


def refuse_users_comparison(out: Path) -> None:
    if (path := out / COMPARISON).exists() and _MARK.encode() not in path.read_bytes()[:64]:
        raise FileExistsError(
            f"{path} was not written by avl-prompts, and would be replaced. Choose another --out, "
            "or move it."
        )


def changes_since(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """How two runs' recorded settings differ in what they compute."""
    defaults, absent = recorded_defaults(now)
    ignored = [*INCIDENTAL, *earlier.get("unrecorded", ())]
    if backbone_of(earlier) == backbone_of(now):  # A scheduler gives each job other paths.
        ignored.append("backbone")
    if earlier.get("data_fingerprint") != now["data_fingerprint"]:
        ignored.remove("split_seed")  # It may be the cause.
    return differences(with_absent(earlier, defaults | absent), now, ignored)


def _comparison(content: dict[str, Any], given: Request) -> Request:
    if content[_MARK] > _FORMAT or content["defaults_version"] > SETTINGS_VERSION:
        raise ValueError("This comparison needs a newer release of avl-prompts")
    entries = []
    for stored in upgraded_comparison(content)["methods"]:
        known = _known(stored["name"], stored["defined_in"], given)
        own = _decoded(stored["flags"]), stored["words"]
        inherited = {"former_defaults": stored["former_defaults"]}
        entries.append(Entry(known.method, known.named, *own, inherited))
    return Request(entries, _decoded(content["flags"]))


def _run(record: dict[str, Any], given: Request) -> Request:
    known = _known(record["method"], record.get("defined_in"), given)
    if record["defaults_version"] > SETTINGS_VERSION:
        raise ValueError("This run needs a newer release of avl-prompts")
    flags, asked = _recorded_flags(record, known.method), set(map(option_of, given.flags))
    for flag in ("preset", "clip.preset"):
        value = flags.get(flag)
        if flag in asked and given.flags.get(flag, ...) not in (value, Words([str(value)])):
            raise ValueError(
                f"{as_typed(flag)} only fills unset options, and a stored run leaves no option "
                "unset. Leave it out, or start a new run without --config."
            )
    stream = SCENARIOS.get(given.flags.get("scenario", "")) or SCENARIOS[record["scenario"]]
    if stream.has_boundaries or "consolidate_every" in asked:
        flags = {k: v for k, v in flags.items() if not k.endswith("consolidate_every")}
    if stream.has_boundaries:
        flags.pop("recent_batches", None)
    if flags.get("device") in ("cuda", "cuda:0"):  # Under torchrun, each process has its own.
        del flags["device"]
    general = without_defaults({flag: flags.pop(flag) for flag in GENERAL if flag in flags})
    general["seeds"] = [general.pop("seed")]
    inherited = {k: record[k] for k in ("former_defaults", "repeats_orders") if k in record}
    entry = Entry(known.method, known.named, flags, inherited=inherited | {"repeats": record})
    return Request([entry], general)


def _recorded_flags(record: dict[str, Any], method: Method) -> dict[str, Any]:
    """Every flag as the run resolved it, so that no default of today comes into play."""
    settings = with_absent(record, method.absent())
    flags = read_keywords(
        {name: value for name, value in settings.items() if name not in _NO_FLAGS}
    )
    flags |= {f"{p}.enabled": False for p in method.default_plugins if not record.get(p)}
    if own := record.get("own_method"):
        then, now = own["defaults"], method.defaults()
        left_to_it = {flag for flag in now if flag in then and then[flag] == now[flag]}
        left_to_it -= {*own.get("given", left_to_it), "precision", "device"}
        flags = {flag: value for flag, value in flags.items() if flag not in left_to_it}
    flags.pop("consolidate_every", None)  # Each plugin's own is recorded.
    return {
        k: v for k, v in flags.items() if k not in OF_ONE_COMMAND and not why_refused(method, k)
    }


def _known(name: str, defined_in: str | None, given: Request) -> Entry:
    for entry in given.entries:
        if (entry.method.name, entry.method.defined_in) == (name, defined_in):
            return entry
    if name in method_names() and (name in METHODS) == (defined_in is None):
        return read_entry(name)
    place = f" from {defined_in!r}" if defined_in else ""
    raise ValueError(
        f"The stored method {name!r}{place} is not installed, and code is never imported just "
        "because a stored file names it. Name the method in the command, as FILE.py:CLASS or "
        "MODULE:CLASS."
    )


def _encoded(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {flag: _plain(value) for flag, value in flags.items() if flag not in OF_ONE_COMMAND}


def _plain(value: Any) -> Any:
    if isinstance(value, Words):
        return {"typed": value}
    if isinstance(value, Real) and not isinstance(value, bool):  # NumPy's too.
        return int(value) if isinstance(value, Integral) else float(value)
    is_list = isinstance(value, Iterable) and not isinstance(value, str)
    return [_plain(item) for item in value] if is_list else value


def _decoded(flags: Mapping[str, Any]) -> dict[str, Any]:
    typed = {k: typed_value(k, v["typed"]) for k, v in flags.items() if isinstance(v, dict)}
    return {k: v for k, v in {**flags, **typed}.items() if k not in OF_ONE_COMMAND}
