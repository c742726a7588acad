"""A trained model as one graph, from uint8 images to logits and probabilities."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from avl_prompts.deploy.classifier import Classifier
from avl_prompts.heads.solved import SolvedHead
from avl_prompts.heads.text import TextHead


class _Inference(nn.Module):
    """The model is no submodule, so that the graph holds only the tensors that inference reads."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        model = classifier.model
        self.from_pixels, self.features = model.backbone.preprocess.from_pixels, model.features
        self.experiences = classifier.experiences
        self.calibration, self.seen = classifier.calibration, classifier.seen
        self.scores = _fixed(model.head)

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        x = self.from_pixels(images.float())
        scores = self.scores(self.features(x, *self.experiences(x)))
        return scores.masked_fill(~self.seen, -torch.inf), self.calibration(scores, self.seen)


def sample_images(classifier: Classifier, count: int) -> Tensor:
    """Noise in the shape of the training images, which `load_model`'s model takes unchanged."""
    preprocess = classifier.model.backbone.preprocess
    shape = count, len(preprocess.mean), *classifier.fitting_shape(preprocess.size)
    generator = torch.Generator().manual_seed(count)
    return torch.randint(256, shape, dtype=torch.uint8, generator=generator)


def trace(classifier: Classifier) -> ExportedProgram:
    """For any batch size."""
    module, images = _Inference(classifier).eval(), sample_images(classifier, 2)
    export = partial(torch.export.export, module, (images,), dynamic_shapes=[{0: Dim.DYNAMIC}])
    try:
        try:
            program = export(strict=False)
        except torch._dynamo.exc.UserError:  # The slower tracer can follow a batch's `len`.
            program = export(strict=True)
    except Exception as error:  # Each stage of tracing has errors of its own.
        raise ValueError(
            f"torch.export cannot trace {type(classifier.model).__name__} for any batch size. Its "
            "inference must not branch on tensors' values, or loop over the images. "
            f"torch says: {(str(error).strip() or repr(error)).splitlines()[0]}"
        ) from error
    for node in program.graph.nodes:  # They would name this machine's folders.
        node.meta.pop("stack_trace", None)
    return program


def _fixed(head: Any) -> Callable[[Tensor], Tensor]:
    """What the head computes, with its solution or its texts as constants in fp32."""
    if isinstance(head, SolvedHead) and not (statistics := head.statistics).is_empty:
        affine = (statistics.to_reference @ statistics.projection.double()).float()
        weight, bias = affine[:-1].T.contiguous(), affine[-1].clone()
        solution: Any = statistics.weight
        return lambda features: F.linear(features, weight, bias).relu() @ solution
    head = head.trained if isinstance(head, SolvedHead) else head
    if isinstance(head, TextHead):
        return partial(head.tower.logits, text_features=head.texts())
    return head.forward
