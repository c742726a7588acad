"""Each of Avalanche's plugins, metrics and benchmark builders works, or is refused with a reason.

docs/reference/avalanche.md gives the outcome.
"""

import copy
import inspect
import io
import time
from functools import cache
from itertools import combinations, cycle, product
from pathlib import Path

import pytest
import torch
from avalanche import benchmarks as builders
from avalanche.benchmarks.scenarios.online import split_continuous_linear_decay_stream
from avalanche.benchmarks.utils import as_classification_dataset
from avalanche.core import BasePlugin
from avalanche.evaluation import metrics
from avalanche.training import Naive
from avalanche.training import plugins as stock
from avalanche_parts import PLUGINS, PROMPTS, RIVALS, STRATEGIES, small, small_benchmark
from helpers import Hooks, colour_images, from_datasets, images_of, labelled
from torch.testing import assert_close
from torchvision.transforms import PILToTensor
from torchvision.transforms.functional import to_pil_image

from avl_prompts import (
    L2P,
    BestPrompt,
    CODAPrompt,
    DualPrompt,
    InfLoRA,
    SinglePrompt,
    ZeroShotCLIP,
    baselines,
    make_evaluator,
)

pytestmark = pytest.mark.filterwarnings("ignore")  # Avalanche's own, of its deprecations.
ALL = {method.__name__ for method in STRATEGIES}
CLIPS = {"CLIPPrompt", "ZeroShotCLIP"}
SOLVED = {"BestPrompt", "RanPAC"}
NO_LATER_STEPS = {"ZeroShotCLIP", "SimpleCIL", "RanPAC"}
BUILD_ON_EARLIER = {"DualPrompt", "CODAPrompt", "SimpleCIL", "InfLoRA", "ICaRL", *SOLVED, *CLIPS}
BUILD_ON_EARLIER |= {"NSP2", "EASE", "SLCA", "SDLoRA"}
REFUSED = {
    **dict.fromkeys(("CoPEPlugin", "GSS_greedyPlugin", "RARPlugin"), ALL),
    **dict.fromkeys(("GenerativeReplayPlugin", "TrainGeneratorAfterExpPlugin"), ALL),
    **dict.fromkeys(("CurrentDataFeCAMUpdate", "MemoryFeCAMUpdate", "FeCAMOracle"), ALL),
    **dict.fromkeys(("CurrentDataNCMUpdate", "MemoryNCMUpdate", "NCMOracle"), ALL - {"ICaRL"}),
    "FromScratchTrainingPlugin": BUILD_ON_EARLIER,
    "GDumbPlugin": {"BiC", "Replay", *BUILD_ON_EARLIER},
    **dict.fromkeys(("MIRPlugin", "RWalkPlugin"), frozenset({"ICaRL", *NO_LATER_STEPS})),
    "BiCPlugin": {"ICaRL", "BiC", "Replay", *SOLVED},
    "CWRStarPlugin": {"SimpleCIL", "EASE", "ICaRL", *SOLVED, *CLIPS},
    "MASPlugin": {"SimpleCIL"},
    "EWCPlugin": {"ICaRL", "SimpleCIL"},
    "ReplayPlugin": {"BiC", "Replay"},
}
WORKING = [name for name in PLUGINS if "SinglePrompt" not in REFUSED.get(name, ())]
X, Y = colour_images(per_class=4, seed=1)


def is_refused(plugin, method):
    return method.__name__ in REFUSED.get(plugin, ())


def learn(strategy, benchmark, **options):
    stream = benchmark.train_stream
    for part in [stream] if isinstance(strategy, baselines.JointTraining) else stream:
        strategy.train(part, **options)
    return strategy


def assert_scores_its_own_predictions(strategy, stream):
    """The reported accuracy, against one counted here from the model's logits."""
    reported = strategy.eval(stream)
    items = [item for experience in stream for item in experience.dataset.eval()]
    logits = strategy.model.eval()(torch.stack([item[0] for item in items]))
    for plugin in strategy.plugins:
        logits = getattr(plugin, "bias_forward", lambda same: same)(logits)
    assert logits.isfinite().all()
    hits = logits.argmax(dim=1) == torch.tensor([int(item[1]) for item in items])
    (accuracy,) = (v for k, v in reported.items() if k.startswith("Top1_Acc_Stream"))
    assert accuracy == pytest.approx(hits.double().mean().item())


