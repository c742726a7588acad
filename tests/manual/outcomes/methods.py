def _scored(names, printed):
    accuracy = names["metrics"]["Average_Accuracy/eval_phase/test_stream"]
    assert 0 <= accuracy <= 1
    assert f"{accuracy}\n" in printed


def _clip(names, printed):
    _scored(names, printed)
    assert "Average_Forgetting/eval_phase/test_stream" in names["metrics"]


def _projection(names, printed):
    _scored(names, printed)
    assert 0.9 <= names["logged"]["Projection_Energy/pixels"] <= 1


def _solved(names, printed):
    _scored(names, printed)
    counts = names["strategy"].model.head.statistics.counts
    assert counts.sum() == sum(len(task.dataset) for task in names["benchmark"].train_stream)


_PAGES = {
    **dict.fromkeys(("l2p", "dualprompt", "single", "contrast", "baselines"), _scored),
    **dict.fromkeys(("coda", "simplecil", "inflora"), _scored),
    **dict.fromkeys(("best", "class-statistics", "ranpac"), _solved),
    "clip": _clip,
    "gradient-projection": _projection,
}
OUTCOMES = {f"docs/methods/{page}.md": check for page, check in _PAGES.items()}
"""By page, a function of its Python's names and of what it printed, called in its folder."""
