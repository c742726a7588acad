"""What the tutorial and the guides promise, beyond running without an error."""

import csv
import json
import re
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import torch
from helpers import colour_benchmark, make
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close
from torchvision.transforms.functional import pil_to_tensor

from avl_prompts import cli, load_images, load_model
from avl_prompts.cli import parse
from avl_prompts.testing import MethodContract
from manual.pages import ROOT, blocks_of, text_of

ANIMALS = ["beaver", "fox", "hare", "wolf"]


def commands_of(guide):
    """Each without the program's name."""
    code = "".join(block.code for block in blocks_of(f"docs/guides/{guide}.md", "sh"))
    return [shlex.split(line)[1:] for line in code.replace("\\\n", " ").splitlines()]


def results_in(folder):
    paths = sorted(Path(folder).rglob("results.json"))
    return {path.parent.as_posix(): json.loads(path.read_bytes()) for path in paths}


def without_figures(text):
    return re.sub(r"-?\d+\.\d+", "N", text)


def tutorial(names, printed):
    page = "docs/tutorial.md"
    shown = "".join(block.code for block in blocks_of(page, "text"))
    assert without_figures(printed).endswith(without_figures(shown))
    tags = set(re.findall(r"^\| `(\S+)` \|", text_of(page), re.M))
    assert tags
    for run in ("best", "naive"):
        assert tags <= set(EventAccumulator(f"runs/tutorial/{run}").Reload().Tags()["scalars"])


def own_images(names, printed):
    assert load_model("models/photos").class_names == ANIMALS
    assert results_in("runs")["runs/photos"]["task_classes"] == [[0, 1], [2, 3]]


def own_method(names, printed):
    *parts, _, _, _ = (block.code for block in blocks_of("docs/guides/own-method.md", "python"))
    script = (ROOT / "strategies/own_method.py").read_text(encoding="utf-8")
    assert script.split('"""\n\n', 1)[1] == "\n\n".join(parts)
    assert make(names["Decayed"], decay=0.5).train(colour_benchmark().train_stream[0])
    Path("contract").mkdir()
    names["TestMyMethod"]().test_a_checkpoint_goes_on_exactly_and_predicts_alike(Path("contract"))
    anchored = type("Contract", (MethodContract,), {"method": names["Anchored"], "depth": 2})()
    anchored.test_a_checkpoint_goes_on_exactly_and_predicts_alike(Path("contract"))
    anchored.test_learns_each_task_with_fp32_prompts_on_an_unchanged_backbone("fp32")


def comparing(names, printed):
    assert "runs/digits/best/seed0" in results_in("runs")
    pictures = {f"{n}.{kind}" for n in ("curves", "matrices") for kind in ("png", "pdf", "svg")}
    written = {path.name for path in Path("runs/digits/report").iterdir()}
    assert written == pictures | {"report.md", "report.tex", "report.csv"}
    header, _, *rows = Path("paper/report.md").read_text("utf-8").splitlines()[:5]
    assert header.count("ImageNet-R: ") == header.count("pacs: ") == 2
    assert [row.split(" | ")[0] for row in rows] == ["| Single prompt", "| Slow prompt", "| Ours"]
    (log,) = Path("runs/logged").rglob("*.wandb")
    assert b"Average_Accuracy" in log.read_bytes()


def sweeps(names, printed):
    typed, from_file = commands_of("sweeps")
    assert parse(from_file) == parse(typed)
    runs = results_in("runs/sweep")
    assert len(runs) == 8
    assert "runs/sweep/l2p_lr_0.01_prompts.top-k_5/seed0" in runs


def streams(names, printed):
    assert names["strategy"].clock.train_iterations == 5 * len(names["benchmark"].train_stream)
    assert "Average_Accuracy/eval_phase/test_stream" in names["metrics"]


def checkpoints(names, printed):
    assert names["model"].class_names == list("0123")
    counts = names["strategy"].model.head.statistics.counts.tolist()
    assert counts == [names["images"].train.targets.count(label) for label in range(10)]


def cluster(names, printed):
    runs = results_in("runs")
    assert runs["runs/cifar"]["settings"]["backbone"].endswith("vit.safetensors")
    assert runs["runs/photos"]["classes"] == ANIMALS


def handing_over(names, printed):
    from_onnx, from_pt2 = printed.splitlines()[-2:]
    assert from_onnx == from_pt2 == "otter"


def folder_to_model(names, printed):
    sweep, final, *_ = commands_of("folder-to-model")
    winner, prediction = (b.code for b in blocks_of("docs/guides/folder-to-model.md", "text"))
    assert without_figures(winner) in without_figures(printed)
    assert shlex.split(winner.splitlines()[1])[1:] == final
    _check_that_no_test_image_is_read(sweep)

    (tested,) = results_in("runs/sweep-test").values()
    assert not tested["settings"]["validation"]
    assert sum(tested["task_test_images"]) == len(load_images("photos").test)
    (row,) = csv.DictReader(Path("runs/sweep-test/report/report.csv").read_text().splitlines())
    assert (row["method"], float(row["accuracy"])) == ("best", tested["average_accuracy"])

    assert prediction[: prediction.index("0.")] in printed
    model, metadata = load_model("models/taught", precision="fp32"), {"class_names": ""}
    exported = torch.export.load("model.pt2", extra_files=metadata).module()
    assert json.loads(metadata["class_names"]) == model.class_names == [*ANIMALS, "otter"]
    files = [*(f"photos/{name}/0.png" for name in ANIMALS), "photo.jpg"]
    images = torch.stack([pil_to_tensor(Image.open(file)) for file in files])
    logits, probabilities = exported(images)
    assert_close((logits, probabilities), (model(images), model.probabilities(images)))
    assert probabilities.argmax(1).tolist() == [0, 1, 2, 3, 4]


def _check_that_no_test_image_is_read(sweep):
    """The sweep gives the same figures on a copy of the folder whose test images are damaged."""
    shutil.copytree("photos", "damaged/photos")
    for path in map(Path, load_images("photos").test.items):
        Path("damaged/photos", *path.parts[-2:]).write_text("not an image")
    with chdir("damaged"):
        cli.main(sweep)
        again = results_in("runs/sweep")
    assert again.keys() == results_in("runs/sweep").keys()
    for folder, first in results_in("runs/sweep").items():
        assert first["settings"]["validation"]
        for key in ("accuracy_matrix", "feature_drift"):
            assert again[folder][key] == first[key]


def analyses(names, printed):
    shown = re.findall(r"\]\(\.\./images/(.*?)\)", text_of("docs/guides/analyses.md"))
    assert sorted(path.name for path in Path("pictures").iterdir()) == sorted(shown)
    assert len(names["metric"].checkpoints) == 2


_GUIDES = (
    *(own_images, own_method, comparing, sweeps, streams, checkpoints),
    *(cluster, handing_over, folder_to_model, analyses),
)
OUTCOMES = {"docs/tutorial.md": tutorial} | {
    f"docs/guides/{check.__name__.replace('_', '-')}.md": check for check in _GUIDES
}
