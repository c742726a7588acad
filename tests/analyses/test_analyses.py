import copy
import io

import pytest
import torch
import torch.nn.functional as F
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.logging import TensorboardLogger, TextLogger
from helpers import (
    ACCURACY,
    OwnModule,
    colour_benchmark,
    colour_images,
    gaussian_colours,
    images_of,
    make,
    naive,
    same_weights,
    weights_of,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close
from torch.utils.data import TensorDataset

from avl_prompts import (
    L2P,
    AnalysisMetric,
    DualPrompt,
    PromptContrastPlugin,
    SinglePrompt,
    make_evaluator,
)
from avl_prompts.analyses import (
    contrast_outputs,
    figures,
    prompt_usage,
    take_checkpoint,
    task_identification,
    tsne,
)

COMMON = {"Corresponding_Angle", "Weighted_Projection_Angle", "Logits_TSNE", "Joint_Alignment"}


def nearest(strategy, experience, keys, count):
    """By timm's own forward pass."""
    backbone = strategy.model.backbone
    queries = backbone.vit(backbone.preprocess(images_of(experience)))
    return F.cosine_similarity(queries[:, None], keys, dim=2).topk(count).indices


def test_l2p_usage_counts_each_images_nearest_keys():
    strategy, benchmark = make(L2P, top_k=3, eval_mb_size=5), colour_benchmark()
    usage = prompt_usage(strategy, benchmark.test_stream)
    for row, experience in zip(usage, benchmark.test_stream, strict=True):
        chosen = nearest(strategy, experience, strategy.model.pool.keys, 3)
        assert (16 * row).tolist() == chosen.flatten().bincount(minlength=10).tolist()
    assert not strategy.model.pool.uses.any()


def test_task_identification_and_the_oracle():
    benchmark, order = colour_benchmark(), [2, 0]
    strategy = make(DualPrompt, lr=0.03, train_epochs=4, eval_mb_size=5)
    strategy.train([benchmark.train_stream[task] for task in order])
    model, seen, expected = strategy.model, [0, 1, 4, 5], []
    with torch.no_grad():  # One task's two classes pick different experts, and it matters.
        _, queries = model.backbone.embed_and_query(images_of(benchmark.test_stream[2]))
        for expert, key in zip(model.experts, queries.view(2, 8, 32).mean(dim=1), strict=False):
            expert.key.copy_(key)
        for values in model.experts[1].prompt.v:
            values.mul_(-30)
    keys = torch.stack([expert.key for expert in model.experts[:2]])
    for expert, task in enumerate(order):
        test = benchmark.test_stream[task]
        oracle = copy.deepcopy(model)
        oracle.experts, oracle.experts_used = oracle.experts[expert : expert + 1], 1
        predicted = torch.tensor(seen)[oracle(images_of(test))[:, seen].argmax(dim=1)]
        hits = nearest(strategy, test, keys, 1)[:, 0] == expert
        right = predicted == torch.tensor(list(test.dataset.targets))
        expected.append(torch.stack([hits, right]).float().mean(dim=1))
    identified, oracle_accuracy = (sum(expected) / 2).tolist()
    found = task_identification(strategy, benchmark.test_stream)
    assert 0 < found.task_accuracy == pytest.approx(identified) != 1
    assert found.oracle_accuracy == pytest.approx(oracle_accuracy) != found.accuracy
    assert found.accuracy == pytest.approx(strategy.eval(benchmark.test_stream)[ACCURACY])
    usage = prompt_usage(strategy, benchmark.test_stream)
    assert (usage[2, 0] + usage[0, 1]) / 2 == pytest.approx(identified)


def test_selection_needs_a_method_that_selects():
    stream = colour_benchmark().test_stream
    with pytest.raises(ValueError, match="SinglePrompt selects no prompts"):
        prompt_usage(make(SinglePrompt), stream)
    with pytest.raises(ValueError, match="L2P has no expert per task"):
        task_identification(make(L2P), stream)
    with pytest.raises(ValueError, match="no class that the strategy has learned"):
        task_identification(make(DualPrompt), stream)


def test_a_checkpoint_spans_the_classes():
    strategy, test = make(SinglePrompt, eval_mb_size=3), colour_benchmark().test_stream[0]
    checkpoint, images = take_checkpoint(strategy, test, max_images=4), images_of(test)[::4]
    assert checkpoint.labels.tolist() == [0, 0, 1, 1]
    assert_close(checkpoint.features, strategy.model.features(images))
    assert_close(checkpoint.logits, strategy.model(images))


def test_contrast_outputs_leave_the_projector_alone():
    plugin, stream = PromptContrastPlugin(), colour_benchmark().train_stream
    strategy, features = make(SinglePrompt, plugins=[plugin]), torch.randn(5, 32)
    strategy.train(stream[0])
    with pytest.raises(ValueError, match="no trained projector"):
        contrast_outputs(plugin, features)
    strategy.train(stream[1])
    state = copy.deepcopy(plugin.heads.state_dict())
    z, q = contrast_outputs(plugin, features)
    assert_close(z, plugin.heads.previous_projector(features))
    assert_close(q, plugin.heads.predictor(z))
    assert same_weights(state, plugin.heads.state_dict())
    assert plugin.heads.projector.training


def test_tsne_keeps_images_with_their_checkpoint_and_cluster():
    centres = 20 * torch.eye(4).view(2, 2, 1, 4)
    logits = (centres + torch.randn(2, 2, 15, 4)).flatten(1, 2)
    points = tsne(list(logits))
    assert torch.equal(points, tsne(list(logits)))
    distances = torch.cdist(points.flatten(0, 1), points.flatten(0, 1)).fill_diagonal_(torch.inf)
    assert torch.equal(distances.argmin(dim=1) // 15, torch.arange(60) // 15)


@pytest.mark.parametrize(
    ("build", "images", "scalars"),
    [
        (lambda **o: make(L2P, **o), {"Prompt_Usage"}, set()),
        (
            lambda **o: make(DualPrompt, **o),
            {"Prompt_Usage"},
            {"Task_Identification_Accuracy", "Oracle_Prompt_Accuracy"},
        ),
        (
            lambda **o: make(SinglePrompt, plugins=[PromptContrastPlugin()], **o),
            {"Projector_Spectra"},
            set(),
        ),
        (lambda **o: naive(OwnModule(), **o), set(), set()),
    ],
    ids=["l2p", "dualprompt", "contrastive", "own module"],
)
def test_the_metric_writes_what_applies_and_changes_nothing(build, images, scalars, tmp_path):
    benchmark, joint = colour_benchmark(tasks=2, per_class=4), build(evaluator=None)
    joint.train(colour_benchmark(tasks=1).train_stream)
    metric, text = AnalysisMetric(benchmark.test_stream, joint=joint), io.StringIO()
    board, outcomes = TensorboardLogger(tmp_path), []
    for evaluator in (None, make_evaluator(metric, loggers=[board, TextLogger(text)])):
        torch.manual_seed(3)
        strategy = build(evaluator=evaluator)
        strategy.train(benchmark.train_stream)
        strategy.eval(benchmark.test_stream)
        outcomes.append(weights_of(strategy.model))
    assert same_weights(*outcomes)
    assert len(metric.checkpoints) == 2
    board.writer.close()
    tags = EventAccumulator(str(tmp_path)).Reload().Tags()

    def analyses(kind):
        return {tag.removeprefix("Analysis/") for tag in tags[kind] if tag.startswith("Analysis/")}

    assert analyses("images") == COMMON | images
    assert analyses("scalars") == {"Feature_Drift"} | scalars
    assert "Figure" not in text.getvalue()


def test_on_a_task_free_stream_an_evaluation_after_training_is_a_checkpoint():
    benchmark = gaussian_colours(test_groups=3)
    metric = AnalysisMetric(benchmark.test_stream)
    strategy = make(SinglePrompt, evaluator=make_evaluator(metric, loggers=[]))
    for part in (slice(6), slice(6, None)):
        strategy.train(benchmark.train_stream[part])
        strategy.eval(benchmark.test_stream)
        strategy.eval(benchmark.test_stream)
    first, last = (checkpoint.features for checkpoint in metric.checkpoints)
    drift = 100 * (1 - F.cosine_similarity(first, last).mean().item())
    assert metric.result()["Analysis/Feature_Drift"] == pytest.approx(drift, abs=1e-3)


def test_a_figure_draws_its_values_and_keeps_names_as_text():
    name, values = r"_cost $\nonsense$", torch.rand(80)
    figure = figures.curves_figure({name: {name: values}})
    figure.savefig(io.BytesIO())
    (ax,) = figure.axes
    assert ax.lines[0].get_ydata().tolist() == values[:50].tolist()
    assert [text.get_text() for text in ax.get_legend().get_texts()] == [name]


def domains(seed):
    """The same six classes, as they are, inverted, and with their channels turned."""
    x, y = colour_images(seed=seed)
    return [AvalancheDataset([TensorDataset(d, y)]) for d in (x // 2, 255 - x // 2, x.roll(1, 1))]


def test_on_a_stream_of_domains_the_right_expert_is_the_domains():
    benchmark = benchmark_from_datasets(train=domains(0), test=domains(1))
    strategy = make(DualPrompt)
    for learned, experience in enumerate(benchmark.train_stream, start=1):
        strategy.train(experience)
        picks = [strategy.model.selection(images_of(e)) for e in benchmark.test_stream[:learned]]
        truth = sum(chosen[:, i].double().mean() for i, chosen in enumerate(picks)) / learned
        found = task_identification(strategy, benchmark.test_stream)
        assert found.task_accuracy == pytest.approx(truth.item())
    assert truth > 0.5
    mixed = benchmark_from_datasets(test=domains(1)[:1]).test_stream
    with pytest.raises(ValueError, match="one experience for each training experience"):
        task_identification(strategy, mixed)
