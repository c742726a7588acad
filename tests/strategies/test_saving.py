import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metrics import bwt_metrics, forgetting_metrics
from avalanche.training.plugins import LwFPlugin
from helpers import (
    ACCURACY,
    FORGETTING,
    METHODS,
    Hooks,
    all_plugins,
    colour_benchmark,
    colour_images,
    gaussian_colours,
    labelled,
    make,
    same_weights,
    tiny_clip,
    tiny_vit,
    weights_of,
)
from torch.testing import assert_close

from avl_prompts import (
    L2P,
    AnalysisMetric,
    CLIPPrompt,
    DualPrompt,
    GradientProjectionPlugin,
    PromptContrastPlugin,
    SinglePrompt,
    load_images,
    make_evaluator,
    split_benchmark,
)
from avl_prompts.plugins.contrast import LOSSES


def assert_resumes(build, parts, test_stream, folder, exact=True):
    """One strategy that learns all parts, against a new one for each that loads the last."""

    def learn(strategy, part):
        strategy.train(part)
        strategy.eval(test_stream)

    torch.manual_seed(0)
    whole = build()
    for part in parts:
        learn(whole, part)
    torch.manual_seed(0)
    build().save(folder)
    for number, part in enumerate(parts):
        torch.manual_seed(99 + number)
        resumed = build()
        resumed.load(folder)
        learn(resumed, part)
        resumed.save(folder)
    tolerance = {"rtol": 0, "atol": 0} if exact else {"rtol": 1e-2, "atol": 1e-2}
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), **tolerance)
    for name, (steps, values) in whole.evaluator.all_metric_results.items():
        if isinstance(values[0], float):
            assert_close(resumed.evaluator.all_metric_results[name], (steps, values), **tolerance)
    return resumed


@pytest.mark.parametrize("method", METHODS)
def test_a_loaded_strategy_goes_on_bit_for_bit(method, tmp_path):
    def build():
        metrics = forgetting_metrics(experience=True, stream=True), bwt_metrics(experience=True)
        options = {DualPrompt: {"num_experts": 1}, L2P: {"diversify": True}}.get(method, {})
        evaluator = make_evaluator(*metrics, loggers=[])
        return make(method, plugins=all_plugins(), evaluator=evaluator, **options)

    benchmark = colour_benchmark()
    resumed = assert_resumes(build, list(benchmark.train_stream), benchmark.test_stream, tmp_path)
    assert any("ExperienceForgetting" in name for name in resumed.evaluator.all_metric_results)


@pytest.mark.parametrize("loss", LOSSES)
def test_so_does_one_in_the_middle_of_a_stage(loss, tmp_path):
    def build():
        contrast = PromptContrastPlugin(loss=loss, consolidate_every=4)
        plugins = [contrast, GradientProjectionPlugin(consolidate_every=3)]
        return make(SinglePrompt, plugins=plugins, train_mb_size=4, recent_batches=2)

    benchmark = gaussian_colours(epochs=0.5, batch_size=4)
    parts = [benchmark.train_stream[i : i + 1] for i in range(3)]
    assert_resumes(build, parts, benchmark.test_stream, tmp_path)


def test_the_analyses_remember_their_checkpoints(tmp_path):
    benchmark = colour_benchmark(2, 4, per_class=2)

    def build():
        analyses = AnalysisMetric(benchmark.test_stream)
        return make(SinglePrompt, evaluator=make_evaluator(analyses, loggers=[]))

    resumed = assert_resumes(build, list(benchmark.train_stream), benchmark.test_stream, tmp_path)
    assert "Analysis/Feature_Drift" in resumed.evaluator.all_metric_results


def test_a_trained_strategy_can_go_back(tmp_path):
    strategy, stream = make(DualPrompt, num_experts=1, plugins=all_plugins()), colour_benchmark()
    assert strategy.save(tmp_path, {"note": [1, "a"]}) is None
    outcomes = []
    for _ in range(2):
        assert strategy.load(tmp_path) == {"note": [1, "a"]}
        strategy.train(stream.train_stream)
        outcomes.append((weights_of(strategy.model), strategy.model(colour_images()[0])))
    assert_close(*outcomes, rtol=0, atol=0)


