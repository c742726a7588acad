import pickle

import pytest
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.core import SupervisedPlugin
from avalanche.training.plugins import LwFPlugin
from helpers import (
    METHODS,
    Hooks,
    colour_benchmark,
    colour_images,
    make,
    same_weights,
    tiny_vit,
    weights_of,
)
from torch import nn
from torch.utils.data import TensorDataset

from avl_prompts import (
    L2P,
    DualPrompt,
    GradientProjectionPlugin,
    SinglePrompt,
    baselines,
    load_images,
    run,
    split_benchmark,
)


def stream_of(*parts):
    data = [AvalancheDataset([TensorDataset(x, y)]) for x, y in parts]
    return benchmark_from_datasets(train=data).train_stream


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        (L2P, {"pixel_mean": 127.5}, r"pixel_mean must be numbers for pixels in \[0, 1\]"),
        (L2P, {"pixel_std": (1, 0, 1)}, "pixel_std must be numbers"),
        (L2P, {"pixel_std": (1, 1)}, "one for each of 3 channels"),
        (L2P, {"top_k": 11}, r"top_k \(11\) cannot exceed pool_size \(10\)"),
        (L2P, {"prompt_length": 0}, "prompt_length"),
        (L2P, {"key_loss_weight": -1}, "key_loss_weight"),
        (DualPrompt, {"expert_layers": (2, 5)}, "Layer index 5 is beyond the backbone"),
        (DualPrompt, {"general_layers": (-1,)}, "Layer index -1"),
        (DualPrompt, {"expert_layers": (1, 2)}, r"Layers \[1\] are in both"),
        (SinglePrompt, {"layers": (0, 7), "lengths": 3}, "Layer index 7"),
        (SinglePrompt, {"layers": (0, 1)}, "one length each"),
        (SinglePrompt, {"backbone": "no_such_vit"}, "Unknown backbone 'no_such_vit'"),
        (SinglePrompt, {"device": "cuda:99"}, "CUDA device"),
        (SinglePrompt, {"device": "gpu"}, "Unknown device"),
        (SinglePrompt, {"precision": "fp8"}, "precision must be one of"),
        (SinglePrompt, {"scenario": "domain"}, "scenario must be one of"),
        (SinglePrompt, {"num_classes": 0}, "num_classes"),
        (SinglePrompt, {"train_epochs": 0}, "train_epochs"),
        (SinglePrompt, {"lr": 0}, "lr"),
        (SinglePrompt, {"optimizer": 0.9}, "must build an optimizer"),
        (SinglePrompt, {"optimizer": "lion"}, "optimizer must be one of"),
        (SinglePrompt, {"train_epoch": 1}, "train_epoch"),
    ],
)
def test_bad_settings_are_named(method, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make(method, **options)


X, Y = colour_images(classes=2)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ((X, Y + 5), r"Experience 1 has the labels \[6\], but num_classes=6"),
        ((X, Y - 1), r"labels \[-1\]"),
        ((X, Y + 0.5), "whole numbers"),
        ((X, torch.eye(2)[Y]), "whole numbers"),
        ((X[:0], Y[:0]), "Experience 1 is empty"),
    ],
)
def test_a_bad_experience_is_refused_before_any_training(bad, message):
    strategy, stream = make(DualPrompt), stream_of((X, Y), bad)
    before = weights_of(strategy.model)
    for call in (strategy.train, strategy.eval):
        with pytest.raises(ValueError, match=message):
            call(stream)
    assert same_weights(weights_of(strategy.model), before)
    strategy.train(stream[0])
    assert strategy.model.experts_used == len(strategy.classes.history) == 1


@pytest.mark.parametrize(
    ("stream", "message"),
    [
        (lambda: stream_of((X, Y)), "needs task labels"),
        (lambda: colour_benchmark().train_stream, "needs a new task label"),
        (
            lambda: (
                colour_benchmark(
                    task_labels=True, class_ids_from_zero_in_each_exp=True
                ).train_stream
            ),
            "Label 0 belongs to both task 0 and task 1",
        ),
    ],
)
def test_the_task_scenario_refuses_streams_that_it_would_get_wrong(stream, message):
    strategy = make(SinglePrompt, scenario="task")
    with pytest.raises(ValueError, match=message):
        strategy.train(stream())
    assert strategy.clock.train_iterations == 0


def test_keywords_must_be_known_to_the_strategy_or_a_plugin():
    class Labelled(SupervisedPlugin):
        def before_training(self, strategy, tag=None, **kwargs):
            self.tag = tag

    plugin, experience = Labelled(), colour_benchmark().train_stream[0]
    strategy = make(SinglePrompt, plugins=[plugin])
    with pytest.raises(TypeError, match="num_worker'"):
        strategy.train(experience, num_worker=2)
    strategy.train(experience, tag="first")
    assert plugin.tag == "first"


