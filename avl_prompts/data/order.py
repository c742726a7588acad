"""The order of a stream's classes or domains. Imports no torch."""

import random
from collections.abc import Iterable
from typing import Literal, TypeVar

from avl_prompts.checks import check_choice

ClassOrder = Literal["numpy"]
USUAL_SEED = 1993
"""With NumPy's legacy generator, it gives the class order of iCaRL and of most later papers."""
_Item = TypeVar("_Item")


def order_seed(seed: int | None, class_order: ClassOrder | None) -> int | None:
    """The seed that takes effect."""
    check_choice("class_order", class_order, (None, "numpy"))
    if class_order and seed is not None and not 0 <= seed < 2**32:
        raise ValueError(f"NumPy's order needs a class_order_seed from 0 to 2**32 - 1, got {seed}")
    return USUAL_SEED if class_order and seed is None else seed


def shuffled(
    items: Iterable[_Item], seed: int | None, class_order: ClassOrder | None
) -> list[_Item]:
    """By NumPy's legacy generator if it is named, or else by Python's if there is a seed."""
    order, seed = list(items), order_seed(seed, class_order)
    if class_order:
        from numpy.random import RandomState

        return [order[index] for index in RandomState(seed).permutation(len(order))]
    if seed is not None:
        random.Random(seed).shuffle(order)
    return order