def test_the_matrix_and_the_docs_hold_every_plugin():
    classes = {name for name, cls in vars(stock).items() if inspect.isclass(cls)}
    plugins = {name for name in classes if issubclass(getattr(stock, name), BasePlugin)}
    assert plugins - {"SupervisedPlugin"} == set(PLUGINS)
    page = (Path(__file__).parents[2] / "docs/reference/avalanche.md").read_text(encoding="utf-8")
    assert [name for name in (*PLUGINS, *METRICS, *BUILDERS) if f"`{name}`" not in page] == []


@pytest.mark.parametrize(
    ("plugin", "method"), [pair for pair in product(PLUGINS, STRATEGIES) if is_refused(*pair)]
)
def test_a_plugin_is_refused_before_the_first_step(plugin, method):
    strategy = small(method, PLUGINS[plugin])
    with pytest.raises(ValueError, match=rf"cannot train: {plugin} \w+ \w+"):
        learn(strategy, from_datasets(per_class=4))
    assert strategy.clock.train_iterations == 0


@cache
def logits_after(method, *plugins, eval_every):
    benchmark = small_benchmark(task_labels=True)
    strategy = small(method, *plugins, eval_every=eval_every, train_epochs=2)
    return learn(strategy, benchmark, eval_streams=[benchmark.test_stream[0]]).model(X).detach()


@pytest.mark.parametrize(
    ("plugin", "method"),
    [
        (plugin, next(method for method in methods if not is_refused(plugin, method)))
        for plugin, per_task in zip(WORKING, cycle([DualPrompt, CODAPrompt, InfLoRA]))
        for methods in ([BestPrompt, L2P], [per_task, baselines.Naive])
    ],
)
def test_a_plugin_changes_what_is_learned_and_evaluations_do_not(plugin, method):
    stops = plugin == "EarlyStoppingPlugin"
    # These hold the weights of earlier tasks, which those methods no longer train.
    idle = plugin in ("RWalkPlugin", "SynapticIntelligencePlugin") and method in (
        CODAPrompt,
        InfLoRA,
    )
    evaluated = logits_after(method, PLUGINS[plugin], eval_every=1)
    assert torch.equal(evaluated, logits_after(method, eval_every=-1)) == idle
    assert torch.equal(evaluated, logits_after(method, PLUGINS[plugin], eval_every=-1)) != stops


@pytest.mark.parametrize(
    "plugin",
    [
        *("CWRStarPlugin", "EWCPlugin", "FromScratchTrainingPlugin", "GEMPlugin", "LwFPlugin"),
        *("LRSchedulerPlugin", "MASPlugin", "RWalkPlugin"),
    ],
)
def test_a_plugin_gives_what_it_gives_in_avalanches_own_strategy(plugin):
    """These draw no minibatches of their own, so the two runs can be compared."""
    options = {"optimizer": torch.optim.SGD, "augment": None, "max_grad_norm": None, "lr": 0.1}
    ours, current = small(SinglePrompt, PLUGINS[plugin], **options), []

    def loss(logits, labels):
        absent = [label not in (*current[-1], *labels.tolist()) for label in range(6)]
        masked = logits.masked_fill(torch.tensor(absent), -torch.inf)
        return torch.nn.functional.cross_entropy(masked, labels)

    model = small(SinglePrompt, **options).model
    theirs = Naive(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.1),
        criterion=loss,
        train_mb_size=4,
        evaluator=make_evaluator(loggers=[]),
    )
    note = Hooks(before_training_exp=lambda s: current.append(s.experience.dataset.targets.uniques))
    theirs.plugins[:0] = [note, PLUGINS[plugin](theirs)]
    for strategy in (ours, theirs):
        learn(strategy, small_benchmark(), shuffle=False)
    assert_close(ours.model(X), theirs.model(X), atol=1e-4, rtol=0)


def test_synaptic_intelligence_measures_each_weights_part_in_the_loss():
    starts, gradients = [], []
    hooks = Hooks(
        before_update=lambda s: starts.append(s.model.head.bias.detach().clone()),
        after_update=lambda s: gradients.append(s.model.head.bias.grad.clone()),
    )
    strategy = small(SinglePrompt, PLUGINS["SynapticIntelligencePlugin"], lambda s: hooks)
    strategy.train(small_benchmark().train_stream[0])
    path = torch.stack([*starts, strategy.model.head.bias.detach()])
    gain = -(torch.stack(gradients) * path.diff(dim=0)).sum(dim=0)
    expected = (gain / ((path[-1] - path[0]).square() + 1e-7)).clamp(max=1e-3)
    assert expected.any()
    assert_close(strategy.plugins[0].ewc_data[1]["head.bias"].data, expected)


