"""How much more memory this process may take."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def spare_memory(device: torch.device) -> int:
    """In bytes, within the limits of a scheduler, a container or `ulimit`."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    process = psutil.Process()
    used = process.memory_info()
    limits = [psutil.virtual_memory().total, *_group_limits()]
    spare = [limit - (used.rss - getattr(used, "shared", 0)) for limit in limits]
    for kind, field in (("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")):
        if hasattr(psutil, kind) and (limit := process.rlimit(getattr(psutil, kind))[0]) >= 0:
            spare.append(limit - getattr(used, field))
    return max(min(spare), 0)


def _group_limits() -> Iterator[int]:
    """Of the process's Linux control group and of those above it, in versions 1 and 2."""
    for line in _OWN_GROUPS.read_text("utf-8").splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, path = line.split(":", 2)
        name, own = "memory.limit_in_bytes" if controller else "memory.max", Path(path.lstrip("/"))
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # There is no such file, or it says "max".
                yield int((_GROUPS / controller / group / name).read_bytes())
