import csv
import json
from statistics import fmean, stdev

import pytest
import torch
from helpers import colour_images
from PIL import Image
from torchvision.transforms.functional import pil_to_tensor, to_pil_image

import avl_prompts
from avl_prompts.cli import main
from avl_prompts.experiments import recording
from avl_prompts.reports.grouping import find_runs, group_runs
from avl_prompts.reports.rows import rows_of

TESTED = {"art": 1, "photo": 4, "sketch": 2}  # Images per class.
LATER_KEYS = ("final_accuracy", "average_incremental_accuracy", "task_test_images")


@pytest.fixture(scope="module")
def domains(tmp_path_factory):
    root = tmp_path_factory.mktemp("domains")
    for turn, (domain, tested) in enumerate(TESTED.items()):
        for split, count in (("train", 4), ("test", tested)):
            for i, (x, y) in enumerate(zip(*colour_images(3, count, seed=count), strict=True)):
                (folder := root / domain / split / f"c{y}").mkdir(parents=True, exist_ok=True)
                to_pil_image(x.roll(turn, dims=0)).save(folder / f"{i}.png")
    return root


@pytest.fixture
def small(backbone_name, tmp_path):
    return {"backbone": backbone_name, "out": tmp_path, "device": "cpu", "epochs": 1}


def words(options):
    return [word for k, v in options.items() for word in (f"--{k.replace('_', '-')}", str(v))]


def table(folder, name):
    with (folder / "report" / name).open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_a_large_first_task_with_shots_and_its_two_figures(small, tmp_path, capsys):
    stream = {"data": "digits", "first_task_classes": 6, "shots": 2, "class_order": "numpy"}
    results = avl_prompts.run("single", train_per_class=4, test_per_class=3, **stream, **small)
    assert "32 training images" in capsys.readouterr().out
    assert (results.settings["tasks"], results.settings["class_order_seed"]) == (3, 1993)
    assert results.task_classes == [[0, 2, 3, 4, 6, 7], [5, 8], [1, 9]]
    (a, _, _), (b, c, _), (d, e, f) = results.accuracy_matrix
    stages = [a, (6 * b + 2 * c) / 8, (6 * d + 2 * e + 2 * f) / 10]
    assert results.final_accuracy_curve == pytest.approx(stages)
    assert results.final_accuracy == pytest.approx(stages[-1])
    assert results.average_incremental_accuracy == pytest.approx(fmean(stages))


def test_a_run_by_domain_resumes_and_scores_its_models_predictions(
    domains, small, tmp_path, monkeypatch
):
    options = {"data": domains, "scenario": "domain", "domains": ["sketch", "photo"], **small}
    with monkeypatch.context() as patch:
        patch.setattr(recording, "collect_features", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            avl_prompts.run("dualprompt", **options)
    results = avl_prompts.run("dualprompt", resume=True, **options)
    model, right = avl_prompts.load_model(tmp_path), []
    for name in ("sketch", "photo"):
        files = sorted((domains / name / "test").rglob("*.png"))
        labels = model(torch.stack([pil_to_tensor(Image.open(f)) for f in files])).argmax(dim=1)
        right.append([100 * (f"c{y}" == f.parent.name) for y, f in zip(labels, files, strict=True)])
    assert (results.domains, results.settings["tasks"]) == (["sketch", "photo"], 2)
    assert results.accuracy_matrix[-1] == pytest.approx([*map(fmean, right)])
    assert results.final_accuracy == pytest.approx(fmean(right[0] + right[1]))

    path = tmp_path / "results.json"  # As an older run's, whose checkpoint has the counts.
    stored = json.loads(path.read_text())
    path.write_text(json.dumps({k: v for k, v in stored.items() if k not in LATER_KEYS}))
    ((row,),) = map(rows_of, group_runs(find_runs([tmp_path])[0]))
    assert row.average_incremental_accuracy == results.average_incremental_accuracy


def test_orders_are_repetitions_and_domains_are_reported_by_name(domains, small, tmp_path):
    stream = ["--scenario", "domain", "--data", str(domains), "--class-order-seeds", "0", "1"]
    main(["compare", "single", "joint", *stream, *words(small)])
    main(["report", str(tmp_path)])
    runs = [json.loads(p.read_text()) for p in sorted(tmp_path.glob("single/*/results.json"))]
    assert runs[0]["domains"] != runs[1]["domains"]
    single, joint = table(tmp_path, "report.csv")
    finals = [run["final_accuracy"] for run in runs]
    found = [float(single[key]) for key in ("runs", "final_accuracy", "final_accuracy_std")]
    assert found == pytest.approx([2, fmean(finals), stdev(finals)])
    assert joint["final_accuracy"]
    assert not joint["average_incremental_accuracy"]
    last = [dict(zip(run["domains"], run["accuracy_matrix"][-1], strict=True)) for run in runs]
    by_domain = {r["domain"]: float(r["accuracy"]) for r in table(tmp_path, "domains.csv")[:3]}
    assert by_domain == pytest.approx({name: fmean(row[name] for row in last) for name in TESTED})
    assert "| Method | art | photo | sketch |" in (tmp_path / "report/report.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run bic --scenario domain", "bic cannot learn by domain"),
        ("compare naive icarl --scenario domain", "icarl cannot learn by domain"),
        ("run naive --scenario domain --tasks 2", "each of the 3 domains is a task"),
        ("run naive --scenario domain --first-task-classes 2", "not take --first-task-classes"),
        ("run naive --scenario domain --shots 5", "'c0' of photo has 4 training image"),
        ("run naive --scenario domain --data digits", "digits has no domains"),
        ("run naive", "use --scenario domain"),
        ("run naive --domains art photo", "It is for --scenario domain"),
        ("run naive --scenario task-free --shots 1", "not take --shots"),
        ("run naive --data digits --first-task-classes 10", "leaves 0 of the 10"),
        ("compare naive --class-order-seed 1 --class-order-seeds 2 3", "not both"),
    ],
)
def test_bad_protocols_write_nothing(domains, small, tmp_path, arguments, message):
    data = [] if "--data" in arguments else ["--data", str(domains)]
    with pytest.raises(SystemExit, match=message):
        main([*arguments.split(), *data, *words(small)])
    assert not list(tmp_path.iterdir())
