"""CLIP's classifier, which reads each class's name after a learned context."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cache, partial
from typing import Any, Literal

import open_clip
import torch
from timm.data import ImageNetInfo
from torch import Tensor, nn

from avl_prompts.backbones.clip import TextTower
from avl_prompts.checks import check_counts
from avl_prompts.heads.base import Head

_WORDNET_ID = re.compile(r"n\d{8}")
_FOLDER_NUMBER = re.compile(r"^\d+\.(?=\s*[^\W\d])")
_tokenizer = cache(open_clip.SimpleTokenizer)  # It takes a fifth of a second to build.


class TextHead(Head):
    """Scores features against the texts "context, class name, full stop".

    Class c reads `contexts[owners[c]]`. With one context per task, the first stands for classes
    yet to come and is never trained. A text's features are kept until its context changes.
    """

    learns_from = "names"
    start: Tensor
    endings: Tensor
    ends: Tensor
    live: Tensor
    kept_features: Tensor
    kept_contexts: Tensor

    def __init__(
        self,
        clip: Any,
        class_names: Sequence[str],
        context: str | int,
        context_per: Literal["class", "task"],
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        tokenizer, table = _tokenizer(), clip.token_embedding.weight.detach()
        first = _first_context(context, tokenizer, table)
        tokens = _tokenize_classes(class_names, tokenizer, clip.context_length - len(first) - 2)
        endings = [table[[*ids, tokenizer.eot_token_id]] for ids in tokens]
        self.in_features = clip.text_projection.shape[1]
        self.out_features = count = len(tokens)
        self.context_per = context_per
        self.owners = list(range(count)) if context_per == "class" else [0] * count
        self.tower = TextTower(clip, dtype)
        self.contexts = nn.ParameterList(
            nn.Parameter(first.clone(), requires_grad=False) for _ in set(self.owners)
        )
        self._ending_lengths = [len(ending) for ending in endings]
        self._live: list[int] = []  # These classes train. `live` has them on the device.
        buffers = {
            "start": table[[tokenizer.sot_token_id]],
            "endings": nn.utils.rnn.pad_sequence(endings, batch_first=True),
            "ends": len(first) + torch.tensor(self._ending_lengths),
            "live": torch.zeros(0, dtype=torch.long),
            "kept_features": torch.zeros(count, self.tower.projection.shape[1]),
            "kept_contexts": torch.full((count, *first.shape), torch.nan),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)

    def begin_experience(self, classes: Collection[int]) -> None:
        """Freeze every context but those of `classes`."""
        self.contexts.requires_grad_(False).zero_grad()
        if self.context_per == "task":
            self.contexts.append(nn.Parameter(self.contexts[0].detach().clone()))
            for label in classes:
                self.owners[label] = len(self.contexts) - 1
        for label in classes:
            self.contexts[self.owners[label]].requires_grad_(True)
        self._live = sorted(classes)
        self.live = torch.tensor(self._live, dtype=torch.long, device=self.live.device)
        self._refresh()

    def forget_tasks(self) -> None:
        """Make room for a checkpoint, which may know fewer tasks."""
        if self.context_per == "task":
            self.contexts = nn.ParameterList([self.contexts[0]])
            self.owners = [0] * self.out_features
        self._live, self.live = [], self.live[:0]
        self.kept_contexts = torch.full_like(self.kept_contexts, torch.nan)

    def forward(self, features: Tensor, in_training: bool = False) -> Tensor:
        """With `in_training`, skip the check for changed contexts, which waits for the device."""
        texts = self.kept_features if in_training else self.texts()
        if self._live and (in_training or torch.is_grad_enabled()):
            texts = texts.index_copy(0, self.live, self._encode(self._live, self.live))
        return self.tower.logits(features, texts)

    def texts(self) -> Tensor:
        """Return every class's current text features, without gradients."""
        self._refresh()
        return self.kept_features

    def training_logits(self, features: Tensor) -> Tensor:
        return self(features, in_training=True)

    def exported(self) -> Callable[[Tensor], Tensor]:
        return partial(self.tower.logits, text_features=self.texts())

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.owners)

    def set_extra_state(self, state: Tensor) -> None:
        self.owners = state.tolist()

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        while self.context_per == "task" and f"{prefix}contexts.{len(self.contexts)}" in state:
            self.contexts.append(nn.Parameter(self.contexts[0].clone(), requires_grad=False))
        super()._load_from_state_dict(state, prefix, *others)

    @torch.inference_mode(False)
    @torch.no_grad()
    def _refresh(self) -> None:
        # Compare the values, because version counters miss changes through `.data`.
        contexts = self._contexts(range(self.out_features))
        stale = (contexts != self.kept_contexts).flatten(1).any(dim=1).nonzero()
        features = self.kept_features  # A pending graph may hold it, so change only a copy.
        # Encode each text alone. Rounding depends on the batch, which would differ after resuming.
        for index in stale:
            features = features.index_copy(0, index, self._encode(index.tolist(), index))
        self.kept_features, self.kept_contexts = features, contexts

    def _encode(self, classes: list[int], index: Tensor) -> Tensor:
        longest = max(self._ending_lengths[label] for label in classes)
        start = self.start.expand(len(classes), -1, -1)
        endings = self.endings[:, :longest].index_select(0, index)
        tokens = torch.cat([start, self._contexts(classes), endings], dim=1)
        return self.tower(tokens, self.ends.index_select(0, index))

    def _contexts(self, classes: Sequence[int]) -> Tensor:
        return torch.stack([self.contexts[self.owners[label]] for label in classes])


