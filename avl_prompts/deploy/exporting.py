"""Write a trained model as one file that runs without this library."""

import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram

from avl_prompts.deploy.classifier import Classifier
from avl_prompts.deploy.loading import Task, load_model
from avl_prompts.heads.base import as_head
from avl_prompts.storage.files import sole_writer, write_atomically

_ONNX_BYTES = 2**31 - 2**24  # This is protobuf's limit, less room for the graph.
_TOLERANCE = 2e-3  # This is a share of the largest output.

Runner = Callable[[Tensor], Sequence[Any]]


def export(
    folder: str | Path,
    file: str | Path,
    *,
    task: Task = None,
    overwrite: bool = False,
    method: str | type | None = None,
    backbone: str | nn.Module | None = None,
) -> dict[str, Any]:
    """Write a trained model as one `.pt2` or `.onnx` file, which runs without this library.

    The file maps a batch of uint8 images to the logits and the probabilities that `load_model`
    would give. It computes in fp32.

    Args:
        folder: A checkpoint's folder, or a run's.
        file: The file to write. Its suffix selects the format.
        task: As for `load_model`.
        overwrite: Replace the file if it exists.
        method: As for `load_model`.
        backbone: As for `load_model`.

    Returns:
        The metadata that the file holds as JSON: `class_names`, `image_shape` as channels, height
        and width, and `task`, which is None if the file ranks all classes.
    """
    file = Path(file).expanduser()
    with sole_writer(file.parent, file.name):
        _check_target(file, overwrite)
        model = load_model(folder, task=task, method=method, backbone=backbone, precision="fp32")
        facts = {
            "class_names": list(map(str, model.class_names)),
            "image_shape": list(_sample_images(model, 1).shape[1:]),
            "task": model.task,
        }
        convert = _as_onnx if file.suffix.lower() == ".onnx" else _as_pt2
        with _without_torchs_notices():
            content, run = convert(_trace(model), {k: json.dumps(v) for k, v in facts.items()})
        _check_outputs(run, model)
        write_atomically(file, content)
    return facts


def _check_target(file: Path, overwrite: bool) -> None:
    if file.suffix.lower() not in (".pt2", ".onnx") or file.is_dir():
        raise ValueError(f"{file} must be a file whose name ends in .pt2 or .onnx")
    if file.exists() and not overwrite:
        raise FileExistsError(f"{file} exists. Choose another name, or pass --overwrite.")
    if file.suffix.lower() == ".onnx" and not all(map(find_spec, ("onnx", "onnxscript"))):
        raise ValueError(
            "ONNX needs two more packages: pip install onnx 'onnxscript>=0.7.1'. A .pt2 file "
            "needs neither."
        )


class _Inference(nn.Module):
    """Maps uint8 images to logits and probabilities.

    The model is not a submodule, so that the graph holds only the tensors that inference reads.
    """

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        model = classifier.model
        self.from_pixels, self.features = model.backbone.preprocess.from_pixels, model.head_input
        self.experiences = classifier.experiences
        self.calibration, self.seen = classifier.calibration, classifier.seen
        self.scores = as_head(model.head).exported()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        x = self.from_pixels(images.float())
        scores = self.scores(self.features(x, *self.experiences(x)))
        return scores.masked_fill(~self.seen, -torch.inf), self.calibration(scores, self.seen)


def _sample_images(classifier: Classifier, count: int) -> Tensor:
    """Return noise in the shape of the training images, which the classifier takes unchanged."""
    preprocess = classifier.model.backbone.preprocess
    shape = count, len(preprocess.mean), *classifier.fitting_shape(preprocess.size)
    generator = torch.Generator().manual_seed(count)
    return torch.randint(256, shape, dtype=torch.uint8, generator=generator)


def _trace(classifier: Classifier) -> ExportedProgram:
    """Record inference as one graph that takes any batch size."""
    module, images = _Inference(classifier).eval(), _sample_images(classifier, 2)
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


def _as_pt2(program: ExportedProgram, metadata: dict[str, str]) -> tuple[bytes, Runner]:
    content = io.BytesIO()
    torch.export.save(program, content, extra_files=metadata)
    return content.getvalue(), program.module()


def _as_onnx(program: ExportedProgram, metadata: dict[str, str]) -> tuple[bytes, Runner]:
    if sum(getattr(value, "nbytes", 0) for value in program.constants.values()) > _ONNX_BYTES:
        raise ValueError("One ONNX file holds at most 2 GB, and this model is larger. Use .pt2.")
    try:
        converted: Any = torch.onnx.export(
            program,
            input_names=["images"],
            output_names=["logits", "probabilities"],
            dynamic_shapes=[{0: "batch"}],
            verbose=False,
        )
    except torch.onnx.OnnxExporterError as error:
        cause = error.__cause__ or error
        raise ValueError(f"The model has no form in ONNX, so use .pt2: {cause}") from error
    converted.model.metadata_props.update(metadata)
    content = converted.model_proto.SerializeToString()
    if find_spec("onnxruntime") is None:
        return content, program.module()
    import onnxruntime

    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda images: session.run(None, {"images": images.numpy()})


def _check_outputs(run: Runner, classifier: Classifier) -> None:
    """Compare the graph with the model.

    They can differ, because tracing assumes batches of two or more and fixes all Python values.
    """
    for count in (1, 3):
        images = _sample_images(classifier, count)
        expected = classifier(images)[:, classifier.seen]
        logits = torch.as_tensor(run(images)[0])[:, classifier.seen]
        if not (logits - expected).abs().max() <= _TOLERANCE * expected.abs().max():
            raise ValueError(
                f"The exported graph differs from the model on a batch of {count}, so nothing was "
                "written. The model's inference must be the same in every call."
            )


@contextmanager
def _without_torchs_notices() -> Iterator[None]:
    """Silence the exporter's notices about its internals. `_check_outputs` tests the result."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
