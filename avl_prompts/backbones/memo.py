"""Keep the backbone's tokens, queries and features for as long as they stay valid."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor

from avl_prompts.backbones.hardware import to_device


class Drift(NamedTuple):
    """The labels of a task's first images, and their features under two sets of parameters."""

    before: dict[str, Tensor]
    after: dict[str, Tensor]
    labels: Tensor
    old: Tensor
    new: Tensor


class FeatureStore:
    """A frozen backbone's results, so that no pass over the same images repeats them.

    | Results | Found by | Kept until |
    |---|---|---|
    | The held batch's tokens and queries | The tensor's identity | `holding` exits |
    | The current task's queries and drift | The images' indices | The task ends |
    | Test minibatches' queries or fixed features | The pixels' hash | Newer ones need the room |

    A copy of a model starts with an empty store.
    """

    def __init__(self) -> None:
        self._batch: Tensor | None = None
        self._version = 0
        self._results: dict[str, Any] = {}
        self.set_task(None)
        self.test_bytes = 0
        self._test_limit = 0.0
        self._test_queries: OrderedDict[Hashable, Tensor] = OrderedDict()
        self._test_setup: Hashable = None

    def __reduce__(self) -> tuple[Any, ...]:
        return FeatureStore, ()

    @contextmanager
    def holding(
        self, batch: Tensor | None, query: Tensor | None = None, rows: Tensor | None = None
    ) -> Iterator[None]:
        """Within it, keep the results for this tensor, unless it is changed in place.

        A `query` that is given is not computed. With `rows`, a pass reads only those of each
        image's tokens, while its query is still that of all.
        """
        previous = self._batch, self._version, self._results
        # An inference tensor does not count its changes, and a graph cannot be used twice.
        usable = batch is not None and not batch.is_inference() and not batch.requires_grad
        self._batch = batch if usable else None
        self._version = 0 if self._batch is None else self._batch._version
        self._results = {"query": query, "rows": rows}
        try:
            yield
        finally:
            self._batch, self._version, self._results = previous

    def get(self, name: str, batch: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        """`compute(batch)`, which runs only once for the held batch."""
        if not self._holds(batch):
            return compute(batch)
        if self._results.get(name) is None:
            self._results[name] = compute(batch)
        return self._results[name]

    def held(self, batch: Tensor, name: str = "query") -> Tensor | None:
        """None if it has not been computed, or if a plugin has changed the batch since."""
        return self._results.get(name) if self._holds(batch) else None

    def set_task(self, dataset: Any) -> None:
        """Drop the last task's results, and keep those of `dataset` from now on."""
        self.task = dataset
        self.drift: Drift | None = None
        self._task_queries: Tensor | None = None
        self._known: set[int] = set()  # The rows of `_task_queries` that are filled.

    def task_queries(self, indices: Sequence[int]) -> Tensor | None:
        """The queries of the task's unaugmented images, or None unless all are known."""
        if self._task_queries is None or not self._known.issuperset(indices):
            return None
        return self._task_queries[to_device(torch.tensor(indices), self._task_queries.device)]

    def add_task_queries(self, indices: Sequence[int], queries: Tensor) -> None:
        if self._task_queries is None:
            self._task_queries = queries.new_zeros(len(self.task), queries.shape[1])
        self._task_queries[to_device(torch.tensor(indices), queries.device)] = queries
        self._known.update(indices)

    @property
    def has_all_task_queries(self) -> bool:
        return len(self._known) == len(self.task)

    @contextmanager
    def previewing(self) -> Iterator[None]:
        """Drop what the block adds for the task, since rounding depends on a query's batch."""
        queries = None if self._task_queries is None else self._task_queries.clone()
        previous = queries, set(self._known), self.drift
        try:
            yield
        finally:
            self._task_queries, self._known, self.drift = previous

    def begin_evaluation(self, setup: Hashable, megabytes: float) -> None:
        """Drop the test queries if they were computed with another `setup` of the backbone."""
        self._test_limit = megabytes * 2**20
        if setup != self._test_setup:
            self._test_setup, self._test_queries, self.test_bytes = setup, OrderedDict(), 0

    def test_key(self, images: Tensor) -> Hashable | None:
        """None for images that are already on a GPU, where hashing them would make it wait."""
        if not self._test_limit or images.device.type != "cpu":
            return None
        return digest(images)

    def test_results(self, key: Hashable, compute: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """A whole minibatch's, so they are bit for bit what `compute` would give again."""
        if key not in self._test_queries:
            self._test_queries[key] = compute(x).clone()  # A view would keep all of its base alive.
            self.test_bytes += self._test_queries[key].nbytes
        self._test_queries.move_to_end(key)
        queries = self._test_queries[key]
        while self.test_bytes > self._test_limit:
            self.test_bytes -= self._test_queries.popitem(last=False)[1].nbytes
        return queries

    def _holds(self, batch: Tensor) -> bool:
        return batch is self._batch and batch._version == self._version and not batch.requires_grad


def digest(tensor: Tensor) -> Hashable:
    content = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return tensor.shape, tensor.dtype, xxhash.xxh3_128_digest(content.data)