@pytest.mark.parametrize("plugin", ["LwFPlugin", "LFLPlugin", "FeatureDistillationPlugin"])
def test_distillation_starts_at_zero_and_then_measures_the_move(plugin):
    """With a temperature, a solved head and task labels, each of which could mislead it."""
    losses, teachers = [], []

    def expected(strategy):
        new, old = (model.features(strategy.mb_x) for model in (strategy.model, teachers[-1]))
        if plugin == "LFLPlugin":
            return 10 * (new - old).square().mean()
        if plugin == "FeatureDistillationPlugin":
            return 100 * (1 - torch.cosine_similarity(new, old).mean())
        known = 2 * len(teachers)
        p, q = (
            (model.head.trained(features)[:, :known] / 2 / 2).softmax(dim=1)
            for model, features in ((teachers[-1], old), (strategy.model, new))
        )
        return 10 * (p * (p / q).log()).sum(dim=1).mean()

    before = Hooks(before_backward=lambda s: losses.append(s.loss.item()))
    after = Hooks(
        before_backward=lambda s: (
            teachers and found.append((s.loss.item() - losses[-1], expected(s).item()))
        ),
        after_training_exp=lambda s: teachers.append(copy.deepcopy(s.model)),
    )
    found = []
    plugins = lambda s: before, PLUGINS[plugin], lambda s: after
    # One step must move the outputs by well more than the tolerance below.
    strategy = small(BestPrompt, *plugins, drift_limit=None, lr=0.1)
    learn(strategy, small_benchmark(task_labels=True))
    added, wanted = torch.tensor(found).T
    assert_close(added, wanted, atol=1e-4, rtol=1e-3)
    assert wanted[::2].abs().max() < 1e-4 < wanted[1::2].min()


@pytest.mark.parametrize("plugin", WORKING)
def test_on_an_online_stream(plugin):
    strategy, benchmark = small(SinglePrompt, PLUGINS[plugin]), small_benchmark()
    stream = builders.split_online_stream(benchmark.train_stream, 4, seed=0)
    if plugin in ("AGEMPlugin", "BiCPlugin"):
        with pytest.raises(ValueError, match="needs task boundaries"):
            strategy.train(stream)
    else:
        strategy.train(stream)
        assert_scores_its_own_predictions(strategy, benchmark.test_stream)


def test_a_users_subclass_keeps_its_own_methods():
    class Doubled(stock.LwFPlugin):
        calls = 0

        def after_training_exp(self, strategy, **kwargs):
            self.calls += 1
            super().after_training_exp(strategy, **kwargs)

    plugin = Doubled()
    learn(small(SinglePrompt, lambda s: plugin), small_benchmark(task_labels=True))
    assert (plugin.calls, plugin.lwf.prev_classes_by_task[0]) == (3, set(range(6)))


def test_gem_without_its_solver_is_refused(monkeypatch):
    monkeypatch.setattr("avl_prompts.avalanche_support.refusals.find_spec", lambda name: None)
    with pytest.raises(ValueError, match="needs the package quadprog"):
        learn(small(L2P, PLUGINS["GEMPlugin"]), small_benchmark())


# Benchmark builders


def tasks(seed):
    x, y = colour_images(per_class=4, seed=seed)
    return list(zip(x.split(8), y.split(8), strict=True))


def whole(seed):
    return labelled(*colour_images(per_class=4, seed=seed))


def class_incremental(folder):
    data = {"train": whole(0), "test": whole(1)}
    data = {name: as_classification_dataset(dataset) for name, dataset in data.items()}
    return builders.class_incremental_benchmark(data, num_experiences=3, class_order=range(6))


def from_files(folder, as_lists):
    lists = {0: [], 1: []}
    for seed, found in lists.items():
        for number, (x, y) in enumerate(tasks(seed)):
            files = [(f"{seed}-{number}-{i}.png", int(label)) for i, label in enumerate(y)]
            for image, (name, _) in zip(x, files, strict=True):
                to_pil_image(image).save(folder / name)
            listing = folder / f"{seed}-{number}.txt"
            listing.write_text("".join(f"{name} {label}\n" for name, label in files))
            found.append(listing if as_lists else [(str(folder / n), y) for n, y in files])
    options = {"train_transform": PILToTensor(), "eval_transform": PILToTensor()}
    if as_lists:
        return builders.filelist_benchmark(folder, *lists.values(), task_labels=[0] * 3, **options)
    return builders.paths_benchmark(*lists.values(), task_labels=[0] * 3, **options)


