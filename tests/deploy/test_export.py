import subprocess
import sys
from pathlib import Path

import pytest
import torch
from helpers import COLOURS, colour_benchmark, colour_images, make, tiny_clip, tiny_vit
from torch.testing import assert_close

from avl_prompts import ClassStatisticsPlugin, SimpleCIL, export, load_model
from avl_prompts.cli import main
from avl_prompts.config.method import imported
from avl_prompts.config.registry import find_method

OWN = find_method(f"{Path(__file__).parents[2]}/strategies/own_method.py:MyMethod").strategy
NAMES = ["=rot", 'grün, "hell"', *COLOURS[2:6]]
X, _ = colour_images(per_class=1, seed=3)
COLLEAGUE = """
import json, pathlib, sys, onnxruntime, torch
sys.modules["avl_prompts"] = sys.modules["timm"] = sys.modules["open_clip"] = None
images, results = torch.load("images"), {}
for file in pathlib.Path().glob("*.*"):
    if file.suffix == ".pt2":
        facts = {"class_names": "", "image_shape": ""}
        run = torch.export.load(file, extra_files=facts).module()
    else:
        session = onnxruntime.InferenceSession(file)
        facts = session.get_modelmeta().custom_metadata_map
        outputs = ["logits", "probabilities"]
        run = lambda x: [*map(torch.tensor, session.run(outputs, {"images": x.numpy()}))]
    facts = [json.loads(facts[key]) for key in ("class_names", "image_shape")]
    results[file.name] = facts, [run(images[:count]) for count in (1, 2, 6)]
torch.save(results, "results")
"""


class CountingModel(OWN.Model):
    def tokens(self, x):
        return self.backbone.embed_and_query(x)[1].view(len(x), 1, -1)


class Counting(OWN):
    """A user's method that takes the batch size in the way that tracing likes least."""

    Model = CountingModel


def check_exports(cases, folder):
    """Each case has a method, the formats to write, its backbone and its keywords."""
    (files := folder / "files").mkdir()
    expected = {}
    for number, (name, formats, backbone, keywords) in enumerate(cases):
        method, saved = find_method(name), folder / str(number)
        plugins = [ClassStatisticsPlugin(500)] * ("statistics" in method.default_plugins)
        names = {"class_names": NAMES} if method.options.TAKES_CLASS_NAMES else {}
        strategy = imported(method.strategy)
        strategy = make(strategy, backbone=backbone, plugins=plugins, **names, **keywords)
        strategy.train(colour_benchmark().train_stream[:2])
        strategy.class_names = NAMES
        strategy.save(saved)
        model = load_model(saved, method=name, backbone=backbone, precision="fp32")
        for suffix in formats:
            export(saved, file := files / f"{number}.{suffix}", method=name, backbone=backbone)
            expected[file.name] = model(X), model.probabilities(X)
            assert file.stat().st_size < 500 * 500 * 4  # The Gram matrix, even in fp32.
    torch.save(X, files / "images")
    subprocess.run([sys.executable, "-c", COLLEAGUE], cwd=files, check=True)
    results = torch.load(files / "results")
    assert results.keys() == expected.keys()
    for file, (facts, batches) in results.items():
        assert facts == [NAMES, [3, 16, 16]]
        for count, outputs in zip((1, 2, 6), batches, strict=True):
            for output, whole in zip(outputs, expected[file], strict=True):
                assert_close(output, whole[:count], atol=1e-4, rtol=0)


def test_the_files_answer_as_load_model_does_without_this_package(tmp_path):
    vit, both = tiny_vit(depth=2), ("pt2", "onnx")
    shrunk = {"image_size": 8, "test_crop": 0.8, "precision": "bf16", "rank": 2}
    cases = [
        ("best", both, vit, shrunk),
        ("clip", both, tiny_clip(layers=1), {"image_size": 24}),
        ("l2p", both, tiny_vit(depth=1), {}),
        ("dualprompt", ["pt2"], vit, {"general_layers": [0], "expert_layers": [1]}),
        ("coda", ["pt2"], vit, {"layers": [0], "pool_size": 10}),
        *((name, ["pt2"], vit, {}) for name in ("simplecil", "ranpac", "inflora")),
        *((name, ["pt2"], tiny_vit(depth=1), {}) for name in ("nsp2", "ease", "slca", "sd-lora")),
        (Counting, ["pt2"], tiny_vit(depth=3), {}),
    ]
    check_exports(cases, tmp_path)


def test_the_command_replaces_a_file_only_when_told(backbone_name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    make(SimpleCIL, backbone=backbone_name).save("run")
    Path("model.pt2").write_text("mine")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    for file, cause in (
        ("model.pt2", "--overwrite"),
        ("model.pt", r"\.pt2 or \.onnx"),
        ("model.onnx", "pip install onnx 'onnxscript"),
    ):
        with pytest.raises(SystemExit, match=cause):
            main(["export", "run", file])
    assert [path.read_text() for path in Path().glob("model*")] == ["mine"]
    main(["export", "run", "model.pt2", "--overwrite"])
    assert "(batch, 3, 16, 16)" in capsys.readouterr().out
    with pytest.raises(RuntimeError, match="dtype"):
        torch.export.load("model.pt2").module()(X / 255)


def test_a_model_that_a_graph_cannot_hold_is_refused(tmp_path):
    class Branching(SimpleCIL.Model):
        def features(self, x, experience=None):
            return super().features(x) * (2 if x.sum() > 0 else 1)

    class Changing(SimpleCIL.Model):
        calls = 0

        def features(self, x, experience=None):
            self.calls += 1
            return super().features(x) + self.calls

    for model, cause in ((Branching, "must not branch"), (Changing, "differs from the model")):
        method = type("Faulty", (SimpleCIL,), {"Model": model, "__module__": __name__})
        strategy = make(method, backbone=tiny_vit(depth=1))
        strategy.train(colour_benchmark().train_stream[0])
        strategy.save(tmp_path)
        with pytest.raises(ValueError, match=cause):
            export(tmp_path, tmp_path / "m.pt2", method=method, backbone=tiny_vit(depth=1))
    assert not (tmp_path / "m.pt2").exists()
