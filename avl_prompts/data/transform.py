"""Prepare uint8 images for a timm model that is trained outside this library."""

from timm.data import resolve_model_data_config
from torch import Tensor, nn

from avl_prompts.backbones.preprocess import Preprocess


class TimmTransform:
    """Resizes and normalises one uint8 image as a timm model's weights expect.

    Pass it as the `transform` of `split_benchmark` to train one of Avalanche's own strategies. This
    library's strategies do not need it.

    Args:
        model: The timm model.
        image_size: The side to resize to. By default it is the size that the model was built for.
    """

    def __init__(self, model: nn.Module, image_size: int | None = None) -> None:
        config = resolve_model_data_config(model)
        size = getattr(getattr(model, "patch_embed", None), "img_size", None)
        height, width = (image_size,) * 2 if image_size else size or config["input_size"][1:]
        self.preprocess = Preprocess((height, width), config["mean"], config["std"])

    def __call__(self, image: Tensor) -> Tensor:
        return self.preprocess(image[None])[0]
