"""Learning to Prompt: tokens from a pool join the image's, and the head reads their outputs."""

from collections.abc import Collection, Iterator, Sequence

from torch import Tensor

from avl_prompts.backbones.vit import FrozenViT
from avl_prompts.methods.l2p import L2POptions
from avl_prompts.models.blocks import PromptPool
from avl_prompts.models.prompt_model import PromptModel
from avl_prompts.models.protocol import Prompt


class L2PModel(PromptModel):
    options: L2POptions
    uses_query = True
    counters = ("pool.uses",)
    growing = (*PromptModel.growing, "pool.")

    def __init__(self, backbone: FrozenViT, num_classes: int, options: L2POptions) -> None:
        super().__init__(backbone, num_classes, options)
        sizes = options.pool_size, options.top_k, options.prompt_length
        self.pool = PromptPool(backbone.width, *sizes, options.diversify)

    @property
    def trains_on_fixed_queries(self) -> bool:
        return self.options.query_per == "task"

    def features(
        self, x: Tensor, experience: Tensor | None = None, layers: Sequence[int] = ()
    ) -> Tensor:
        tokens, queries = self.backbone.embed_and_query(x)
        prompts, _ = self.pool(queries)
        return self.backbone.pool_prompts(tokens, prompts, layers)

    def selection(self, x: Tensor) -> Tensor:
        """Whether each image picks each prompt of the pool."""
        return self.pool.selection(self.backbone.embed_and_query(x)[1])

    def training_features(self, x: Tensor) -> tuple[Tensor, Tensor]:
        tokens, queries = self.backbone.embed_and_query(x)
        prompts, distances = self.pool(queries, learning=True)
        key_loss = self.options.key_loss_weight * distances.mean()
        return self.backbone.pool_prompts(tokens, prompts), key_loss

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
