"""Turn a dataset's class names into the words that CLIP reads."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import open_clip
from timm.data import ImageNetInfo

_WORDNET_ID = re.compile(r"n\d{8}")
_FOLDER_NUMBER = re.compile(r"^\d+\.(?=\s*[^\W\d])")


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


def tokenize_classes(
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
