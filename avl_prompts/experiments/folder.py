"""A run's output folder: whether to start, resume or leave it, and how one run replaces another."""

import json
import os
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from avl_prompts.experiments.results import Results, file_has_changed, write_json
from avl_prompts.experiments.stored import changes_since
from avl_prompts.storage.checkpoint import MANIFEST, checkpoint_files
from avl_prompts.storage.files import REPLACEMENT, check_not_the_users, is_ours
from avl_prompts.storage.upgrades import events_pattern, upgraded_run_settings


class RunFiles:
    """The files of one run. Anything else in the folder is the user's, and is left alone."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.description = path / "run.json"
        self.results = path / "results.json"
        self.tensorboard = path / "tensorboard"
        self.checkpoint = path / "checkpoint"

    def events(self) -> list[Path]:
        described = self._described() if is_ours(self.description) else {}
        return sorted(self.tensorboard.glob(events_pattern(described)))

    def files(self) -> list[Path]:
        """The files that exist, in the order in which a run writes them."""
        inner = [*self.events(), *checkpoint_files(self.checkpoint)]
        return [path for path in (self.description, *inner, self.results) if path.exists()]

    @property
    def has_checkpoint(self) -> bool:
        return (self.checkpoint / MANIFEST).exists()

    def settings(self) -> dict[str, Any] | None:
        if self.results.exists():
            return Results.read(self.results).settings
        if self.description.exists():
            return self._described()
        return None

    def _described(self) -> dict[str, Any]:
        return upgraded_run_settings(json.loads(self.description.read_bytes()))

    def changes(self, settings: Mapping[str, Any]) -> str:
        """How `settings` differ from this run's."""
        own = self.settings()
        return "they were not recorded" if own is None else changes_since(own, settings)

    def start(self, settings: Mapping[str, Any]) -> None:
        self.clear()
        self.path.mkdir(exist_ok=True)
        write_json(self.description, settings)

    def rename_row(self, label: str | None) -> None:
        """Change a finished run's label, and nothing else in its record."""
        content = json.loads(self.results.read_bytes())
        if label not in (None, content["settings"].get("label")):
            content["settings"]["label"] = label
            write_json(self.results, content)

    def clear(self) -> None:
        for path in reversed(self.files()):
            path.unlink()

    def event_sizes(self) -> dict[str, int]:
        return {path.name: path.stat().st_size for path in self.events()}

    def rewind_events(self, sizes: Mapping[str, int]) -> None:
        """Drop what was logged after a checkpoint, which the resumed run will log again."""
        for path in self.events():
            if path.name not in sizes:
                path.unlink()
            elif path.stat().st_size > sizes[path.name]:
                os.truncate(path, sizes[path.name])
        # TensorBoard reads files in the order of their names, which count whole seconds.
        if any(name.split(".")[3] == str(int(time.time())) for name in sizes):
            time.sleep(1)


class OutputFolder:
    """A run that replaces another works in a hidden folder, until it has finished."""

    def __init__(self, path: Path) -> None:
        self.main = RunFiles(path)
        self.replacement = RunFiles(path / REPLACEMENT)

    def refuse_users_files(self) -> None:
        for path in (self.main.description, self.main.results, self.main.checkpoint / MANIFEST):
            check_not_the_users(path)

    def refuse_saved_model(self) -> None:
        """Refuse a user's saved model, which `load_model` would read in place of the run's."""
        saved = [self.main.path] if is_ours(self.main.path / MANIFEST) else []
        if self.main.has_checkpoint and not self.main.description.exists():
            saved.append(self.main.checkpoint)
        if saved:
            raise FileExistsError(
                f"{saved[0]} holds a model from strategy.save, which this run would replace, or "
                "which would be loaded in place of the run's own. Choose another --out, or move "
                f"{MANIFEST} and its tensors file away."
            )

    def refuse_earlier_run(self, changes: str = "") -> None:
        if not self.main.files():
            return
        if changes:
            raise FileExistsError(
                f"{self.main.path} holds an earlier run with other settings: {changes}. "
                "Choose another --out, or pass --overwrite."
            )
        resume = "" if self.main.results.exists() else "pass --resume to finish it, "
        raise FileExistsError(
            f"{self.main.path} holds an earlier run. Choose another --out, {resume}or pass "
            "--overwrite."
        )

    def claim(
        self, settings: Mapping[str, Any], *, resume: bool, overwrite: bool, keep_finished: bool
    ) -> tuple[RunFiles, bool]:
        """Where this run's files are, and whether they are an earlier attempt's."""
        self.finish()
        changes = ""
        for run in (self.replacement, self.main):
            if run.files() and (resume or keep_finished):
                changes = run.changes(settings)
                if overwrite and not changes and file_has_changed(run.settings() or {}, settings):
                    continue
                if not changes and run.results.exists():
                    return run, True
                if not changes and resume:
                    self.refuse_saved_model()
                    return run, True
        self.refuse_saved_model()
        if not overwrite:
            self.refuse_earlier_run(changes)
        run = self.replacement if self.main.files() else self.main
        run.start(settings)
        return run, False

    def finish(self) -> None:
        """Move a finished replacement into place. Safe to repeat after a crash at any point."""
        if not self.replacement.results.exists():
            return
        if self.replacement.description.exists():
            self.main.clear()
        for path in self.replacement.files():
            target = self.main.path / path.relative_to(self.replacement.path)
            target.parent.mkdir(exist_ok=True)
            path.replace(target)
        with suppress(OSError):  # Only empty folders go.
            for lock in self.replacement.checkpoint.glob(".avl-prompts.*"):
                lock.unlink()
            for folder in (*self.replacement.path.iterdir(), self.replacement.path):
                folder.rmdir()
