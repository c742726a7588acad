"""The option `--simulated-cuda`, and the fixtures by which a test chooses its GPU."""

import pytest
import torch

from simulated_cuda import devices
from simulated_cuda.installing import install

NOT_SIMULATED = {
    "test_cuda_graphs_learn_what_plain_cuda_does": "CUDA graphs are not simulated",
    "test_a_real_graph_learns_what_eager_steps_do": "CUDA graphs are not simulated",
    "test_deterministic_mode_takes_no_more_memory": "a GPU's memory is not simulated",
}


def pytest_addoption(parser):
    parser.addoption(
        "--simulated-cuda", action="store_true", help="simulate two CUDA devices on the CPU"
    )


def pytest_configure(config):
    if config.getoption("simulated_cuda"):
        install()
        config.addinivalue_line("filterwarnings", "ignore:'pin_memory' argument is set as true")


def pytest_runtest_setup(item):
    if item.config.getoption("simulated_cuda") and item.originalname in NOT_SIMULATED:
        pytest.skip(NOT_SIMULATED[item.originalname])


@pytest.fixture
def gpu_without_bf16(monkeypatch):
    """For this test the simulated GPUs are of a T4's generation. A real one must be."""
    monkeypatch.setattr(devices.PROPERTIES, "major", 7)
    monkeypatch.setattr(devices.PROPERTIES, "minor", 5)
    if torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("needs a GPU without bf16")


@pytest.fixture
def second_gpu():
    """cuda:1, while cuda:0 is the current device, as it is again after the test."""
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with torch.cuda.device(0):
        yield torch.device("cuda", 1)
