"""Each device's own random numbers."""

from collections import defaultdict

import torch

from simulated_cuda.devices import COUNT, index_of

_generators = defaultdict(torch.Generator)
_UNLIKE_THE_CPU = 0x5EED  # A GPU draws other numbers than a CPU from the same seed.


def get_rng_state(device="cuda"):
    return _generators[index_of(device)].get_state()


def set_rng_state(new_state, device="cuda"):
    _generators[index_of(device)].set_state(new_state)


def manual_seed(seed):
    _generators[index_of(None)].manual_seed(int(seed) ^ _UNLIKE_THE_CPU)


def manual_seed_all(seed):
    for index in range(COUNT):
        _generators[index].manual_seed(int(seed) ^ _UNLIKE_THE_CPU)


def draw(device, kernel, args, kwargs):
    """Run a CPU kernel on the random state of `device`, and leave the host's as it was."""
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    host, own = torch.default_generator, _generators[device.index]
    before = host.get_state()
    host.set_state(own.get_state())
    try:
        return kernel(*args, **kwargs)
    finally:
        own.set_state(host.get_state())
        host.set_state(before)