def test_dropping_the_only_minibatch_is_refused():
    with pytest.raises(ValueError, match="does not fill one minibatch"):
        make(SinglePrompt, train_mb_size=99).train(stream_of((X, Y)), drop_last=True)


@pytest.mark.parametrize("method", METHODS)
def test_a_non_finite_loss_stops_the_run_and_reaches_no_state(method):
    x = torch.randn(16, 3, 16, 16)
    broken = x.clone()
    broken[3, 0, 0, 0] = torch.nan
    stream, epochs, plugin = stream_of((x, Y), (broken, Y + 2)), [], GradientProjectionPlugin()

    def assert_finite(strategy):
        moments = [t for state in strategy.optimizer.state.values() for t in state.values()]
        assert all(t.isfinite().all() for t in [*strategy.model.parameters(), *moments])

    hooks = Hooks(after_training_iteration=assert_finite, after_training_epoch=epochs.append)
    strategy = make(method, plugins=[plugin, hooks])
    strategy.train(stream[0])
    bases = {name: subspace.basis.clone() for name, subspace in plugin.subspaces.items()}
    with pytest.raises(FloatingPointError, match="non-finite loss"):
        strategy.train(stream[1])
    assert len(epochs) == 1
    assert same_weights({name: s.basis for name, s in plugin.subspaces.items()}, bases)
    with pytest.raises(FloatingPointError, match="non-finite loss"):
        strategy.eval(stream[1])


class LoRA(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.down = layer, nn.Linear(layer.in_features, 2, bias=False)
        self.up = nn.Linear(2, layer.out_features, bias=False)

    def forward(self, x):
        return self.layer(x) + self.up(self.down(x))


def with_lora(freeze):
    vit = tiny_vit().requires_grad_(not freeze)
    vit.blocks[1].attn.qkv = LoRA(vit.blocks[1].attn.qkv)
    return vit


@pytest.mark.parametrize("freeze", [False, True])
def test_a_backbone_with_layers_to_train_is_not_frozen_in_silence(freeze):
    with pytest.raises(ValueError, match=r"would not train blocks\.1\.attn\.qkv\."):
        make(L2P, backbone=with_lora(freeze))
    vit, x = with_lora(freeze).requires_grad_(False), torch.randn(2, 3, 16, 16)
    backbone = make(L2P, backbone=vit).model.backbone
    expected = vit.forward_head(vit.forward_features(x), pre_logits=True)
    torch.testing.assert_close(backbone(backbone.embed(x)), expected)


def test_a_baseline_trains_only_what_the_user_left_trainable():
    strategy = make(baselines.Naive, backbone=with_lora(True), image_size=32)
    before = weights_of(strategy.model.backbone.vit)
    strategy.train(colour_benchmark().train_stream[0])
    after = weights_of(strategy.model.backbone.vit)
    moved = {name for name in before if not torch.equal(before[name], after[name])}
    assert moved == {"blocks.1.attn.qkv.down.weight", "blocks.1.attn.qkv.up.weight"}


def test_a_dataset_of_another_library_gets_a_remedy(tmp_path):
    class DatasetDict(dict):
        pass

    data = DatasetDict(train=[{"image": torch.zeros(3, 16, 16), "label": 0}])
    for call in (load_images, make(L2P).train, make(L2P).eval, lambda d: split_benchmark(d, 2)):
        with pytest.raises(TypeError, match="For a DatasetDict, save its images"):
            call(data)
    with pytest.raises(TypeError, match="For a DatasetDict"):
        run("best", data=data, out=tmp_path)


class MyLwF(LwFPlugin):
    pass


def test_an_adapted_subclass_of_avalanches_plugin_is_pickled_as_it_is():
    make(L2P, plugins=[plugin := MyLwF(alpha=3)])
    again = pickle.loads(pickle.dumps(plugin))
    assert (type(again), again.lwf.alpha) == (type(plugin), 3)
    assert isinstance(again, MyLwF)


def test_floats_in_the_range_of_pixels_are_augmented_for_a_model_that_takes_that_range():
    x, y = colour_images()

    def learned(images):
        torch.manual_seed(0)
        strategy = make(SinglePrompt, pixel_mean=0, pixel_std=1)
        strategy.train(stream_of((images, y)))
        return weights_of(strategy.model)

    assert same_weights(learned(x / 255), learned(x))


def test_an_evaluation_stops_on_an_infinite_loss_although_the_best_logit_is_finite():
    strategy, first = make(SinglePrompt), torch.tensor([0])
    strategy.model.head.register_forward_hook(lambda _, x, y: y.index_fill(1, first, -torch.inf))
    with pytest.raises(FloatingPointError, match="non-finite"):
        strategy.eval(colour_benchmark().test_stream[0])
