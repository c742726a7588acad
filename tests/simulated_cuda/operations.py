"""Count the operations that torch dispatches outside the backbone's blocks, on any device."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from avl_prompts.backbones.blocks import run_block
from simulated_cuda.callers import frames, source_line

_WITHOUT_KERNEL = {"_unsafe_view", "empty", "empty_like", "empty_strided", "new_empty"}


class OperationCount(TorchDispatchMode):
    """`with OperationCount() as count:` fills Counters by source line. Print it for a table.

    `kernels` and `views` are outside the blocks. Views include allocations, which launch no kernel
    either. `in_blocks` has both kinds. A backward operation belongs to its forward line.
    """

    def __init__(self):
        super().__init__()
        self.kernels, self.views, self.in_blocks = Counter(), Counter(), Counter()
        self._origins = {}  # By the number of a node in autograd's graph.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "aten":
            line, in_block = self._origin()
            outside = self.kernels if _launches_kernel(func) else self.views
            (self.in_blocks if in_block else outside)[line] += 1
        return func(*args, **kwargs or {})

    def __str__(self):
        lines = sorted(self.kernels | self.views, key=lambda line: (-self.kernels[line], line))
        rows = [("kernels", "views", "")]
        rows += [(self.kernels[line], self.views[line], line) for line in lines]
        rows.append((self.kernels.total(), self.views.total(), "outside the blocks"))
        return "\n".join(f"{kernels:>7} {views:>5}  {line}" for kernels, views, line in rows)

    def _origin(self):
        node = torch._C._current_autograd_node()
        if node is not None and node._sequence_nr() in self._origins:
            line, in_block = self._origins[node._sequence_nr()]
            return f"{line} (backward)", in_block
        origin = source_line(), any(frame.f_code is run_block.__code__ for frame in frames())
        if node is None:  # Autograd has just made this operation's node, if it has one.
            self._origins.setdefault(torch.autograd._get_sequence_nr() - 1, origin)
        return origin


def _launches_kernel(func):
    is_view = func.is_view or torch.Tag.inplace_view in func.tags
    return not is_view and func.overloadpacket.__name__ not in _WITHOUT_KERNEL
