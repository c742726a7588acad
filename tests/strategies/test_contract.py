"""The contract, on every registered method and on the guide's own."""

from functools import partial
from pathlib import Path

import pytest
import torch
from avalanche.training.templates import SupervisedTemplate
from helpers import METHODS, Hooks, colour_benchmark, images_of, make, weights_of
from torch.testing import assert_close

from avl_prompts import DualPrompt, GradientProjectionPlugin
from avl_prompts.config import registry
from avl_prompts.testing import MethodContract

OWN = f"{Path(__file__).parents[2]}/strategies/own_method.py:MyMethod"
# Random towers have more to learn.
CLIP = {"optimizer": partial(torch.optim.Adam, fused=True), "image_lr_scale": 1}
KEYWORDS = {"clip": CLIP, "clip-pgp": CLIP, "dualprompt": {"num_experts": 1}}
# They differ from their base in one plugin, with which dualprompt-pgp takes the whole contract.
VARIANTS = [name for name in registry.METHODS if name.endswith("-pgp") and name != "dualprompt-pgp"]
NOT_FOR_VARIANTS = [name for name in dir(MethodContract) if name.startswith("test_")]
NOT_FOR_VARIANTS.remove("test_learns_each_task_with_fp32_prompts_on_an_unchanged_backbone")
NOT_FOR_VARIANTS.remove("test_a_checkpoint_goes_on_exactly_and_predicts_alike")

for name, method in {**{name: name for name in registry.METHODS}, "own": OWN}.items():
    members = {"method": method, "keywords": KEYWORDS.get(name, {})}
    members["idle_plugins"] = ("ewc", "online ewc") if name == "inflora" else ()
    members["depth"] = 5 if name.startswith(("l2p", "dual", "single", "contr", "coda")) else 3
    if name in VARIANTS:
        members |= dict.fromkeys(NOT_FOR_VARIANTS)
    globals()[f"Test_{name}"] = type(f"Test_{name}", (MethodContract,), members)


@pytest.mark.parametrize("method", METHODS)
def test_every_weight_in_use_trains_and_evaluation_is_the_models(method):
    outputs = []
    hooks = Hooks(after_eval_iteration=lambda s: outputs.append(s.mb_output))
    strategy = make(method, plugins=[GradientProjectionPlugin(), hooks], precision="bf16")
    benchmark, model = colour_benchmark(), strategy.model
    start = weights_of(model)
    strategy.train(benchmark.train_stream)
    assert isinstance(strategy, SupervisedTemplate)
    for name, weight in weights_of(model).items():
        unused_expert = name.startswith("experts") and int(name.split(".")[1]) >= 3
        assert torch.equal(weight, start[name]) == unused_expert, name
    moments = [state["exp_avg"] for state in strategy.optimizer.state.values()]
    assert {moment.dtype for moment in moments} == {torch.float32}
    strategy.eval(benchmark.test_stream[1])
    x = images_of(benchmark.test_stream[1])
    assert_close(outputs[0], model(x))
    assert_close(outputs[0], model.head(model.head_input(x)))


def test_the_contract_catches_a_model_that_mixes_a_batch_or_loses_state(tmp_path):
    class Mixing(DualPrompt.Model):
        def features(self, x, experience=None):
            features = super().features(x, experience)
            return features - 0.1 * features.mean(dim=0)

    class Forgetful(DualPrompt.Model):
        scale = 1

        def begin_experience(self, classes=()):
            super().begin_experience(classes)
            self.scale += 1

        def features(self, x, experience=None):
            return self.scale * super().features(x, experience)

    def contract(model):
        method = type("Faulty", (DualPrompt,), {"Model": model})
        return type("Contract", (MethodContract,), {"method": method, "depth": 5})()

    with pytest.raises(AssertionError, match="not close"):
        contract(Mixing).test_logits_are_the_same_alone_and_in_any_batch()
    with pytest.raises(AssertionError, match="not close"):
        contract(Forgetful).test_a_checkpoint_goes_on_exactly_and_predicts_alike(tmp_path)
