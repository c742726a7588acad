"""What every method must do."""

from collections.abc import Mapping
from functools import cache, reduce
from pathlib import Path
from typing import Any, ClassVar

import pytest
import torch
from avalanche.core import SupervisedPlugin
from avalanche.training.plugins import BiCPlugin, EWCPlugin, LwFPlugin, ReplayPlugin
from torch import Tensor
from torch.testing import assert_close

from avl_prompts.config.method import PLUGINS, imported
from avl_prompts.config.registry import find_method
from avl_prompts.deploy.loading import load_model
from avl_prompts.models.probing import evaluating
from avl_prompts.models.tuned import TunedModel
from avl_prompts.testing.recording import RecordedOperations
from avl_prompts.testing.samples import (
    COLOURS,
    colour_benchmark,
    colour_images,
    tiny_clip,
    tiny_vit,
)

_AVALANCHE_PLUGINS = {
    "replay": lambda: ReplayPlugin(mem_size=8),
    "lwf": lambda: LwFPlugin(alpha=100),
    "ewc": lambda: EWCPlugin(1e4),
    "online ewc": lambda: EWCPlugin(1e4, mode="online", decay_factor=0.9),
}


class MethodContract:
    """The pytest tests that every method should pass, for you to run on your own method.

    Derive a class whose name begins with `Test`, and set its `method`. The tests check that the
    method learns, that a prediction does not depend on its batch, that a seed fixes the result,
    that a checkpoint resumes exactly, that a replayed step is right, and that plugins take effect.
    They train on three tasks of two colours each, with a random backbone of width 32.
    """

    method: ClassVar[str | type]
    """The strategy's class, its registered name, or "FILE.py:CLASS"."""
    keywords: ClassVar[Mapping[str, Any]] = {}
    """Keywords for the strategy, such as smaller sizes. They override those of the tests."""
    depth: ClassVar[int] = 12
    """The number of layers of the backbone."""
    idle_plugins: ClassVar[tuple[str, ...]] = ()
    """The plugins that must have no effect, such as "ewc" if all earlier parameters are frozen."""
    _alone: ClassVar[Tensor]

    def backbone(self) -> Any:
        return _backbone(find_method(self.method).options.USES_CLIP, self.depth)

    def build(self, *plugins: Any, **keywords: Any) -> Any:
        """The strategy, with the random generator at a fixed state."""
        method = find_method(self.method)
        usual: dict[str, Any] = {"num_classes": 6}
        if method.options.TAKES_CLASS_NAMES:
            usual = {"class_names": COLOURS[:6]}
        usual |= {"train_epochs": 1, "train_mb_size": 8, "evaluator": None, "device": "cpu"}
        usual |= {"precision": "fp32", "backbone": self.backbone()}
        if "min_first_task" in method.options.specs():
            usual["min_first_task"] = 0  # The tasks here are tiny.
        own = [name for name in method.default_plugins if not any(_is(p, name) for p in plugins)]
        torch.manual_seed(3)
        all_plugins = [*map(_plugin, own), *plugins]
        return imported(method.strategy)(
            plugins=all_plugins, **usual | keywords | dict(self.keywords)
        )

    def prompt_method(self) -> None:
        """Skips a test that is not for baselines, or for a method that takes no steps."""
        method = find_method(self.method)
        if method.is_baseline or not method.options.TAKES_STEPS:
            pytest.skip("not for this kind of method")

    @pytest.mark.parametrize("precision", ["fp32", "bf16"])
    def test_learns_each_task_with_fp32_prompts_on_an_unchanged_backbone(
        self, precision: str
    ) -> None:
        self.prompt_method()
        strategy = self.build(scenario="task", precision=precision, train_epochs=5, lr=0.01)
        benchmark, model = colour_benchmark(task_labels=True), strategy.model
        frozen, start = [weight.clone() for weight in model.backbone.buffers()], _weights(model)
        strategy.train(benchmark.train_stream)
        assert strategy.eval(benchmark.test_stream)["Average_Accuracy/eval_phase/test_stream"] > 0.9
        assert all(map(torch.equal, frozen, model.backbone.buffers()))
        assert isinstance(model, TunedModel) or not any(
            m.training for m in model.backbone.modules()
        )
        assert {weight.dtype for weight in model.parameters()} == {torch.float32}
        prompts = [name for name in start if not name.startswith("head.")]
        moved = [not torch.equal(start[name], model.get_parameter(name)) for name in prompts]
        assert any(moved) or not prompts, "Training changed nothing but the head"

    def test_logits_are_the_same_alone_and_in_any_batch(self) -> None:
        strategy = self.build()
        strategy.train(colour_benchmark().train_stream)
        model, (x, _) = strategy.model, colour_images(per_class=2, seed=2)
        alone = torch.cat([_logits(strategy, image[None]) for image in x])
        assert alone.std(dim=0).min() > 1e-2
        for training_mode in (False,) if find_method(self.method).is_baseline else (False, True):
            for size in (2, 5, 12):
                order = torch.randperm(12)[:size]
                assert_close(model.train(training_mode)(x[order]), alone[order], atol=1e-4, rtol=0)

    def test_a_seed_fixes_the_result_whatever_is_evaluated(self) -> None:
        outcomes = []
        for eval_every in (-1, 1):
            strategy, benchmark = (
                self.build(train_epochs=2, eval_every=eval_every),
                colour_benchmark(),
            )
            strategy.train(benchmark.train_stream[:2], eval_streams=[benchmark.test_stream[:1]])
            outcomes.append(_weights(strategy.model))
        assert_close(*outcomes, atol=0, rtol=0)

    def test_class_incremental_results_ignore_task_labels(self) -> None:
        outputs: list[Tensor] = []
        for task_labels in (False, True):
            strategy = self.build(
                _Hook("after_eval_iteration", lambda s: outputs.append(s.mb_output))
            )
            benchmark = colour_benchmark(task_labels=task_labels)
            strategy.train(benchmark.train_stream)
            strategy.eval(benchmark.test_stream[1])
        assert torch.equal(*outputs)

    def test_no_evaluator_is_silent(self, capfd: Any, recwarn: Any) -> None:
        benchmark = colour_benchmark()
        recwarn.clear()
        strategy = self.build()
        strategy.train(benchmark.train_stream[0])
        strategy.eval(benchmark.test_stream[0])
        assert capfd.readouterr() == ("", "")
        assert [str(warning.message) for warning in recwarn] == []

    def test_a_checkpoint_goes_on_exactly_and_predicts_alike(self, tmp_path: Path) -> None:
        stream, (x, _) = colour_benchmark().train_stream, colour_images(per_class=2, seed=2)
        whole = self.build()
        whole.train(stream[:2])
        whole.save(tmp_path)
        model = load_model(tmp_path, method=self.method, backbone=self.backbone())
        assert_close(model(x)[:, :4], _predictions(whole, x)[:, :4], atol=1e-4, rtol=0)
        if whole.options.TAKES_WHOLE_STREAM:
            return
        whole.train(stream[2])
        resumed = self.build()
        resumed.load(tmp_path)
        resumed.train(stream[2])
        assert torch.equal(_predictions(resumed, x), _predictions(whole, x))

    def test_a_replayed_step_gives_the_same_weights(self) -> None:
        """For a class that declares `replayable = True`, and for this library's own."""
        self.prompt_method()
        method, outcomes, graphs = find_method(self.method), [], RecordedOperations()
        if not (method.is_ours or vars(method.strategy).get("replayable")):
            pytest.skip("it is not declared replayable")
        for replays in (False, True):
            strategy = self.build(cuda_graph=True, train_epochs=2, train_mb_size=4)
            strategy.step_replay.graphs = (lambda: graphs) if replays else None
            strategy.train(colour_benchmark().train_stream)
            outcomes.append(strategy.model.state_dict())
        assert graphs.replays > graphs.recordings, "It was not replayed, and the log says why"
        assert_close(*outcomes, atol=0, rtol=0, msg="A Python value changes between its steps")

    @pytest.mark.parametrize("name", [*PLUGINS, *_AVALANCHE_PLUGINS])
    def test_a_plugin_takes_effect_on_later_tasks(self, name: str) -> None:
        self.prompt_method()
        method = find_method(self.method)
        idle = method.options.TRAINS_FIRST_TASK_ONLY
        if idle or name in (*method.default_plugins, *method.options.USELESS_PLUGINS):
            pytest.skip("it is part of the method, or has nothing to act on")
        if {"statistics", "alignment"} <= {name, *method.default_plugins}:
            pytest.skip("the method has another plugin that fits its head")
        if "_alone" not in vars(type(self)):  # It is the same for each plugin.
            type(self)._alone = self._losses_and_logits()
        alone, beside = self._alone, self._losses_and_logits(_plugin(name))
        assert beside.isfinite().all()
        assert torch.equal(alone[:2], beside[:2])  # The first task's two steps.
        change = (alone - beside[: len(alone)]).abs().max()
        assert change == 0 if name in self.idle_plugins else change > 1e-3

    def test_avalanches_plugins_copy_no_backbone(self) -> None:
        self.prompt_method()
        ewc, lwf = EWCPlugin(1.0), LwFPlugin()
        strategy = self.build(ewc, lwf)
        if isinstance(strategy.model, TunedModel):
            pytest.skip("its backbone trains")
        strategy.train(colour_benchmark().train_stream[0])
        assert not [name for name in ewc.saved_params[0] if "backbone" in name]
        copied, own = lwf.lwf.prev_model.backbone.buffers(), strategy.model.backbone.buffers()
        assert [weight.data_ptr() for weight in copied] == [weight.data_ptr() for weight in own]

    def _losses_and_logits(self, *plugins: Any) -> Tensor:
        losses: list[float] = []
        hook = _Hook("after_backward", lambda strategy: losses.append(strategy.loss.item()))
        strategy = self.build(*plugins, hook, augment=None, lr=0.05)
        strategy.train(colour_benchmark().train_stream, shuffle=False)
        x, _ = colour_images(per_class=2, seed=2)
        return torch.cat([torch.tensor(losses), _logits(strategy, x).flatten()])


@cache
def _backbone(is_clip: bool, depth: int) -> Any:
    """A strategy copies it."""
    return tiny_clip(layers=depth) if is_clip else tiny_vit(depth=depth)


class _Hook(SupervisedPlugin):
    def __init__(self, callback: str, action: Any) -> None:
        super().__init__()
        setattr(self, callback, lambda strategy, **kwargs: action(strategy))


def _plugin(name: str) -> Any:
    if name in _AVALANCHE_PLUGINS:
        return _AVALANCHE_PLUGINS[name]()
    return imported(PLUGINS[name][1])(*([32] if name == "statistics" else []))


def _is(plugin: Any, name: str) -> bool:
    return isinstance(plugin, imported(PLUGINS[name][1]))


def _weights(model: torch.nn.Module) -> dict[str, Tensor]:
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def _logits(strategy: Any, x: Tensor) -> Tensor:
    with evaluating(strategy.model):
        return strategy.model(x)


def _predictions(strategy: Any, x: Tensor) -> Tensor:
    """BiC corrects the logits outside its model."""
    corrections = [plugin for plugin in strategy.plugins if isinstance(plugin, BiCPlugin)]
    return reduce(lambda logits, bic: bic.bias_forward(logits), corrections, _logits(strategy, x))
