"""Remember images' queries, which no training changes."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

import torch
import xxhash
from torch import Tensor

from avl_prompts.backbones.hardware import to_device
from avl_prompts.backbones.vit import FrozenViT
from avl_prompts.data.loader import BatchLoader
from avl_prompts.view import ImageSet

if TYPE_CHECKING:
    from avl_prompts.training.template import PromptTemplate


class QueryCache:
    """The queries of whole minibatches, by their content, up to `megabytes`.

    So a remembered query is, bit for bit, the one that would be computed. The least recently
    used are dropped first.
    """

    def __init__(self, megabytes: float) -> None:
        self.limit = megabytes * 2**20
        self.size = 0
        self._queries: OrderedDict[Hashable, Tensor] = OrderedDict()
        self._backbone: Hashable = None

    def follow(self, backbone: FrozenViT) -> None:
        """Forget everything if the backbone has been moved, changed or set up differently."""
        weights = tuple((w.data_ptr(), w._version) for w in backbone.buffers())
        autocast = torch.is_autocast_enabled(backbone.preprocess.mean.device.type)
        preprocess = backbone.preprocess
        now = weights, preprocess.size, preprocess.test_crop, autocast, backbone.activation
        if now != self._backbone:
            self._backbone, self._queries, self.size = now, OrderedDict(), 0

    def key(self, images: Tensor) -> Hashable | None:
        """None for images that are already on a GPU, where hashing them would make it wait."""
        if not self.limit or images.device.type != "cpu":
            return None
        content = images.detach().contiguous().view(torch.uint8).numpy()
        return images.shape, images.dtype, xxhash.xxh3_128_digest(content.data)

    def get(self, key: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        if key not in self._queries:
            self._queries[key] = compute().clone()  # A view would keep all of its base alive.
            self.size += self._queries[key].nbytes
        self._queries.move_to_end(key)
        queries = self._queries[key]
        while self.size > self.limit:
            self.size -= self._queries.popitem(last=False)[1].nbytes
        return queries


class TaskQueries:
    """The queries of a task's unaugmented training images, computed before its first step."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._loader: BatchLoader | None = None
        self._queries = torch.empty(0)

    def of_minibatch(self, strategy: "PromptTemplate", images: Tensor) -> Tensor:
        """`images` are the current minibatch's, before the strategy has augmented them."""
        loader, backbone = strategy.dataloader, strategy.model.backbone
        if strategy.online or not isinstance(loader, BatchLoader):  # Its images have no index.
            return backbone.embed_and_query(images)[1]
        if loader is not self._loader:
            rows, size = range(len(loader.source)), strategy.eval_mb_size
            task = ImageSet(strategy, loader.source, rows, size, loader.num_workers, shared=True)
            # A view would keep all of its base alive.
            _, self._queries = task.collect(lambda x: [backbone.embed_and_query(x)[1].clone()])
            self._loader = loader
        return self._queries[to_device(torch.tensor(loader.indices), strategy.device)]
