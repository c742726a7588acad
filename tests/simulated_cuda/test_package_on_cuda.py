"""Short runs through the package's CUDA branches, on a real GPU or a simulated one."""

import csv
import random

import pytest
import torch
from avalanche.benchmarks import split_online_stream
from helpers import (
    METHODS,
    Hooks,
    OwnModule,
    all_plugins,
    both_plugins,
    colour_benchmark,
    colour_images,
    make,
    naive,
    tiny_vit,
    weights_of,
)
from torch.nn.utils import parameters_to_vector
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torchvision.transforms.functional import to_pil_image

from avl_prompts import (
    EASE,
    L2P,
    NSP2,
    SLCA,
    AnalysisMetric,
    BestPrompt,
    ClassStatisticsPlugin,
    CLIPPrompt,
    CODAPrompt,
    CropAndFlip,
    DualPrompt,
    GradientProjectionPlugin,
    InfLoRA,
    PromptContrastPlugin,
    RanPAC,
    SDLoRA,
    SimpleCIL,
    SinglePrompt,
    ZeroShotCLIP,
    baselines,
    load_model,
    make_evaluator,
)
from avl_prompts.backbones import hardware
from avl_prompts.cli import main
from simulated_cuda.operations import OperationCount
from simulated_cuda.steps import watch_last_step

pytestmark = pytest.mark.cuda

BENCHMARK = colour_benchmark(tasks=2, classes=4, per_class=4)
WITH_TASKS = colour_benchmark(tasks=2, classes=4, per_class=4, task_labels=True)
BASELINES = [getattr(baselines, name) for name in baselines.__all__]
PROMPTED = [L2P, DualPrompt, SinglePrompt, BestPrompt, CLIPPrompt, ZeroShotCLIP]
PROMPTED += [CODAPrompt, InfLoRA, RanPAC, SimpleCIL, NSP2, EASE, SLCA, SDLoRA]


def small(method, device, **options):
    """Nothing random happens on the device, so two devices take the same steps."""
    torch.manual_seed(0)
    random.seed(0)  # A-GEM fills its buffer by this.
    settings = {"num_classes": 4, "augment": None, "optimizer": torch.optim.SGD}
    if not issubclass(method, CLIPPrompt):
        settings |= {"backbone": tiny_vit(depth=1 if method in BASELINES else 2), "lr": 0.05}
    if method is SinglePrompt:
        settings |= {"layers": [0, 1], "lengths": 5}
    if method is DualPrompt:
        settings |= {"general_layers": [0], "expert_layers": [1]}
    if method is CODAPrompt:
        settings |= {"layers": [0, 1]}
    if method is RanPAC:
        settings |= {"dropout": 0}
    if method in (BestPrompt, RanPAC):
        settings |= {"plugins": [ClassStatisticsPlugin(32)]}
    if method.__name__ in ("Replay", "DERPlusPlus", "BiC", "ICaRL", "AGEM"):
        settings |= {"mem_size": 40 if method is baselines.BiC else 8}
    return make(method, device=device, **settings | options)


def logits_of(strategy, stream=BENCHMARK.test_stream):
    logits = []
    strategy.plugins.insert(0, Hooks(after_eval_iteration=lambda s: logits.append(s.mb_output)))
    strategy.eval(stream)
    del strategy.plugins[0]
    assert logits[0].device.type == strategy.device.type
    return torch.cat(logits).cpu()


def assert_same_logits(actual, expected):
    """A GPU convolves in TF32."""
    scale = expected[expected.isfinite()].abs().max().item()
    assert_close(actual, expected, atol=2e-2 * scale, rtol=0)


def assert_learns_as_the_cpu(build, train=BENCHMARK.train_stream, test=BENCHMARK.test_stream):
    def change_and_logits(device):
        strategy = build(device)
        parameters = list(strategy.model.parameters())
        start = parameters_to_vector(parameters).detach()
        strategy.train(train)
        return (parameters_to_vector(parameters).detach() - start).cpu(), logits_of(strategy, test)

    (change, logits), (expected_change, expected_logits) = map(change_and_logits, ("cuda", "cpu"))
    assert (change - expected_change).norm() < 0.05 * expected_change.norm()
    assert_same_logits(logits, expected_logits)


@pytest.mark.parametrize("method", METHODS)
def test_a_method_with_plugins_and_task_labels_learns_what_it_does_on_the_cpu(method):
    def build(device):
        return small(method, device, scenario="task", plugins=both_plugins())

    assert_learns_as_the_cpu(build, WITH_TASKS.train_stream, WITH_TASKS.test_stream)