def split(builder, **options):
    return lambda folder: builder(small_benchmark(), **options)


BUILDERS = {
    "nc_benchmark": lambda folder: small_benchmark(
        fixed_class_order=[4, 1, 5, 0, 3, 2], class_ids_from_zero_from_first_exp=False
    ),
    "class_incremental_benchmark": class_incremental,
    "task_incremental_benchmark": lambda folder: builders.task_incremental_benchmark(
        class_incremental(folder), reset_task_labels=True
    ),
    "benchmark_from_datasets": lambda folder: from_datasets(per_class=4),
    "benchmark_with_validation_stream": split(
        builders.benchmark_with_validation_stream, validation_size=0.25, shuffle=True, seed=0
    ),
    "dataset_benchmark": lambda folder: builders.dataset_benchmark(
        *([labelled(*task) for task in tasks(seed)] for seed in (0, 1))
    ),
    "tensors_benchmark": lambda folder: builders.tensors_benchmark(
        tasks(0), tasks(1), task_labels=[0] * 3
    ),
    "paths_benchmark": lambda folder: from_files(folder, as_lists=False),
    "filelist_benchmark": lambda folder: from_files(folder, as_lists=True),
    "ni_benchmark": lambda folder: builders.ni_benchmark(whole(0), whole(1), 3, seed=0),
    "new_instances_benchmark": lambda folder: builders.new_instances_benchmark(
        *(as_classification_dataset(whole(seed)) for seed in (0, 1)), 2, seed=0
    ),
    "data_incremental_benchmark": split(
        builders.data_incremental_benchmark, experience_size=5, shuffle=False
    ),
}
RECURRING = ("ni_benchmark", "new_instances_benchmark", "data_incremental_benchmark")


@pytest.mark.parametrize(
    ("method", "plugins"),
    [(baselines.BiC, ()), (baselines.ICaRL, ()), (SinglePrompt, [PLUGINS["BiCPlugin"]])],
)
@pytest.mark.parametrize("builder", RECURRING)
def test_recurring_classes_are_refused_before_the_first_step(builder, method, plugins, tmp_path):
    strategy = small(method, *plugins)
    with pytest.raises(ValueError, match="each class to come in one experience"):
        strategy.train(BUILDERS[builder](tmp_path).train_stream)
    assert strategy.clock.train_iterations == 0


def pairwise(cases):
    """A few of the cases, which between them hold every pair of values that any case holds."""
    pairs = {case: set(combinations(enumerate(case), 2)) for case in cases}
    missing, chosen = set().union(*pairs.values()), []
    for gain in range(max(map(len, pairs.values())), 0, -1):
        for case, own in pairs.items():
            if len(own & missing) >= gain:
                chosen.append(case)
                missing -= own
    return chosen


def works(method, plugin, builder):
    if is_refused(plugin, method):
        return False
    needs_new_classes = method in (baselines.BiC, baselines.ICaRL) or plugin == "BiCPlugin"
    return not (needs_new_classes and builder in RECURRING)


@pytest.mark.parametrize(
    ("method", "plugin", "builder", "eval_every"),
    pairwise(
        (*parts, eval_every)
        for parts in product(STRATEGIES, [None, *PLUGINS], BUILDERS)
        for eval_every in (-1, 1)
        if works(*parts)
    ),
)
def test_strategies_plugins_and_builders_work_together(
    method, plugin, builder, eval_every, tmp_path
):
    plugins = [PLUGINS[plugin]] if plugin else []
    strategy = small(method, *plugins, eval_every=eval_every)
    benchmark = BUILDERS[builder](tmp_path)
    assert_scores_its_own_predictions(learn(strategy, benchmark), benchmark.test_stream)


@pytest.mark.parametrize(
    "method", [DualPrompt, baselines.LwF, baselines.DERPlusPlus, baselines.BiC, baselines.ICaRL]
)
def test_a_builder_without_class_lists_gives_the_model_of_nc_benchmark(method):
    listed, bare = small_benchmark(), from_datasets(per_class=4)
    assert torch.equal(*(learn(small(method), b).model.eval()(X) for b in (listed, bare)))