def test_the_backbone_is_not_in_it(tmp_path):
    make(SinglePrompt, backbone=tiny_vit(embed_dim=128)).save(tmp_path)
    backbone_bytes = 4 * sum(p.numel() for p in tiny_vit(embed_dim=128).parameters())
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < backbone_bytes / 20


def altered(model, name):
    model.get_parameter(name).data.mul_(1.5)
    return model


@pytest.mark.parametrize(
    ("method", "changes", "message"),
    [
        (L2P, lambda: {"backbone": altered(tiny_vit(), "blocks.3.mlp.fc1.bias")}, "weights differ"),
        (L2P, lambda: {"backbone": altered(tiny_vit(), "pos_embed")}, "position embedding"),
        (L2P, lambda: {"backbone": tiny_vit(embed_dim=64)}, "another backbone"),
        (CLIPPrompt, lambda: {"backbone": altered(tiny_clip(), "text_projection")}, "another"),
        (CLIPPrompt, lambda: {"class_names": list("abcdef")}, "must begin with"),
        (L2P, lambda: {"image_size": 32}, r"image_size was \[16, 16\]"),
        (L2P, lambda: {"top_k": 2}, r"top_k was 5 and is now 2"),
        (L2P, lambda: {"pool_size": 6}, "pool_size was 10"),
        (L2P, lambda: {"num_classes": 4}, "has 6 classes"),
        (L2P, lambda: {"lr": 0.5}, r"lr was 0\.001875 and is now 0\.5.*allow"),
        (L2P, lambda: {"plugins": []}, "plugins was"),
        (L2P, lambda: {"plugins": [GradientProjectionPlugin(0.9)]}, r"threshold was 0\.5"),
        (L2P, lambda: {"optimizer": torch.optim.SGD}, "optimizer was 'Adam'"),
    ],
)
def test_a_checkpoint_that_does_not_belong_changes_nothing(method, changes, message, tmp_path):
    saved = make(method, plugins=[GradientProjectionPlugin()])
    saved.train(colour_benchmark().train_stream[0])
    saved.save(tmp_path)
    other = make(method, **{"plugins": [GradientProjectionPlugin()]} | changes())
    before, random_state = weights_of(other.model), torch.get_rng_state()
    with pytest.raises(ValueError, match=message):
        other.load(tmp_path)
    assert same_weights(before, weights_of(other.model))
    assert torch.equal(random_state, torch.get_rng_state())
    assert (other.clock.train_iterations, other.classes.history) == (0, [])


def test_training_settings_may_change_when_named(tmp_path):
    make(L2P).save(tmp_path)
    other = make(L2P, lr=0.5, precision="bf16")
    other.load(tmp_path, allow=["lr", "precision"])
    assert other.optimizer.param_groups[0]["lr"] == 0.5
    with pytest.raises(ValueError, match="allow cannot take"):
        other.load(tmp_path, allow=["scenario"])


def test_state_that_cannot_be_saved_is_not_lost_in_silence(tmp_path):
    with pytest.warns(UserWarning, match="LwFPlugin is not saved"):
        make(L2P, plugins=[LwFPlugin(), Hooks(after_update=print)]).save(tmp_path)
    with pytest.raises(ValueError, match="lacks the state of LwFPlugin,"):
        make(L2P).load(tmp_path)
    make(L2P).load(tmp_path, allow=["LwFPlugin"])
    hooks = Hooks(after_training_exp=lambda strategy: strategy.save(tmp_path))
    with pytest.raises(RuntimeError, match="part-way"):
        make(L2P, plugins=[hooks]).train(colour_benchmark().train_stream[0])


class Scale(SupervisedPlugin):
    """A user's plugin, which trains a parameter of its own in a group of its own."""

    def __init__(self):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(6))

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass

    def before_training(self, strategy, **kwargs):
        if len(strategy.optimizer.param_groups) == 1:
            strategy.optimizer.add_param_group({"params": [self.scale], "lr": 0.1})

    def after_forward(self, strategy, **kwargs):
        strategy.mb_output = strategy.mb_output * self.scale


