import copy
from itertools import permutations

import numpy as np
import pytest
import torch
from avalanche.training.plugins import EWCPlugin, LwFPlugin
from helpers import (
    ACCURACY,
    METHODS,
    Hooks,
    OwnModule,
    both_plugins,
    colour_benchmark,
    colour_images,
    gaussian_colours,
    make,
    naive,
    same_weights,
    weights_of,
)
from safetensors.torch import load_file
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge, RidgeClassifier
from stored_cases import STORED
from torch import nn
from torch.testing import assert_close

from avl_prompts import (
    L2P,
    BestPrompt,
    ClassStatisticsPlugin,
    CLIPPrompt,
    DualPrompt,
    RanPAC,
    SinglePrompt,
    baselines,
)
from avl_prompts.heads.statistics import ClassStatistics


@pytest.mark.parametrize("features", ["all", "random"])
@pytest.mark.parametrize("order", [*permutations(range(3)), (0, 1, 0, 2, 1, 2)])
def test_with_a_frozen_prompt_it_is_one_solve_on_all_features(order, features):
    plugin = ClassStatisticsPlugin(40, features=features)
    strategy = make(SinglePrompt, plugins=[plugin])
    strategy.model.prompt.requires_grad_(False)
    for task in order:
        strategy.train(colour_benchmark().train_stream[task])
    (x, labels), (test, _) = colour_images(), colour_images(seed=1)
    rows = torch.cat([(labels // 2 == task).nonzero()[:, 0] for task in order])
    statistics, logits = plugin.statistics(strategy), strategy.model(test)
    pooled = strategy.model.features(torch.cat([x[rows], test]), layers=(2, 4)).split(32, dim=1)
    blocks = [(pooled[0] @ statistics.projection).relu(), *pooled]
    if features == "all":
        spreads = [block[: len(rows)].var(dim=0, correction=0).sum().sqrt() for block in blocks]
        weights = 1, 1, *[len(rows) / (len(rows) + 8 * 6)] * 4
        blocks = [w * b / s for w, b, s in zip(weights, blocks, spreads, strict=True)]
    train, test = np.split(np.hstack(blocks if features == "all" else blocks[:1]), [len(rows)])
    ridge = Ridge(statistics.penalty, fit_intercept=features == "all")
    ridge.fit(train.astype(float), np.eye(6)[labels[rows]])
    assert_close(logits, torch.tensor(ridge.predict(test)).float(), atol=1e-4, rtol=0)


def test_the_penalty_is_the_one_that_generalised_cross_validation_prefers():
    labels = torch.arange(90) % 3
    features = torch.randn(90, 8) + torch.eye(3, 8)[labels]
    statistics = ClassStatistics([8], 3, 50, random_only=True)
    statistics.add(features, labels)
    statistics.solve()
    rows, targets = (
        (features @ statistics.projection).relu().double(),
        torch.eye(3)[labels].double(),
    )

    def error(penalty):
        hat = rows @ torch.linalg.solve(rows.T @ rows + penalty * torch.eye(50), rows.T)
        return (targets - hat @ targets).square().sum() / (90 - hat.trace()) ** 2

    step = 10**0.25
    neighbours = error(statistics.penalty * step), error(statistics.penalty / step)
    assert error(statistics.penalty) < min(neighbours)


def test_a_shift_is_undone_and_a_turn_is_reduced():
    statistics, old = (
        ClassStatistics([6], 2, 20),
        torch.randn(500, 6) * torch.tensor([9.0, *[1] * 5]),
    )
    expected = statistics.expand(old)
    statistics.follow_drift(old, old + 3)
    statistics.follow_drift(old + 3, old - torch.arange(6))
    assert_close(statistics.expand(old - torch.arange(6)), expected, atol=1e-4, rtol=0)

    statistics, turn = ClassStatistics([6], 2, 20), torch.eye(6)
    turn[0, 1] = 0.3
    uncorrected = (statistics.expand(old @ turn) - expected).norm()
    statistics.follow_drift(old, old @ turn)
    assert (statistics.expand(old @ turn) - expected).norm() < 0.4 * uncorrected


@pytest.mark.parametrize("images", [4, 40])
def test_each_pooled_feature_gets_the_ridge_map_of_its_own_move(images):
    statistics, (old, new, other) = ClassStatistics([6, 9], 2, 5), torch.randn(3, images, 15)
    statistics.follow_drift(old, new)
    for part in (slice(6), slice(6, 15)):
        before, after = old[:, part], new[:, part]
        penalty = 2 * (after - after.mean(dim=0)).square().sum() / min(after.shape)
        move = Ridge(penalty.item()).fit(after, before - after).predict(other[:, part])
        expected = other[:, part] + torch.tensor(move).float()
        assert_close(statistics.expand(other)[:, 5:][:, part], expected, atol=1e-4, rtol=0)


def test_features_that_hardly_vary_survive_fp32():
    (x, y), (test, _), scores = unbalanced([400] * 4), unbalanced([10] * 4), []
    for shift in (0, 200):  # Sums of raw products would lose the differences.
        statistics = ClassStatistics([8], 4, 1)
        statistics.projection.zero_()
        for rows in torch.randperm(1600).split(8):
            statistics.add(x[rows] + shift, y[rows])
        scores.append(statistics(test + shift))
    assert_close(*scores, atol=2e-3, rtol=0)


def test_the_inner_layers_are_an_option_of_models_that_give_them():
    class Plain(SinglePrompt):
        class Model(SinglePrompt.Model):
            def features(self, x, experience=None):
                return super().features(x)

    def head(method, **options):
        return make(method, plugins=[ClassStatisticsPlugin(8, **options)]).model.head

    assert head(SinglePrompt).layers == (2, 4)
    assert head(SinglePrompt, inner_layers=[1]).statistics.blocks == [8, 32, 32, 32]
    assert head(Plain).statistics.blocks == [8, 32]
    assert head(RanPAC).statistics.blocks == [8]
    assert head(RanPAC, features="all").layers == (2, 4)
    for method, options, cause in (
        (Plain, {"inner_layers": [1]}, "takes `layers`"),
        (RanPAC, {"inner_layers": [1]}, 'needs features="all"'),
        (SinglePrompt, {"inner_layers": [5]}, "beyond the backbone"),
    ):
        with pytest.raises(ValueError, match=cause):
            head(method, **options)


def test_clips_texts_get_a_share_that_falls_with_a_classs_images():
    strategy, (x, labels) = make(CLIPPrompt, plugins=[ClassStatisticsPlugin(8)]), colour_images()
    head, features = strategy.model.head, strategy.model.head_input(x).detach()
    rows = [0, *range(8, 12), *range(16, 24)]  # 1, 4 and 8 images of three classes.
    head.update(features[rows], labels[rows])
    last = head.last_layer(features)
    means = torch.stack([last[rows][labels[rows] == label].mean(dim=0) for label in range(3)])
    hits = (head.trained(means)[:, :3].argmax(dim=1) == torch.arange(3)).sum()
    share = 1 / (1 + torch.tensor([1, 4, 8]).sqrt() / (2 * (hits + 1) / 5))
    expected = head.statistics(features)[:, :3].lerp(head.trained(last)[:, :3].softmax(1), share)
    assert_close(strategy.model(x)[:, :3], expected)


def test_a_users_state_dict_from_an_earlier_release_loads():
    state = load_file(next((STORED / "format-2-programs/ranpac").glob("tensors-*")))
    old = {k.partition("statistics.")[2]: v for k, v in state.items() if "head.statistics." in k}
    statistics = ClassStatistics([len(old["projection"])], 6, 16, random_only=True)
    statistics.load_state_dict(old)
    gram = statistics.scatter.square() + statistics.means.T @ old["sums"].float()
    assert_close(gram, old["gram"].float())


def test_the_correction_keeps_old_classes_when_features_move():
    class Shifted(OwnModule):
        def __init__(self):
            super().__init__()
            self.prompt.requires_grad_(False)
            self.shift = nn.Parameter(torch.zeros(8))

        def forward(self, x):
            return self.head(x.flatten(1) / 255 @ self.prompt.T + self.shift)

    def drift(optimizer, *_):
        optimizer.param_groups[0]["params"][1].data += torch.randn(8)

    def accuracy(drifts, corrects):
        torch.manual_seed(0)
        strategy = naive(Shifted(), [ClassStatisticsPlugin(40, correct_drift=corrects)], lr=0)
        strategy.train(colour_benchmark().train_stream[0])
        if drifts:
            strategy.optimizer.register_step_post_hook(drift)
        strategy.train(colour_benchmark().train_stream[1:])
        return strategy.eval(colour_benchmark().test_stream)[ACCURACY]

    assert accuracy(True, True) == accuracy(False, False) > accuracy(True, False) + 0.2


@pytest.mark.parametrize("method", [*METHODS, baselines.Naive])
def test_it_beats_the_trained_head_and_changes_no_training(method):
    outcomes, benchmark = [], colour_benchmark()
    for extra in ([], [ClassStatisticsPlugin(64)]):
        torch.manual_seed(0)
        others = [LwFPlugin()] if method is baselines.Naive else both_plugins()
        strategy = make(method, plugins=[*extra, *others], eval_every=1)
        strategy.train(benchmark.train_stream, eval_streams=[benchmark.test_stream[:1]])
        outcomes.append((weights_of(strategy.model), strategy.eval(benchmark.test_stream)))
    (weights, plain), (same, solved) = outcomes
    assert same_weights(weights, {name.replace("trained.", ""): same[name] for name in same})
    assert solved[ACCURACY] > max(plain[ACCURACY], 0.9)


@pytest.mark.parametrize("method", [L2P, BestPrompt])
def test_on_a_task_free_stream_it_keeps_sums_alone(method):
    plugin, benchmark = ClassStatisticsPlugin(64), gaussian_colours(epochs=2, batch_size=8)
    strategy, sizes = make(method, plugins=[plugin]), []
    for part in (benchmark.train_stream[:2], benchmark.train_stream[2:]):
        strategy.train(part)
        sizes.append(sum(tensor.numel() for tensor in strategy.model.state_dict().values()))
    assert sizes[0] == sizes[1]
    assert plugin.statistics(strategy).counts.sum() == 240
    assert strategy.eval(benchmark.test_stream)[ACCURACY] > 0.8  # Chance is 1 in 6.


def test_the_recipe_prefixes_every_layer_and_solves_its_head():
    strategy = make(BestPrompt, class_statistics=False)
    assert strategy.model.prompt.layers == (0, 1, 2, 3, 4)
    counts = [
        sum(isinstance(plugin, ClassStatisticsPlugin) for plugin in built.plugins)
        for built in (
            strategy,
            make(BestPrompt),
            make(BestPrompt, plugins=[ClassStatisticsPlugin()]),
        )
    ]
    assert counts == [0, 1, 1]


def test_first_task_only_and_the_temperature():
    strategy = make(SinglePrompt, first_task_only=True, temperature=4.0)
    prompts = [weights_of(strategy.model.prompt)]
    for experience in colour_benchmark().train_stream[:2]:
        strategy.train(experience)
        prompts.append(weights_of(strategy.model.prompt))
    assert [same_weights(*prompts[i : i + 2]) for i in (0, 1)] == [False, True]
    features = torch.randn(2, 32)
    assert_close(4 * strategy.model.training_logits(features), strategy.model.head(features))


def test_a_missing_head_is_refused_before_the_first_step():
    with pytest.raises(ValueError, match="has no submodule 'fc'"):
        make(SinglePrompt, plugins=[ClassStatisticsPlugin(head="fc")])
    strategy = naive(OwnModule(), [ClassStatisticsPlugin(head="fc")])
    with pytest.raises(ValueError, match="has no submodule 'fc'"):
        strategy.train(colour_benchmark().train_stream[0])
    assert strategy.clock.train_iterations == 0


def unbalanced(counts, scale=1.0):
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    return torch.randn(len(labels), 8) + scale * torch.eye(8)[labels], labels


def test_it_is_the_ridge_regression_on_classes_made_equal():
    """Each class's mean gets the same weight, and each image's offset from it keeps its own."""
    counts = [3, 40, 0, 17]
    (features, labels), statistics = (
        unbalanced(counts),
        ClassStatistics([8], 4, 30, random_only=True),
    )
    for rows in torch.randperm(60).split(25):
        statistics.add(features[rows], labels[rows])
    scores, rows = statistics(features), (features @ statistics.projection).relu().double().numpy()
    means = {label: rows[labels == label].mean(axis=0) for label in (0, 1, 3)}
    offsets = rows - np.stack([means[label] for label in labels.tolist()])
    ridge = Ridge(statistics.penalty, fit_intercept=False).fit(
        np.vstack([offsets, *means.values()]),
        np.vstack([np.zeros((60, 4)), np.eye(4)[[0, 1, 3]]]),
        sample_weight=[1] * 60 + [20] * 3,
    )
    assert_close(scores, torch.tensor(ridge.predict(rows)).float(), atol=1e-4, rtol=0)


def test_rare_classes_are_not_drowned_out():
    def rare_accuracy(common):
        torch.manual_seed(0)
        statistics, (x, y) = ClassStatistics([8], 6, 200, 0, True), unbalanced([300] * 3, 2)
        statistics.add(*unbalanced([10] * 3 + [common] * 3, 2))
        return (statistics(x).argmax(dim=1) == y).float().mean()

    assert rare_accuracy(300) > rare_accuracy(10) - 0.05 > 0.5


def test_with_all_features_uneven_classes_do_as_well_as_under_lda_with_equal_priors():
    (x, y), training = unbalanced([300] * 6, 2), unbalanced([10] * 3 + [300] * 3, 2)
    statistics, lda = ClassStatistics([8], 6, 200), LinearDiscriminantAnalysis(priors=[1 / 6] * 6)
    statistics.add(*training)
    right = (statistics(x).argmax(dim=1) == y).float()
    assert right.mean() > lda.fit(*training).score(x, y) - 0.05
    assert right[y < 3].mean() > 0.5 > RidgeClassifier().fit(*training).score(x[y < 3], y[y < 3])


@pytest.mark.parametrize(
    ("method", "options"),
    [
        (BestPrompt, {}),
        (L2P, {}),
        (DualPrompt, {"num_experts": 1}),
        (CLIPPrompt, {"context_per": "task"}),
        (baselines.Naive, {}),
    ],
)
def test_a_new_model_loads_a_trained_ones_state_dict(method, options):
    old, new = (make(method, plugins=[ClassStatisticsPlugin(32)], **options) for _ in range(2))
    old.train(colour_benchmark().train_stream)
    new.model.load_state_dict(old.model.state_dict())
    x, labels = colour_images(seed=1)
    assert_close(new.model(x), old.model(x))
    assert (new.model(x).argmax(dim=1) == labels).float().mean() > 0.8


def test_a_users_module_trains_as_without_it_and_predicts_with_it():
    outcomes, (x, labels) = [], colour_images(seed=1)
    for extra in ([], [ClassStatisticsPlugin(40)]):
        torch.manual_seed(0)
        strategy = naive(OwnModule(), [*extra, LwFPlugin(), EWCPlugin(10.0)], lr=0.003)
        for experience in colour_benchmark().train_stream:
            strategy.train(experience)
        outcomes.append(list(strategy.model.parameters()))
    assert all(map(torch.equal, *outcomes))
    new = OwnModule()
    ClassStatisticsPlugin(40).attach(new)
    new.load_state_dict(strategy.model.state_dict())
    assert torch.equal(new(x), strategy.model(x))
    assert (new(x).argmax(dim=1) == labels).float().mean() > 0.8


def test_a_copy_made_in_training_predicts_afterwards():
    copies = []
    hooks = Hooks(after_training=lambda strategy: copies.append(copy.deepcopy(strategy.model)))
    strategy, x = make(BestPrompt, plugins=[ClassStatisticsPlugin(32), hooks]), colour_images()[0]
    strategy.train(colour_benchmark().train_stream)
    assert torch.equal(copies[0](x), strategy.model(x))


def test_joint_training_solves_the_head_from_all_tasks():
    strategy = make(baselines.JointTraining, plugins=[ClassStatisticsPlugin(32)])
    strategy.train(colour_benchmark().train_stream)
    assert strategy.model.head.statistics.counts.tolist() == [8] * 6


@pytest.mark.cuda
def test_on_cuda():
    strategy, benchmark = make(BestPrompt, device="cuda", precision="auto"), colour_benchmark()
    strategy.train(benchmark.train_stream)
    assert strategy.eval(benchmark.test_stream)[ACCURACY] > 0.9
