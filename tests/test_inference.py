import csv
import os
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch
from helpers import METHODS, colour_benchmark, colour_images, make, tiny_vit
from torch.testing import assert_close
from torchvision.transforms.functional import to_pil_image

from avl_prompts import (
    ClassStatisticsPlugin,
    CLIPPrompt,
    SinglePrompt,
    load_model,
)
from avl_prompts.cli import main
from avl_prompts.config import registry


@pytest.mark.parametrize("solved", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_the_loaded_model_is_the_trained_one(method, solved, backbone_name, clip_name, tmp_path):
    backbone = clip_name if method is CLIPPrompt else backbone_name
    plugins = [ClassStatisticsPlugin(32)] * solved
    strategy = make(method, backbone=backbone, image_size=32, test_crop=0.9, plugins=plugins)
    strategy.train(colour_benchmark().train_stream[:2])
    strategy.save(tmp_path)
    random_state, (x, _) = torch.get_rng_state(), colour_images(seed=3)
    model = load_model(tmp_path)
    assert torch.equal(random_state, torch.get_rng_state())
    assert_close(model(x)[:, :4], strategy.model(x)[:, :4])
    assert_close(model.model(model.preprocess(x))[:, :4], model(x)[:, :4])
    assert model(x)[:, 4:].isneginf().all()
    assert model.class_names[:2] == (["red", "green"] if method is CLIPPrompt else ["0", "1"])


def test_a_backbone_without_a_name_must_be_passed(tmp_path):
    make(SinglePrompt).save(tmp_path)
    with pytest.raises(ValueError, match="has no name"):
        load_model(tmp_path)
    with pytest.raises(ValueError, match="another backbone"):
        load_model(tmp_path, backbone=tiny_vit(mlp_ratio=2))
    assert load_model(tmp_path, backbone=tiny_vit())(colour_images()[0]).shape == (48, 6)


def test_inference_does_not_need_avalanche():
    models = {
        method.model.partition(":")[0] for method in registry.METHODS.values() if method.model
    }
    modules = ", ".join(["avl_prompts.deploy.classifier", "avl_prompts.deploy.loading", *models])
    code = f"import sys, {modules}; print('avalanche' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_predict_labels_files_and_names_those_it_cannot_read(backbone_name, tmp_path, capsys):
    names = ["=red", "grün, hell", "yellow", "blue"]
    for index, (image, label) in enumerate(zip(*colour_images(4, 10), strict=True)):
        (tmp_path / "data" / names[label]).mkdir(parents=True, exist_ok=True)
        to_pil_image(image).save(tmp_path / "data" / names[label] / f"{index}.png")
    options = ["--backbone", backbone_name, "--epochs", "1", "--statistics.size", "64"]
    main(["run", "best", "--data", str(tmp_path / "data"), "--out", str(tmp_path / "o"), *options])
    capsys.readouterr()
    (tmp_path / "data/blue/broken.png").write_text("no")
    with pytest.raises(SystemExit, match=r"Cannot read the image .*broken\.png"):
        main(["predict", str(tmp_path / "o"), str(tmp_path / "data")])
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert len(rows) == 40
    assert all(row["class"] == Path(row["image"]).parent.name.replace("=", "'=") for row in rows)
    reader, writer = os.pipe()
    os.close(reader)  # As `head` does.
    with os.fdopen(writer, "w") as pipe, redirect_stdout(pipe), pytest.raises(SystemExit) as stop:
        main(["predict", str(tmp_path / "o"), str(tmp_path / "data/yellow")])
    assert stop.value.code == 1
    with pytest.raises(SystemExit, match="holds no checkpoint"):
        main(["predict", str(tmp_path / "data"), str(tmp_path / "data")])
