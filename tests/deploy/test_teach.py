import pytest
import torch
from avalanche.benchmarks.scenarios import split_online_stream
from helpers import COLOURS, colour_benchmark, colour_images, make, tiny_clip, tiny_vit
from stored_cases import STORED, stored_vit
from torch.testing import assert_close
from torchvision.transforms.functional import to_pil_image

from avl_prompts import (
    L2P,
    BestPrompt,
    ClassStatisticsPlugin,
    CLIPPrompt,
    DualPrompt,
    SimpleCIL,
    ZeroShotCLIP,
    export,
    load_model,
    teach,
)
from avl_prompts.cli import main

TAUGHT, (X, Y) = colour_images(per_class=5, seed=4), colour_images(per_class=4, seed=5)


def write(folder, names):
    """Five images of each label, in a folder with its name."""
    for label, name in names.items():
        (folder / name).mkdir(parents=True)
        for number, image in enumerate(TAUGHT[0][TAUGHT[1] == label]):
            to_pil_image(image).save(folder / name / f"{number}.png")
    return folder


def trained(method, folder, statistics=False, online=False, **options):
    """On the first four colours."""
    strategy = make(
        method, num_classes=4, plugins=[ClassStatisticsPlugin(64)] * statistics, **options
    )
    stream = colour_benchmark().train_stream[:2]
    strategy.train(split_online_stream(stream, 8, seed=0) if online else stream)
    strategy.class_names = COLOURS[:4]
    strategy.save(folder)
    return strategy


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def names_for(model, images):
    return [model.class_names[label] for label in model(images).argmax(dim=1)]


def test_one_class_at_a_time_on_the_command_line(backbone_name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    strategy = trained(BestPrompt, tmp_path / "0", statistics=True, backbone=backbone_name)
    before = files_in(tmp_path / "0")
    write(tmp_path / "a", {4: "=grün"})
    write(tmp_path / "b/train", {0: "red", 5: "Blue"})
    write(tmp_path / "b/test", {0: "red"})
    main(["teach", "0", "--data", "a", "--out", "1"])
    main(["teach", "1", "--data", "b", "--out", "2"])
    printed = capsys.readouterr().out
    for line in ("=grün: new class, 5", "red: known class, 5", "Left out b/test", "only in case"):
        assert line in printed
    assert files_in(tmp_path / "0") == before
    model, names = load_model("2"), [*COLOURS[:4], "=grün", "Blue"]
    assert names_for(model, X) == [names[label] for label in Y]

    expected, kept = strategy.model.head.statistics, model.model.head.statistics
    new = expected.expand(strategy.model.head_input(TAUGHT[0]).detach()).view(6, 5, -1)
    assert kept.counts.tolist() == [13, 8, 8, 8, 5, 5]
    assert_close(
        13 * kept.means[0], 8 * expected.means[0] + new[0].sum(dim=0), rtol=1e-4, atol=1e-3
    )
    assert_close(5 * kept.means[4:], new[4:].sum(dim=1), rtol=1e-4, atol=1e-3)
    scores, kept.taught = model(X), torch.zeros(6, dtype=torch.bool)
    kept.solve()
    gain = (1 + 2.5 / 5) / (1 + 2.5 / 9.25)  # The other classes have 9.25 images on average.
    assert_close(scores, model(X) * torch.tensor([1, 1, 1, 1, gain, gain]), atol=1e-4, rtol=0)
    assert export("2", "2.pt2")["class_names"] == names


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (SimpleCIL, {}),
        (DualPrompt, {"statistics": True}),
        (L2P, {"statistics": True, "online": True}),
        (CLIPPrompt, {"statistics": True, "context_per": "task"}),
        (L2P, {}),
        (CLIPPrompt, {}),
    ],
)
def test_a_taught_model_predicts_and_trains_on(method, options, tmp_path):
    trained(method, tmp_path / "old", **options)
    given = {"backbone": tiny_clip() if method is CLIPPrompt else tiny_vit(), "device": "cpu"}
    places = tmp_path / "old", write(tmp_path / "data", {4: COLOURS[4]}), tmp_path / "new"
    by_gradients = not options and method is not SimpleCIL
    if by_gradients:
        with pytest.raises(ValueError, match=r"trained by gradients.*--solve-head"):
            teach(*places, **given)
        with pytest.raises(ValueError, match=r"needs every class.*'red'"):
            teach(*places, solve_head=True, **given)
        write(tmp_path / "data", dict(enumerate(COLOURS[:4])))
    assert teach(*places, solve_head=by_gradients, **given).new == [COLOURS[4]]
    model = load_model(tmp_path / "new", **given)
    assert names_for(model, X[:20]) == [COLOURS[label] for label in Y[:20]]

    plugins = [ClassStatisticsPlugin(2000 if by_gradients else 64)] * (method is not SimpleCIL)
    own = {"context_per": "task"} if "context_per" in options else {}
    strategy = make(method, plugins=plugins, **own)
    strategy.load(tmp_path / "new")
    assert strategy.classes.evaluation_mask(None).tolist() == [True] * 5 + [False]
    strategy.train(colour_benchmark().train_stream[2])
    if not by_gradients:  # A large head takes seconds to solve.
        assert torch.equal(strategy.model(X).argmax(dim=1), Y)