def _first_context(context: str | int, tokenizer: Any, table: Tensor) -> Tensor:
    if not isinstance(context, str):
        check_counts(context=context)
        return 0.02 * torch.randn(context, table.shape[1])
    if "{" in context or not (ids := tokenizer.encode(context)):
        raise ValueError(
            f"context must be the words before the class name, such as 'a photo of a', or a "
            f"number of random tokens, got {context!r}"
        )
    return table[ids]


def class_words(names: Sequence[str]) -> list[str]:
    """Return each class's name in plain words.

    Underscores become spaces, "001.Black_footed_Albatross" loses its number, and a WordNet id
    becomes its name.
    """
    if isinstance(names, str) or not isinstance(names, Sequence) or not names:
        raise ValueError(f"class_names must be a list with one name per label, got {names!r}")
    wordnet = _wordnet_words([n for n in names if isinstance(n, str) and _WORDNET_ID.fullmatch(n)])
    words = [_plain(wordnet.get(name, name)) if isinstance(name, str) else "" for name in names]
    if missing := {label: names[label] for label, word in enumerate(words) if not word}:
        raise ValueError(f"Every class needs a name in text. These labels have none: {missing}")
    return words


def _tokenize_classes(
    names: Sequence[str], tokenizer: open_clip.SimpleTokenizer, room: int
) -> list[list[int]]:
    """Tokenize each name with a full stop. Refuse more than `room` tokens, which CLIP would cut."""
    tokens = [tokenizer.encode(f"{words}.") for words in class_words(names)]
    owners = defaultdict(list)
    for name, ids in zip(names, tokens, strict=True):
        if len(ids) > room:
            raise ValueError(
                f"The class name {name!r} takes {len(ids)} tokens with its full stop, and the "
                f"context leaves room for {max(room, 0)}. Shorten the name or the context."
            )
        owners[tuple(ids)].append(name)
    if duplicates := [group for group in owners.values() if len(group) > 1]:
        raise ValueError(f"These duplicate class names read the same to CLIP: {duplicates}")
    return tokens


def _plain(name: str) -> str:
    return " ".join(_FOLDER_NUMBER.sub("", name.strip()).replace("_", " ").split())


def _wordnet_words(ids: list[str]) -> dict[str, str]:
    """Return the names that OpenAI chose for ImageNet's classes, or else WordNet's first."""
    if not ids:
        return {}
    imagenet = ImageNetInfo()
    chosen = dict(zip(imagenet.label_names(), open_clip.IMAGENET_CLASSNAMES, strict=True))
    try:
        synonyms = {i: imagenet.label_name_to_description(i) for i in ids}
    except KeyError as error:
        raise ValueError(f"The WordNet id {error} is not ImageNet's. Name it in words.") from None
    words = {i: chosen.get(i, synonyms[i].split(",")[0]) for i in ids}
    uses = Counter(words.values())
    return {i: word if uses[word] == 1 else synonyms[i] for i, word in words.items()}
