import torch
from torch.testing import assert_close

from avl_prompts.models.blocks import PromptPool


def compass_pool(top_k, diversify=False):
    """Keys point east, north, west and south, and prompt i is filled with i."""
    pool = PromptPool(width=2, size=4, top_k=top_k, length=1, diversify=diversify)
    pool.keys.data = torch.tensor([[5.0, 0], [0, 1], [-1, 0], [0, -1]])
    pool.prompts.data = torch.arange(4.0).view(4, 1, 1).repeat(1, 1, 2)
    return pool


def test_each_image_takes_its_nearest_keys_by_cosine():
    tokens, distances = compass_pool(top_k=2)(torch.tensor([[3.0, 4], [3, 4], [-4, -3]]))
    assert tokens[..., 0].tolist() == [[1, 0], [1, 0], [2, 3]]
    assert_close(distances, torch.full((3,), (1 - 0.8) + (1 - 0.6)))


def test_diversify_avoids_earlier_experiences_prompts_in_training_only():
    pool, queries = compass_pool(top_k=1, diversify=True), torch.tensor([[3.0, 4]] * 2)
    for _ in range(3):
        assert pool(queries, learning=True)[0].unique().tolist() == [1]
    pool.begin_experience()
    assert pool(queries, learning=True)[0].unique().tolist() == [0]
    assert pool(queries)[0].unique().tolist() == [1]
    assert pool.uses.tolist() == [2, 6, 0, 0]
