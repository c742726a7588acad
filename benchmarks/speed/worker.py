"""Take one measurement in a process of its own, so that its peak memory is its own."""

import json
import sys
import warnings
from importlib import import_module

if __name__ == "__main__":
    warnings.filterwarnings("ignore", "no QP solver found")
    warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")  # In the peer's timm.
    module, function, setup, arguments = json.loads(sys.argv[1])
    measure = getattr(import_module(module), function)
    print(json.dumps(measure(import_module("harness").Setup(**setup), *arguments)))