@pytest.mark.parametrize("method", BASELINES)
def test_a_baseline_learns_what_it_does_on_the_cpu(method):
    assert_learns_as_the_cpu(lambda device: small(method, device))


@pytest.mark.parametrize("method", [L2P, BestPrompt, baselines.Replay])
def test_an_online_stream_teaches_what_it_does_on_the_cpu(method):
    stream = list(split_online_stream(BENCHMARK.train_stream, 4, shuffle=False))
    assert_learns_as_the_cpu(lambda device: small(method, device), stream)


@pytest.mark.parametrize("loss", ["infonce", "barlow", "vicreg", "podnet", "vid", "afc"])
def test_each_contrast_trains_in_the_gpus_own_format(loss):
    plugins = [PromptContrastPlugin(loss=loss)]
    strategy = small(SinglePrompt, "cuda", plugins=plugins, precision="auto")
    strategy.train(BENCHMARK.train_stream)
    assert any(name.startswith("Loss_Contrast") for name in strategy.evaluator.get_last_metrics())


def test_the_plugins_follow_a_users_module_to_the_gpu():
    def build(device):
        torch.manual_seed(0)
        return naive(OwnModule().to(device), all_plugins(), device=device)

    assert_learns_as_the_cpu(build)


def test_the_analyses_read_a_model_on_the_gpu():
    evaluator = make_evaluator(AnalysisMetric(BENCHMARK.test_stream), loggers=[])
    strategy = small(L2P, "cuda", evaluator=evaluator)
    strategy.train(BENCHMARK.train_stream)
    assert any(name.startswith("Analysis/") for name in evaluator.get_last_metrics())


@pytest.mark.parametrize(
    "method", [*PROMPTED, baselines.EWC, baselines.DERPlusPlus, baselines.ICaRL]
)
def test_a_checkpoint_goes_to_the_gpu_and_back(method, backbone_name, clip_name, tmp_path):
    def build(device):
        name = clip_name if issubclass(method, CLIPPrompt) else backbone_name
        return small(method, device, backbone=name, optimizer=torch.optim.Adam)

    on_cpu, on_cuda = build("cpu"), build("cuda")
    on_cpu.train(BENCHMARK.train_stream[0])
    on_cpu.save(tmp_path)
    on_cuda.load(tmp_path)
    assert_same_logits(logits_of(on_cuda), logits_of(on_cpu))
    on_cuda.train(BENCHMARK.train_stream[1], reset_optimizer_state=False)
    on_cuda.save(tmp_path)
    on_cpu.load(tmp_path)
    assert_close(weights_of(on_cpu.model), weights_of(on_cuda.model), check_device=False)
    images = torch.stack([item[0] for part in BENCHMARK.test_stream for item in part.dataset])
    logits = load_model(tmp_path, device="cuda")(images)
    assert logits.is_cuda
    assert_same_logits(logits.cpu(), logits_of(on_cpu))


def test_an_interrupted_task_gives_back_the_gpus_random_state():
    def interrupt(strategy):
        assert not torch.equal(torch.cuda.get_rng_state(), before)
        raise KeyboardInterrupt

    strategy = make(SinglePrompt, device="cuda", plugins=[Hooks(after_update=interrupt)])
    before, weights = torch.cuda.get_rng_state(), weights_of(strategy.model)
    with pytest.raises(KeyboardInterrupt):
        strategy.train(BENCHMARK.train_stream[0])
    assert torch.equal(torch.cuda.get_rng_state(), before)
    assert_close(weights_of(strategy.model), weights, rtol=0, atol=0)


def test_a_gpu_without_bf16_is_not_given_it(gpu_without_bf16):
    strategy = small(SinglePrompt, "cuda", precision="auto")
    assert strategy.model.backbone.dtype != torch.bfloat16
    strategy.train(BENCHMARK.train_stream[0])


def test_a_gpu_with_bf16_is_given_it():
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("needs a GPU with bf16")
    assert small(SinglePrompt, "auto", precision="auto").model.backbone.dtype == torch.bfloat16


def test_a_strategy_stays_on_the_second_gpu(second_gpu, tmp_path):
    def build():
        options = {"plugins": all_plugins(), "augment": CropAndFlip(0.6)}
        return small(DualPrompt, second_gpu, **options)

    first, second, untouched = build(), build(), torch.cuda.get_rng_state(0)
    first.train(BENCHMARK.train_stream[0])
    first.save(tmp_path)
    second.load(tmp_path)
    second.train(BENCHMARK.train_stream[1])
    second.eval(BENCHMARK.test_stream)
    tensors = [*second.model.parameters(), *second.model.buffers()]
    assert {tensor.device for tensor in tensors} == {second_gpu}
    assert torch.equal(torch.cuda.get_rng_state(0), untouched)


