"""Evaluate a finished L2P or DualPrompt run as its authors' code would, with a vote on the prompts.

python benchmarks/batch_vote.py runs/vit-b-papers/l2p/seed0

In their code all images of a test batch get the prompts that most of them select. A test batch
holds one task, so the vote tells the model something about the task that a single image cannot.
"""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import tyro
from torch import Tensor

from avl_prompts import load_images, load_model
from avl_prompts.experiments.results import Results

_BATCHES_AT_ONCE = 8


def voted(selection: Tensor, batch_size: int) -> Tensor:
    """Each image's row becomes the most frequent picks of its batch, as many as it had."""
    count, rows = int(selection[0].sum()), []
    for batch in selection.split(batch_size):
        winners = batch.sum(dim=0).topk(count).indices
        rows.append(torch.zeros_like(batch).index_fill(1, winners, True))
    return torch.cat(rows)


def predicted(model: Any, x: Tensor, selection: Tensor) -> Tensor:
    picks = selection.nonzero()[:, 1].view(len(x), -1)
    if hasattr(model, "pool"):
        prompts = model.pool.prompts[picks].flatten(1, 2)
        features = model.backbone.pool_prompts(model.backbone.embed(x), prompts)
    else:
        features = model.head_input(x, picks[:, 0])
    return model.head(features).argmax(dim=1)


@torch.no_grad()
def main(run: Path, /, device: str = "auto") -> None:
    """Print, in percent, the accuracy without and with the vote, and the share that it overrules.

    Args:
        run: The folder of a run on a whole dataset, with its classes in label order.
        device: The device to evaluate on.
    """
    results = Results.read(run / "results.json")
    settings, model = results.settings, load_model(run, device=device).model
    test = load_images(settings["data"], train_per_class=1, verbose=False).test
    labels, size, counts = torch.tensor(test.targets), settings["batch_size"], Counter[str]()
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    for classes in results.task_classes:
        of_task = order[torch.isin(labels[order], torch.tensor(classes))]
        for rows in of_task.split(_BATCHES_AT_ONCE * size):
            x = model.backbone.preprocess(torch.stack([test[row][0] for row in rows.tolist()]))
            with model.backbone.store.holding(x):
                vote = voted(own := model.selection(x), size)
                for name, chosen in (("by_image", own), ("by_vote", vote)):
                    counts[name] += int((predicted(model, x, chosen).cpu() == labels[rows]).sum())
            counts["overruled"] += int((own != vote).any(dim=1).sum())
    print(json.dumps({name: 100 * count / len(labels) for name, count in counts.items()}))


if __name__ == "__main__":
    tyro.cli(main)
