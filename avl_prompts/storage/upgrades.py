"""Bring what earlier releases stored to today's form."""

from typing import Any


def upgraded_checkpoint(state: dict[str, Any], version: int) -> dict[str, Any]:
    if version < 2:
        _checkpoint_to_2(state)
    return state


def upgraded_run_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings in `run.json` or `results.json`, with what their absent keys stood for."""
    settings = {"defaults_version": 1} | settings
    if str(settings.get("method")).startswith("dualprompt"):
        settings["prompts"] = {"keys": "learned"} | (settings.get("prompts") or {})
    return settings


def _checkpoint_to_2(state: dict[str, Any]) -> None:
    settings = state["settings"]
    del settings["parameter_groups"]
    if settings["model"] == "DualPromptModel":
        settings["prompts"]["keys"] = "learned"
    if settings["model"] == "CLIPModel":
        settings |= {"weight_decay": None, "first_task_weight_decay": None}
    state["classes"]["origins"] = [[i, None] for i in range(len(state["classes"]["history"]))]
    state["backbone"]["built_as"], state["found_names"] = None, {}
    trained = state["clock"]["train_iterations"]
    side = state["extra"].get("image_side") if isinstance(state["extra"], dict) else None
    state["images"] = {  # It took all floats as prepared, and all 16-bit files as 16-bit values.
        **{"stated": "prepared", "guessed": None, "model_scale": "prepared"},
        **{"shapes": [[side, side]] if side else [], "bit_depth": 16},
        "exactly_split": state["classes"]["seen"].nonzero()[:, 0].tolist() if trained else [],
    }
    for group in state["optimizer"]:
        group["others"] = []
    for name, saved in state["metrics"]["metrics"].items():
        if saved and "part" in saved:
            attributes = {"train_exp_id": saved["train_exp_id"]}
            if saved["part"] == "forward_transfer":
                attributes["at_init"] = not saved["values"]["initial"]
            parts = {saved["part"]: saved["values"]}
            state["metrics"]["metrics"][name] = {"attributes": attributes, "parts": parts}
    if any("correct_drift" in (settings[plugin] or ()) for plugin in settings["plugins"]):
        state["weights"] = {_in_solved_head(k): v for k, v in state["weights"].items()}
        state["frozen"] = [_in_solved_head(name) for name in state["frozen"]]
        for group in state["optimizer"]:
            group["state"] = [[_in_solved_head(name), own] for name, own in group["state"]]


def _in_solved_head(name: str) -> str:
    """Format 1 kept the statistics inside the trained head."""
    if name.startswith("head.") and not name.startswith("head.statistics."):
        return name.replace("head.", "head.trained.", 1)
    return name