@pytest.mark.parametrize("early", [False, True])
@pytest.mark.parametrize("online", [False, True])
def test_a_users_parameter_group_goes_on(early, online, tmp_path):
    def build():
        strategy = make(SinglePrompt, plugins=[Scale(), PromptContrastPlugin()], train_mb_size=4)
        if early:
            strategy.plugins[0].before_training(strategy)
        return strategy

    benchmark = gaussian_colours(epochs=0.5, batch_size=4) if online else colour_benchmark()
    parts = [benchmark.train_stream[i : i + 1] for i in range(3)]
    resumed = assert_resumes(build, parts, benchmark.test_stream, tmp_path)
    resumed.load(tmp_path)
    assert resumed.optimizer.param_groups[1]["params"][0] is resumed.plugins[0].scale
    assert (resumed.plugins[0].scale != 1).all()


def test_a_setting_that_the_user_names_is_not_taken_from_the_checkpoint(tmp_path):
    plugins = [GradientProjectionPlugin(protect_values=True)]
    make(DualPrompt, keys="learned", plugins=plugins).save(tmp_path)
    plugin = GradientProjectionPlugin()
    with pytest.raises(ValueError, match="keys was 'learned' and is now 'solved'"):
        make(DualPrompt, keys="solved", plugins=[plugin]).load(tmp_path)
    assert not plugin.options.protect_values
    with pytest.raises(ValueError, match="protect_values was True and is now False"):
        make(DualPrompt, plugins=[GradientProjectionPlugin(protect_values=False)]).load(tmp_path)


@pytest.mark.parametrize("method", METHODS)
def test_new_classes_next_month(method, tmp_path):
    small, large = ({L2P: {"pool_size": size}}.get(method, {}) for size in (10, 14))
    first = make(method, num_classes=4, plugins=all_plugins(), **small)
    first.train(colour_benchmark(2, 4).train_stream)
    first.save(tmp_path)
    grown = make(method, num_classes=8, plugins=all_plugins(), **large)
    grown.load(tmp_path)
    for name, old in first.model.state_dict().items():
        new = grown.model.state_dict()[name]
        assert torch.equal(new[: len(old)] if old.ndim else new, old)
    x, labels = colour_images(8, seed=1)
    later = [labelled(x[labels >= 4], labels[labels >= 4])] * 2
    benchmark = nc_benchmark(*later, 2, task_labels=False, shuffle=False)
    for number, experience in enumerate(benchmark.train_stream):
        grown.train(experience)
        # The new benchmark's experience 0 is not the old one's.
        assert (FORGETTING in grown.eval(benchmark.test_stream)) == (number == 1)
    assert ACCURACY not in grown.eval(colour_benchmark(2, 4).test_stream)
    x, labels = colour_images(8, seed=2)
    assert (grown.model(x).argmax(dim=1) == labels).float().mean() > 0.7


def test_labels_that_change_their_meaning_are_refused():
    digits = load_images("digits", train_per_class=1, test_per_class=1).first_classes(2)
    strategy = make(SinglePrompt)
    strategy.train(split_benchmark(digits.after(["cat", "dog"]), 1).train_stream)
    assert strategy.class_names == ["cat", "dog", "0", "1"]
    with pytest.raises(ValueError, match="Label 0 was 'cat' until now, but is '0'"):
        strategy.train(split_benchmark(digits, 1).train_stream)


def test_random_transforms_give_the_same_result_with_any_workers():
    def noisy(image):
        return image.roll(int(torch.randint(16, ())), dims=-1)

    outcomes = []
    for options in ({}, {"num_workers": 2, "persistent_workers": True}):
        torch.manual_seed(0)
        strategy = make(SinglePrompt, train_epochs=2)
        strategy.train(colour_benchmark(train_transform=noisy).train_stream[0], **options)
        outcomes.append(weights_of(strategy.model))
    assert same_weights(*outcomes)


@pytest.mark.cuda
@pytest.mark.parametrize("method", METHODS)
def test_a_cuda_run_resumes_and_loads_on_the_cpu(method, tmp_path):
    def build(device="cuda"):
        return make(method, device=device, plugins=all_plugins(), optimizer=torch.optim.SGD)

    benchmark = colour_benchmark()
    assert_resumes(build, list(benchmark.train_stream), benchmark.test_stream, tmp_path, False)
    build("cpu").load(tmp_path)


def test_weights_that_were_stored_rounded_are_named_as_a_cause(tmp_path):
    vit = tiny_vit()
    make(L2P, backbone=vit).save(tmp_path)
    with pytest.raises(ValueError, match="precision that its weights were stored in"):
        make(L2P, backbone=vit.bfloat16()).load(tmp_path)