def test_more_images_of_a_known_class_add_no_class(tmp_path):
    trained(BestPrompt, tmp_path / "old", statistics=True)
    data = write(tmp_path / "data", {1: "green"})
    assert teach(tmp_path / "old", data, tmp_path / "new", backbone=tiny_vit()).new == []
    model = load_model(tmp_path / "new", backbone=tiny_vit())
    assert model.class_names == COLOURS[:4]
    assert model.model.head.statistics.counts.tolist() == [8, 13, 8, 8]


def test_clip_with_class_statistics_learns_a_class_from_its_name_alone(tmp_path):
    options = {"statistics": True, "context_per": "task"}
    trained(CLIPPrompt, tmp_path / "old", **options)
    given = {"names": [COLOURS[4]], "backbone": tiny_clip()}
    assert "new class, 0 image" in str(teach(tmp_path / "old", None, tmp_path / "new", **given))
    model = load_model(tmp_path / "new", backbone=tiny_clip())
    texts = model.model.head.trained(model.features(X)).softmax(dim=1)
    assert_close(model(X)[:, 4], texts[:, 4])
    assert_close(model.probabilities(X).sum(dim=1), torch.ones(len(X)))
    export(tmp_path / "new", tmp_path / "model.pt2", backbone=tiny_clip())
    with pytest.raises(ValueError, match="the name alone teaches it nothing"):
        teach(tmp_path / "new", None, tmp_path / "again", **given)


def test_a_name_is_refused_by_a_model_that_reads_none(backbone_name, tmp_path):
    trained(BestPrompt, tmp_path / "old", statistics=True, backbone=backbone_name)
    command = ["teach", str(tmp_path / "old"), "--out", str(tmp_path / "new")]
    with pytest.raises(SystemExit, match="cannot learn a class from its name"):
        main([*command, "--names", "otter"])
    with pytest.raises(SystemExit, match="needs --data"):
        main(command)


def test_zero_shot_clip_learns_a_name_as_if_it_had_always_had_it(tmp_path):
    trained(ZeroShotCLIP, tmp_path / "old")
    known, new = write(tmp_path / "a", {0: "red"}), write(tmp_path / "b", {4: COLOURS[4]})
    with pytest.raises(ValueError, match="names alone"):
        teach(tmp_path / "old", known, tmp_path / "new", backbone=tiny_clip())
    lesson = teach(tmp_path / "old", new, tmp_path / "new", backbone=tiny_clip())
    assert "used no image" in str(lesson)
    expected = make(ZeroShotCLIP, num_classes=5).model(X)
    assert_close(load_model(tmp_path / "new", backbone=tiny_clip())(X), expected)


def test_a_released_checkpoint_takes_a_new_class_and_one_that_it_had_room_for(tmp_path):
    data = write(tmp_path / "data", {4: "4", 5: "other"})
    lesson = teach(STORED / "format-1-best", data, tmp_path / "new", backbone=stored_vit())
    model = load_model(tmp_path / "new", backbone=stored_vit())
    assert (lesson.new, lesson.labels) == (["4", "other"], {"4": 4, "other": 6})
    assert model.seen.tolist() == [True] * 5 + [False, True]
    assert model.model.head.statistics.counts.tolist() == [8, 8, 8, 8, 5, 0, 5]


def test_bad_input_is_named_and_nothing_is_written(tmp_path):
    trained(SimpleCIL, old := tmp_path / "old")
    make(SimpleCIL).save(tmp_path / "untrained")
    good, broken = (write(tmp_path / name, {4: "pink"}) for name in ("good", "broken"))
    (broken / "pink/9.png").write_text("no")
    write(tmp_path / "domains/photo", {0: "red"})
    (tmp_path / "empty/pink").mkdir(parents=True)
    before, new = files_in(old), tmp_path / "new"
    for model, data, out, cause in (
        (old, good, old, "not a new or empty folder"),
        (old, good / "pink", new, r"0\.png has no class"),
        (old, broken, new, r"Cannot read the image .*9\.png"),
        (old, tmp_path / "domains", new, "'photo' would be a new class"),
        (old, tmp_path / "empty", new, "holds no images"),
        (old, tmp_path / "absent", new, "not a folder"),
        (tmp_path / "untrained", good, new, "learned nothing yet"),
    ):
        with pytest.raises((ValueError, OSError), match=cause):
            teach(model, data, out, backbone=tiny_vit())
    assert (files_in(old), new.exists()) == (before, False)


@pytest.mark.cuda
def test_teaching_on_a_gpu(tmp_path):
    trained(L2P, tmp_path / "old")
    data = write(tmp_path / "data", dict(enumerate(COLOURS[:6])))
    given = {"backbone": tiny_vit(), "device": "cuda"}
    teach(tmp_path / "old", data, tmp_path / "new", solve_head=True, **given)
    guesses = load_model(tmp_path / "new", **given).top_k(X)
    assert [best.name for (best,) in guesses] == [COLOURS[label] for label in Y]