def test_the_command_line_picks_the_gpu_and_predicts_on_it(backbone_name, tmp_path, capsys):
    for number, (image, label) in enumerate(zip(*colour_images(4, 8), strict=True)):
        (tmp_path / f"images/{label}").mkdir(parents=True, exist_ok=True)
        to_pil_image(image).save(tmp_path / f"images/{label}/{number}.png")
    data, out = str(tmp_path / "images"), str(tmp_path / "run")
    options = ["--tasks", "2", "--epochs", "1", "--statistics.size", "64"]
    main(["run", "best", "--data", data, "--backbone", backbone_name, "--out", out, *options])
    assert torch.cuda.get_device_name() in (tmp_path / "run/results.json").read_text()
    capsys.readouterr()
    main(["predict", out, data, "--device", "cuda"])
    rows = list(csv.DictReader(capsys.readouterr().out.splitlines()))
    assert sum(row["image"].split("/")[-2] == row["class"] for row in rows) > 0.9 * 32


@pytest.mark.parametrize("method", [DualPrompt, CLIPPrompt, baselines.Naive])
def test_fp16_learns_what_fp32_does(method, gpu_without_bf16):
    steps = []
    for precision in ("fp32", "fp16"):
        strategy = small(method, "cuda", precision=precision)
        start = parameters_to_vector(strategy.model.parameters()).detach()
        strategy.train(BENCHMARK.train_stream[0])
        steps.append(parameters_to_vector(strategy.model.parameters()).detach() - start)
    assert 0 < (steps[1] - steps[0]).norm() < 0.05 * steps[0].norm()


def test_a_numbered_device_is_the_current_one_during_a_call(second_gpu):
    current = []
    note = Hooks(
        before_forward=lambda _: current.append(torch.cuda.current_device()),
        before_eval_forward=lambda _: current.append(torch.cuda.current_device()),
    )
    strategy = small(SinglePrompt, second_gpu, plugins=[note])
    strategy.train(BENCHMARK.train_stream[0])
    strategy.eval(BENCHMARK.test_stream[0])
    assert (current, torch.cuda.current_device()) == ([1, 1], 0)


def test_a_bad_step_of_fused_adam_changes_no_weight():
    after = []

    def spoil(strategy):
        strategy.loss = strategy.loss * torch.nan

    hooks = Hooks(before_backward=spoil, after_update=lambda s: after.append(weights_of(s.model)))
    strategy = small(SinglePrompt, "cuda", optimizer=None, plugins=[hooks])
    before = weights_of(strategy.model)
    with pytest.raises(FloatingPointError):
        strategy.train(BENCHMARK.train_stream[0])
    assert_close(after, [before], atol=0, rtol=0)


class NoFloat64OnDevice(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and result.dtype == torch.float64:
            assert not result.is_cuda, f"{func} made float64 on the device"
        return result


@pytest.mark.parametrize("online", [False, True])
def test_a_device_without_float64_such_as_apples_learns_alike(online, monkeypatch, tmp_path):
    def learn(device):
        first, second = (
            split_online_stream([task], 8, seed=0) if online else task
            for task in BENCHMARK.train_stream
        )
        for task in (first, second):
            plugins = all_plugins(consolidate_every=1)
            strategy = small(SinglePrompt, device, plugins=plugins, drift_limit=1.0)
            if task is second:
                strategy.load(tmp_path)
            strategy.train(task)
            strategy.save(tmp_path)
        load_model(tmp_path, backbone=tiny_vit(depth=2), device=device)(colour_images()[0])
        return logits_of(strategy)

    expected = learn("cpu")
    with pytest.raises(AssertionError, match="made float64"), NoFloat64OnDevice():
        learn("cuda")
    monkeypatch.setattr(hardware, "_WITHOUT_FLOAT64", {"cuda"})
    with NoFloat64OnDevice():
        assert_close(learn("cuda"), expected, atol=2e-3, rtol=0)


def test_a_step_of_dualprompt_with_projection_has_few_operations_outside_the_blocks():
    plugins = [GradientProjectionPlugin()]
    strategy = make(DualPrompt, device="cuda", precision="auto", plugins=plugins)
    first, second, _ = colour_benchmark().train_stream
    strategy.train(first)
    count = watch_last_step(strategy, second, OperationCount)
    assert 50 < count.kernels.total() < 150, str(count)