@pytest.mark.parametrize("method", [L2P, BestPrompt, baselines.Replay, baselines.DERPlusPlus])
@pytest.mark.parametrize("decays", [False, True])
def test_the_online_builders(method, decays):
    benchmark, strategy = class_incremental(None), small(method)
    if decays:
        strategy.train(split_continuous_linear_decay_stream(benchmark.train_stream, 4, 4, 3, True))
    else:
        strategy.train(builders.split_online_stream(benchmark.train_stream, 4, seed=0))
    assert_scores_its_own_predictions(strategy, benchmark.test_stream)


# Metrics

EVERY = {"experience": True, "stream": True}
METRICS = {
    "accuracy_metrics": {"minibatch": True, "trained_experience": True},
    "accuracy_matrix_metrics": {},
    "amca_metrics": {},
    "bwt_metrics": EVERY,
    "class_accuracy_metrics": EVERY,
    "confusion_matrix_metrics": {"num_classes": 6, "save_image": False, "stream": True},
    "cpu_usage_metrics": EVERY,
    "disk_usage_metrics": EVERY | {"paths_to_monitor": [Path(__file__).parent]},
    "forgetting_metrics": EVERY,
    "forward_transfer_metrics": EVERY,
    "gpu_usage_metrics": None,  # It reads nothing of a strategy, and needs a GPU.
    "images_samples_metrics": {"n_rows": 2, "n_cols": 2, "on_eval": True},
    "labels_repartition_metrics": {"on_eval": True},
    "loss_metrics": {"minibatch": True},
    "MAC_metrics": None,
    "mean_scores_metrics": {"image_creator": None},
    "ram_usage_metrics": None,  # It runs a thread, so it has a test of its own.
    "timing_metrics": EVERY,
    "topk_acc_metrics": EVERY | {"top_k": 3, "trained_experience": True, "epoch": True},
    "CumulativeAccuracyPluginMetric": {},
    "CumulativeForgettingPluginMetric": {},
    "WeightCheckpoint": {},
}


def evaluator(*left_out):
    chosen = {k: v for k, v in METRICS.items() if v is not None and k not in left_out}
    return make_evaluator(*(getattr(metrics, k)(**v) for k, v in chosen.items()), loggers=[])


def test_the_matrix_holds_every_metric():
    assert {name for name in vars(metrics) if name.endswith("_metrics")} <= set(METRICS)


@pytest.mark.parametrize("method", [*PROMPTS, *RIVALS, baselines.Naive, baselines.ICaRL])
def test_the_metrics_have_the_values_that_the_logits_give(method):
    benchmark = from_datasets(per_class=4)
    pictures = () if method is L2P else ("images_samples_metrics", "labels_repartition_metrics")
    strategy = small(method, evaluator=evaluator(*pictures), eval_every=0)
    logits = [strategy.model.eval()(X).detach()]
    for experience in benchmark.train_stream[:2]:
        found = strategy.train(experience, eval_streams=[benchmark.test_stream])
        logits.append(strategy.model.eval()(X).detach())

    def hits(stage, classes):
        return (logits[stage][:, :classes].argmax(dim=1) == Y).double()

    def value(name, suffix=""):
        (key,) = (k for k in found if k.startswith(f"{name}/eval_phase") and k.endswith(suffix))
        return found[key]

    final, seen = hits(2, 4), logits[2][:, :4]
    in_top = (seen.topk(3).indices == Y[:, None]).any(dim=1).double()
    transfer = [(hits(i, 6) - hits(0, 6))[8 * i : 8 * i + 8].mean() for i in (1, 2)]
    scores = logits[2][range(24), Y]
    expected = {
        ("Top1_Acc_Stream",): final.mean(),
        ("Accuracy_On_Trained_Experiences",): final[:16].mean(),
        ("Top1_ClassAcc_Stream", "/1"): final[4:8].mean(),
        ("ExperienceForgetting", "Exp000"): (hits(1, 2) - final)[:8].mean(),
        ("StreamBWT",): (final - hits(1, 2))[:8].mean(),
        ("ExperienceForwardTransfer", "Exp002"): transfer[1],
        ("StreamForwardTransfer",): sum(transfer) / 2,
        ("Topk_3_Acc_Stream",): in_top.mean(),
        ("Topk_3_Acc_On_Trained_Experiences",): in_top[:16].mean(),
        ("CumulativeAccuracy", "Exp000"): hits(2, 2)[:8].mean(),
        ("MeanScores", "new_classes"): scores[8:16].mean(),
        ("MeanScores", "old_classes"): torch.cat([scores[:8], scores[16:]]).mean(),
    }
    assert {key: value(*key) for key in expected} == pytest.approx(
        {key: number.item() for key, number in expected.items()}, abs=1e-4
    )
    confusions = torch.bincount(6 * Y + seen.argmax(dim=1), minlength=36).view(6, 6)
    assert torch.equal(value("ConfusionMatrix_Stream"), confusions)
    assert_close(found["EvalStream/Acc_Matrix"][1], final.view(3, 8).mean(dim=1).float())
    (weights,) = (v for k, v in found.items() if k.startswith("WeightCheckpoint"))
    assert_close(torch.load(io.BytesIO(weights), weights_only=False).eval()(X), logits[2])


