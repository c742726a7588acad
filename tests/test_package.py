import json
import os
import subprocess
import sys
from pathlib import Path

import avl_prompts

ROOT = Path(__file__).parents[1]


def test_every_public_name_resolves():
    assert [
        getattr(avl_prompts, name).__name__ for name in avl_prompts.__all__
    ] == avl_prompts.__all__


def test_the_wheel_holds_only_the_package_and_runs_outside_the_checkout(tmp_path, backbone_name):
    def python(*arguments, **options):
        command = [sys.executable, *map(str, arguments)]
        return subprocess.check_output(command, cwd=tmp_path, text=True, **options)

    python("-m", "build", "--no-isolation", "--outdir", "dist", ROOT)
    (wheel,) = tmp_path.glob("dist/*.whl")
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel)
    assert {p.name for p in site.iterdir() if p.suffix != ".dist-info"} == {"avl_prompts", "bin"}
    assert (site / "avl_prompts/py.typed").exists()

    env = os.environ | {"PYTHONPATH": str(site), "OMP_NUM_THREADS": "1"}
    assert str(site) in python("-c", "import avl_prompts; print(avl_prompts.__file__)", env=env)
    options = ["--data", "digits", "--epochs", 1, "--tasks", 2, "--backbone", backbone_name]
    python(site / "bin/avl-prompts", "run", "dualprompt-pgp", *options, "--out", "run", env=env)
    assert len(json.loads((tmp_path / "run/results.json").read_text())["accuracy_matrix"]) == 2
