"""Every example in the manual runs as it is printed. Some pages' outcomes are checked too."""

import gc
import sys

import avalanche.benchmarks.datasets.dataset_utils as avalanche_datasets
import pytest

from manual import stand_ins
from manual.outcomes import OUTCOMES
from manual.pages import PAGES, ROOT, blocks_of
from manual.reader import follow


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reader")
    stand_ins.write_files(folder)
    return [*folder.iterdir(), ROOT / "strategies", ROOT / "benchmarks"]


@pytest.fixture
def machine(files, cifar_download, tmp_path, monkeypatch):
    (folder := tmp_path / "work").mkdir()
    for path in files:
        (folder / path.name).symlink_to(path)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    config = avalanche_datasets.AVALANCHE_CONFIG
    monkeypatch.setitem(config, "dataset_location", str(cifar_download.root))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    stand_ins.install(monkeypatch)
    gc.collect()
    gc.freeze()  # As conftest.py does for each file, since pages import much on first use.


@pytest.mark.parametrize(
    "page", [p for p in PAGES if {block.language for block in blocks_of(p)} - {"text"}]
)
@pytest.mark.usefixtures("machine")
def test_a_page_can_be_followed(page, capsys):
    names = follow(page)
    if page in OUTCOMES:
        OUTCOMES[page](names, capsys.readouterr().out)


def test_every_outcome_belongs_to_a_page_with_examples():
    assert [page for page in OUTCOMES if page not in PAGES or not blocks_of(page)] == []
