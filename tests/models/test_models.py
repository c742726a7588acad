import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import Hooks, colour_benchmark, images_of, make, same_weights, tiny_vit, weights_of
from torch.testing import assert_close

from avl_prompts import L2P, DualPrompt, SinglePrompt


@pytest.fixture(scope="module")
def vit_base():
    return timm.create_model("vit_base_patch16_224", num_classes=0, img_size=32)


@pytest.mark.parametrize(
    ("method", "options", "count"),
    [(SinglePrompt, {}, 107_520), (DualPrompt, {"expert_length": 20}, 936_960), (L2P, {}, 38_400)],
)
def test_prompt_parameter_counts_on_vit_base(vit_base, method, options, count):
    model = make(method, backbone=vit_base, **options).model
    named = dict(model.named_parameters())
    assert sum(p.numel() for n, p in named.items() if "key" not in n and "head" not in n) == count
    listed = [prompt for prompt in model.prompt_parameters() if prompt.kind != "pool_keys"]
    assert sum(prompt.parameter.numel() for prompt in listed) == count


def test_l2p_equals_the_method_written_out_per_image():
    vit = tiny_vit(num_classes=0).eval()
    model, x = make(L2P, backbone=vit, top_k=3).model, torch.randn(4, 3, 16, 16)
    expected, key_loss = [], 0
    for image in x[:, None]:
        cosines, chosen = F.cosine_similarity(vit(image), model.pool.keys).topk(3)
        prompts = model.pool.prompts[chosen].reshape(1, 15, 32)
        tokens = torch.cat([prompts, vit._pos_embed(vit.patch_embed(image))], dim=1)
        expected.append(vit.norm(vit.blocks(tokens))[0, :15].mean(dim=0))
        key_loss += 0.1 * (1 - cosines).sum() / len(x)
    assert_close(model.features(x), torch.stack(expected), atol=1e-5, rtol=0)
    assert_close(model.training_features(x), (torch.stack(expected), key_loss), atol=1e-5, rtol=0)


def test_dualprompt_routes_each_image_among_the_experts_in_use():
    vit = tiny_vit(num_classes=0).eval()
    model, x = make(DualPrompt, keys="learned", backbone=vit).model, torch.randn(3, 3, 16, 16)
    model.begin_experience()
    model.begin_experience()
    for expert, query in zip(model.experts, vit(x).detach(), strict=False):
        expert.key.data = query
        for parameter in expert.prompt.parameters():
            parameter.data.normal_()
    tokens = model.backbone.embed(x)
    under = [model.backbone(tokens, model.general() | e.prompt()) for e in model.experts[:2]]
    nearest = F.cosine_similarity(vit(x)[2:], vit(x)[:2]).argmax()
    assert_close(model.features(x), torch.stack([under[0][0], under[1][1], under[nearest][2]]))

    given = model.features(x, experience=torch.tensor([1, 0, -1]))
    assert_close(given, torch.stack([under[1][0], under[0][1], under[nearest][2]]))

    features, key_loss = model.training_features(x)
    assert_close(features, under[1])
    assert_close(key_loss, 1 - F.cosine_similarity(vit(x), vit(x)[1:2]).mean())


def test_a_solved_key_is_the_mean_unit_query_and_steps_compute_no_query():
    passes = []
    hooks = Hooks(before_forward=lambda s: passes.clear(), after_update=lambda s: one(passes))

    def one(passes):
        assert len(passes) == 1

    strategy, benchmark = make(DualPrompt, plugins=[hooks]), colour_benchmark()
    strategy.model.backbone.register_forward_hook(lambda *_: passes.append(1))
    strategy.train(benchmark.train_stream)
    vit = tiny_vit()
    for expert, experience in zip(strategy.model.experts, benchmark.train_stream, strict=False):
        x = strategy.preprocess(images_of(experience))
        queries = vit.forward_head(vit.forward_features(x), pre_logits=True)
        assert_close(expert.key, (queries / queries.norm(dim=1, keepdim=True)).mean(dim=0))


def test_the_key_losss_settings_ask_for_learned_keys():
    assert not make(DualPrompt, key_images=2).model.solves_keys
    assert not make(DualPrompt, key_loss_weight=1.0).model.solves_keys
    with pytest.raises(ValueError, match="Solved keys have no loss"):
        make(DualPrompt, keys="solved", key_images=2)


def test_an_expert_starts_from_the_last_and_then_stays_fixed():
    strategy = make(DualPrompt, optimizer=torch.optim.AdamW)
    stream, experts = colour_benchmark().train_stream, strategy.model.experts
    strategy.train(stream[0])
    first = weights_of(experts[0])
    strategy.train(stream[1])
    assert same_weights(weights_of(experts[0]), first)
    assert not same_weights(weights_of(experts[1].prompt), weights_of(experts[0].prompt))
    strategy.model.begin_experience()
    assert same_weights(weights_of(experts[2].prompt), weights_of(experts[1].prompt))


def test_a_dualprompt_state_dict_restores_its_predictions():
    strategy, benchmark = make(DualPrompt, lr=0.1, train_epochs=3), colour_benchmark()
    strategy.train(benchmark.train_stream)
    restored, x = make(DualPrompt).model, images_of(benchmark.test_stream[2])
    restored.load_state_dict(strategy.model.state_dict())
    assert torch.equal(restored(x), strategy.model(x))
