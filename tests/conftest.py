import gc
import json
import os
from dataclasses import replace

import pytest
import torch
from archive_server import cifar_download as cifar_download
from archive_server import serve as serve
from helpers import tiny_clip, tiny_clip_config, tiny_vit
from hypothesis import settings

from avl_prompts.data.datasets import ARCHIVES

pytest_plugins = ["simulated_cuda.plugin"]

for name, archive in ARCHIVES.items():  # No test may reach a real host: `serve` sets a real port.
    url = f"http://127.0.0.1:0/{archive.url.rpartition('/')[2]}"
    ARCHIVES[name] = replace(archive, url=url, classes=2)  # As many as the stand-ins have.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)  # Tiny models gain nothing from more, and crawl on a busy machine.


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Runs and scripts end in `gc.collect()`, which takes half a second to walk the imports."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def backbone_name(tmp_path_factory):
    """A name under which timm loads a tiny random ViT without the network."""
    folder = tmp_path_factory.mktemp("vit")
    arguments = {"img_size": 16, "patch_size": 8, "embed_dim": 32, "depth": 5, "num_heads": 2}
    vit = tiny_vit(**arguments)
    torch.save(vit.state_dict(), folder / "pytorch_model.bin")
    config = {
        "architecture": "vit_tiny_patch16_224",
        "num_classes": vit.num_classes,
        "model_args": arguments,
        "pretrained_cfg": {
            "input_size": [3, 16, 16],
            "mean": [0.5] * 3,
            "std": [0.5] * 3,
            "first_conv": "patch_embed.proj",
            "classifier": "head",
        },
    }
    (folder / "config.json").write_text(json.dumps(config))
    return f"local-dir:{folder}"


@pytest.fixture(scope="session")
def clip_name(tmp_path_factory):
    """The same for open_clip."""
    folder = tmp_path_factory.mktemp("clip")
    torch.save(tiny_clip().state_dict(), folder / "open_clip_pytorch_model.bin")
    config = {"model_cfg": tiny_clip_config() | {"quick_gelu": True}}
    (folder / "open_clip_config.json").write_text(json.dumps(config))
    return f"local-dir:{folder}"


@pytest.fixture(scope="session")
def backbone_for(backbone_name, clip_name):
    return lambda method: clip_name if method.startswith(("clip", "zero")) else backbone_name
