"""Learning to Prompt: tokens from a pool join the image's, and the head reads their outputs."""

from collections.abc import Collection, Iterator

from torch import Tensor

from avl_prompts.backbones.vit import FrozenViT
from avl_prompts.checks import check_non_negative
from avl_prompts.models.base import PromptModel
from avl_prompts.models.pool import PromptPool
from avl_prompts.protocol import Prompt


class L2PModel(PromptModel):
    uses_query = True
    growing = (*PromptModel.growing, "pool.")

    def __init__(
        self,
        backbone: FrozenViT,
        num_classes: int,
        *,
        pool_size: int,
        top_k: int,
        prompt_length: int,
        key_loss_weight: float,
        diversify: bool,
    ) -> None:
        super().__init__(backbone, num_classes)
        check_non_negative(key_loss_weight=key_loss_weight)
        self.settings = {
            "pool_size": pool_size,
            "top_k": top_k,
            "prompt_length": prompt_length,
            "key_loss_weight": key_loss_weight,
            "diversify": diversify,
        }
        self.key_loss_weight = key_loss_weight
        self.needs_boundaries = "L2P with diversify=True" if diversify else None
        self.pool = PromptPool(backbone.width, pool_size, top_k, prompt_length, diversify)

    def features(self, x: Tensor, experience: Tensor | None = None) -> Tensor:
        tokens, queries = self.backbone.embed_and_query(x)
        prompts, _ = self.pool(queries)
        return self.backbone.pool_prompts(tokens, prompts)

    def selection(self, x: Tensor) -> Tensor:
        """Whether each image picks each prompt of the pool."""
        return self.pool.selection(self.backbone.embed_and_query(x)[1])

    def training_features(self, x: Tensor) -> tuple[Tensor, Tensor]:
        tokens, queries = self.backbone.embed_and_query(x)
        prompts, distances = self.pool(queries, learning=True)
        return self.backbone.pool_prompts(tokens, prompts), self.key_loss_weight * distances.mean()

    def begin_experience(self, classes: Collection[int] = ()) -> None:
        self.pool.begin_experience()

    def prompt_parameters(self) -> Iterator[Prompt]:
        yield Prompt("pool.prompts", self.pool.prompts, "tokens")
        yield Prompt("pool.keys", self.pool.keys, "pool_keys")

    def prompt_activations(self, x: Tensor) -> Iterator[tuple[str, Tensor]]:
        tokens, queries = self.backbone.embed_and_query(x)
        yield "pool.prompts", self.backbone.patches(tokens)
        yield "pool.prompts", self.pool(queries)[0]
        yield "pool.keys", queries
