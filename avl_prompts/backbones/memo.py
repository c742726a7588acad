"""Reuse the frozen backbone's results for the current batch."""

from collections.abc import Callable

from torch import Tensor


class BatchMemo:
    """Caches results for one tensor object, until that tensor is changed in place."""

    def __init__(self) -> None:
        self.hold(None)

    def hold(self, batch: Tensor | None) -> None:
        # An inference tensor does not count its changes, and a graph cannot be used twice.
        usable = batch is not None and not batch.is_inference() and not batch.requires_grad
        self._batch = batch if usable else None
        self._version = None if self._batch is None else self._batch._version
        self._results: dict[str, Tensor] = {}

    def get(self, name: str, batch: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
        if not self._holds(batch):
            return compute(batch)
        if name not in self._results:
            self._results[name] = compute(batch)
        return self._results[name]

    def known(self, name: str, batch: Tensor) -> Tensor | None:
        return self._results.get(name) if self._holds(batch) else None

    def _holds(self, batch: Tensor) -> bool:
        return batch is self._batch and batch._version == self._version and not batch.requires_grad
