"""Remember test images' queries, which no training changes."""

from collections import OrderedDict
from collections.abc import Callable, Hashable

import torch
import xxhash
from torch import Tensor

from avl_prompts.backbones.vit import FrozenViT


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
        resizing = preprocess.size, preprocess.test_crop, preprocess.interpolation
        now = weights, resizing, autocast, backbone.activation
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
