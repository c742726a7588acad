import torch
from helpers import tiny_vit

from avl_prompts.backbones.vit import FrozenViT


def test_a_held_batch_is_embedded_once_and_never_goes_stale():
    backbone, x = FrozenViT(tiny_vit()), torch.randn(2, 3, 16, 16)
    with backbone.store.holding(x):
        tokens, query = backbone.embed_and_query(x)
        assert backbone.embed(x) is tokens
        assert backbone.embed_and_query(x)[1] is query
        assert torch.equal(backbone.embed_and_query(x.flip(0))[1], query.flip(0))
        x.mul_(2)
        assert torch.equal(backbone.embed_and_query(x)[1], backbone.embed_and_query(x.clone())[1])
        assert not torch.equal(backbone.embed(x), tokens)


def test_a_held_batch_can_still_get_a_gradient():
    backbone, x = FrozenViT(tiny_vit()), torch.randn(2, 3, 16, 16)
    with backbone.store.holding(x):
        backbone.embed(x)
        backbone(backbone.embed(x.requires_grad_())).sum().backward()
    assert x.grad.any()
