"""The command line's methods, and the options that only some of them take."""

from typing import Literal, get_args

PromptMethod = Literal[
    "best",
    "l2p",
    "l2p-pgp",
    "dualprompt",
    "dualprompt-pgp",
    "single",
    "single-pgp",
    "contrastive",
    "clip",
    "clip-pgp",
    "zero-shot",
]
BaselineMethod = Literal["naive", "ewc", "lwf", "replay", "derpp", "bic", "icarl", "agem", "joint"]
Method = Literal[PromptMethod, BaselineMethod]

METHODS = frozenset(get_args(Method))
BASELINES = frozenset(get_args(BaselineMethod))
L2P = frozenset({"l2p", "l2p-pgp"})
DUALPROMPT = frozenset({"dualprompt", "dualprompt-pgp"})
SINGLE = frozenset({"single", "single-pgp", "contrastive"})
CLIP = frozenset({"clip", "clip-pgp", "zero-shot"})
PROJECTING = frozenset(method for method in METHODS if method.endswith("-pgp"))
CONTRASTING = frozenset({"contrastive"})
WITH_BUFFER = frozenset({"replay", "derpp", "bic", "icarl", "agem"})
BEST = frozenset({"best"})
STREAMING = L2P | SINGLE | BEST | {"naive", "replay", "derpp", "joint"}

_TRAINED = METHODS - {"zero-shot"}
# By an option's dotted name, or else its group's: who takes it, and what the others lack.
RESTRICTED: dict[str, tuple[frozenset[str], str]] = {
    "projection": (PROJECTING | BEST, "no projection to set"),
    "contrast": (CONTRASTING | BEST, "no contrast to set"),
    "clip": (CLIP - {"zero-shot"}, "no CLIP prompts to set"),
    "clip.context": (CLIP, "no CLIP prompts to set"),
    "prompts.pool_size": (L2P, "no pool"),
    "prompts.top_k": (L2P, "no pool"),
    "prompts.prompt_length": (L2P, "no pool"),
    "prompts.diversify": (L2P, "no pool"),
    "prompts.key_loss_weight": (L2P | DUALPROMPT, "no keys"),
    "prompts.general_layers": (DUALPROMPT, "no general prefix"),
    "prompts.general_length": (DUALPROMPT, "no general prefix"),
    "prompts.expert_layers": (DUALPROMPT, "no experts"),
    "prompts.expert_length": (DUALPROMPT, "no experts"),
    "prompts.keys": (DUALPROMPT, "no experts"),
    "prompts.key_images": (DUALPROMPT, "no experts"),
    "prompts.drift_limit": (BEST, "no drift limit"),
    "prompts": (SINGLE | BEST, "no single prefix"),
    "statistics": (METHODS - BASELINES, "no class statistics"),
    "baseline.mem_size": (WITH_BUFFER, "no buffer"),
    "baseline.masked_loss": (frozenset({"naive", "ewc", "lwf"}), "no choice of loss"),
    "baseline.ewc_lambda": (frozenset({"ewc"}), "no such weight"),
    "baseline.alpha": (frozenset({"lwf", "derpp"}), "no such weight"),
    "baseline.beta": (frozenset({"derpp"}), "no such weight"),
    "baseline.temperature": (frozenset({"lwf"}), "no temperature"),
    "consolidate_every": (PROJECTING | CONTRASTING | BEST, "nothing to consolidate"),
    "recent_batches": (METHODS - BASELINES, "no mask of recent classes"),
    "analyses": (METHODS - BASELINES, "no prompts to analyse"),
    "compile": (METHODS - BASELINES, "no frozen backbone to compile"),
    **dict.fromkeys(
        ("lr", "epochs", "batch_size", "min_crop_area", "flip"), (_TRAINED, "no training to set")
    ),
}


def objection(method: str, option: str) -> str | None:
    """Why the method does not take the option, if it does not."""
    takers, lack = RESTRICTED.get(option) or RESTRICTED.get(option.split(".")[0], (METHODS, ""))
    flag = "--" + option.replace("_", "-")
    return None if method in takers else f"The method {method} has {lack} ({flag})"