@pytest.mark.parametrize("scenario", ["class", "task"])
def test_forward_transfer_can_be_positive(scenario):
    """Between the evaluations, the head is set to know the second task's classes."""

    def teach(strategy):
        features = strategy.model.features(images_of(benchmark.test_stream[1])).detach()
        solution = torch.linalg.pinv(features) @ (1e3 * torch.eye(2)[Y[:8]])
        strategy.model.head.weight.data[2:4] = solution.T

    benchmark = small_benchmark(task_labels=True)
    transfer = make_evaluator(metrics.forward_transfer_metrics(experience=True), loggers=[])
    hooks = Hooks(after_training_exp=teach)
    strategy = small(L2P, lambda s: hooks, evaluator=transfer, eval_every=0, scenario=scenario)
    start = strategy.model(X[8:16])
    start = start.argmax(dim=1) if scenario == "class" else 2 + start[:, 2:4].argmax(dim=1)
    found = strategy.train(benchmark.train_stream[0], eval_streams=[benchmark.test_stream])
    gain = found["ExperienceForwardTransfer/eval_phase/test_stream/Task001/Exp001"]
    assert gain == pytest.approx(1 - (start == Y[8:16]).double().mean().item())
    assert gain > 0


def test_the_metrics_go_on_from_a_checkpoint(tmp_path):
    left_out = ["images_samples_metrics", "labels_repartition_metrics", "WeightCheckpoint"]
    left_out += ["cpu_usage_metrics", "disk_usage_metrics", "timing_metrics"]
    benchmark, outcomes = small_benchmark(), []
    for resumes in (False, True):
        strategy = small(SinglePrompt, evaluator=evaluator(*left_out), eval_every=0)
        for experience in benchmark.train_stream:
            found = strategy.train(experience, eval_streams=[benchmark.test_stream])
            found |= strategy.eval(benchmark.test_stream)
            if resumes:
                strategy.save(tmp_path)
                strategy = small(SinglePrompt, evaluator=evaluator(*left_out), eval_every=0)
                strategy.load(tmp_path)
        outcomes.append(found)
    assert_close(*outcomes, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("metric", "options", "message"),
    [
        (lambda: metrics.MAC_metrics(epoch=True), {}, "EpochMAC miscounts"),
        (lambda: metrics.forward_transfer_metrics(stream=True), {}, "set eval_every=0"),
        (lambda: metrics.forward_transfer_metrics(stream=True), {"eval_every": 0}, "eval_streams"),
    ],
)
def test_a_metric_that_would_be_wrong_is_refused(metric, options, message):
    strategy = small(ZeroShotCLIP, evaluator=make_evaluator(metric(), loggers=[]), **options)
    with pytest.raises(ValueError, match=message):
        strategy.train(small_benchmark().train_stream[0])


def test_cumulative_accuracy_is_refused_without_boundaries():
    cumulative = make_evaluator(metrics.CumulativeAccuracyPluginMetric(), loggers=[])
    stream = builders.split_online_stream(small_benchmark().train_stream, 4)
    with pytest.raises(ValueError, match="access_task_boundaries"):
        small(L2P, evaluator=cumulative).train(stream)


def test_rar_without_its_attack_and_the_memory_metric_work():
    memory = make_evaluator(metrics.ram_usage_metrics(every=0.01, epoch=True), loggers=[])
    rar = stock.RARPlugin(4, use_adversarial_replay=False)
    # The metric samples in a thread, and gives 0 for an epoch that ends between two samples.
    slow = Hooks(after_update=lambda s: time.sleep(0.1))
    strategy = small(L2P, lambda s: rar, lambda s: slow, evaluator=memory)
    benchmark = from_datasets(per_class=4)
    assert_scores_its_own_predictions(learn(strategy, benchmark), benchmark.test_stream)
    assert strategy.evaluator.get_last_metrics()["MaxRAMUsage_Epoch/train_phase/train_stream"] > 100
