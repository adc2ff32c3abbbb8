"""The recipe on the eager runtime, against torchvision and torch.optim."""

import math
from dataclasses import replace

import pytest
import torch
from sklearn.metrics import top_k_accuracy_score
from torchvision import models, transforms

from harness.placement import Placement
from harness.runtime.eager import EagerRuntime
from recipes.resnet50.model import Network, normalised
from recipes.resnet50.recipe import ResNet50, ResNetEvaluation, places
from tests.recipes.resnet50.small import BLOCKS, SMALL, write_colours
from tests.training.export.training import ONE_CPU, worker_for


def task_for(*keys, **options):
    return ResNet50(worker_for(*SMALL, *keys, **options)[0])


def test_first_weights_are_torchvisions_from_a_private_generator():
    torch.manual_seed(1)
    theirs = models.resnet50().state_dict()
    before = torch.get_rng_state()
    ours = Network([3, 4, 6, 3], 1000).initial_weights(0, zero_init_residual=False)
    assert torch.equal(before, torch.get_rng_state())
    assert list(ours) == [name for name in theirs if "num_batches_tracked" not in name]
    for name, values in ours.items():
        assert values.shape == theirs[name].shape
        assert values.std().item() == pytest.approx(theirs[name].std().item(), rel=0.1), name
        assert values.mean().item() == pytest.approx(theirs[name].mean().item(), abs=0.02), name


def test_the_first_loss_is_near_ln_1000():
    task = task_for("recipe.model.blocks=[3,4,6,3]", "recipe.data.size=64", "train.batch_size=16")
    batch = next(task.batches(0))
    logits, _ = task.network.training_logits(task.initial_state(), batch["images"])
    loss = torch.nn.functional.cross_entropy(logits, batch["labels"].long())
    assert loss == pytest.approx(math.log(1000), abs=0.5)


def test_steps_equal_torchvision_with_torch_sgd():
    task = task_for("train.weight_decay=0.01")
    state, batch = task.initial_state(), next(task.batches(0))
    batch["mask"][-2:] = 0
    stock = models.ResNet(models.resnet.Bottleneck, BLOCKS)
    stock.load_state_dict({n: t for n, t in state.items() if not n.startswith("momentum.")})
    optimizer = torch.optim.SGD(stock.parameters(), lr=1e-3, momentum=0.9, weight_decay=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        logits = stock(batch["images"])
        loss = torch.nn.functional.cross_entropy(logits[:-2], batch["labels"][:-2].long())
        loss.backward()
        optimizer.step()
        assert task.step(state, batch, torch.tensor(1e-3)) == pytest.approx(loss.item(), rel=1e-4)
    for name in (*task.network.parameters, *task.network.statistics):
        torch.testing.assert_close(state[name], stock.state_dict()[name], rtol=1e-3, atol=1e-4)


# From running pytorch/xla's WarmupAndExponentialDecayScheduler with 1,171 steps an epoch.
UPSTREAM_RATES = {
    1: 0.00094885663,
    2: 0.00142328494,
    500: 0.237688585,
    1052: 0.499573015,
    1053: 0.5,
    1172: 0.5,
    23420: 0.5,
    23421: 0.1,
    46840: 0.1,
    46841: 0.02,
}


def test_the_schedule_is_upstreams():
    task = task_for("train.batch_size=1024")
    rates = {step: task.learning_rate(step) for step in UPSTREAM_RATES}
    assert rates == pytest.approx(UPSTREAM_RATES)


def test_the_loops_own_schedule_keys_are_not_ignored():
    assert task_for("train.warmup_steps=10").learning_rate(5) == 0.25


def test_a_fake_epoch_is_short_on_cpu_and_upstreams_on_tpu():
    tpu = Placement(device="tpu", reason="a test", devices=8, processes=4)
    assert task_for().steps_per_epoch == 10
    assert task_for(placement=tpu).steps_per_epoch == 1171


def test_fake_data_depends_on_the_seed_and_not_on_the_ranks():
    def share(rank, ranks, *keys):
        runtime = EagerRuntime(None)
        runtime.rank, runtime.ranks, runtime.devices = rank, ranks, ranks
        placement = replace(ONE_CPU, devices=ranks)
        return next(task_for(*keys, runtime=runtime, placement=placement).batches(0))

    whole, halves = share(0, 1), [share(rank, 2) for rank in range(2)]
    for name, values in whole.items():
        assert torch.equal(values, torch.cat([half[name] for half in halves]))
    assert len(whole["labels"].unique()) == 8
    assert not torch.equal(whole["images"], share(0, 1, "seed=1")["images"])
    zeros = share(0, 1, "recipe.data.fake=zeros")
    assert not normalised(zeros["images"]).any() and not zeros["labels"].any()


def test_pixels_are_normalised_as_torchvision_does():
    pixels = torch.arange(90, dtype=torch.uint8).mul(7).view(1, 5, 6, 3)
    stock = transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    torch.testing.assert_close(
        normalised(pixels)[0], stock(transforms.ToTensor()(pixels[0].numpy()))
    )


def test_top_1_and_top_5_equal_scikit_learns_without_the_padding():
    generator = torch.Generator().manual_seed(0)
    logits, labels = torch.randn(200, 10, generator=generator), torch.arange(200) % 10
    rows = torch.stack([places(logits, labels), torch.ones(200), torch.arange(200) < 150], 1)
    held_out = ResNetEvaluation(None)
    held_out.add(rows.numpy())
    metrics = held_out.metrics()
    for name, k in (("accuracy", 1), ("top1", 1), ("top5", 5)):
        assert metrics[name] == pytest.approx(top_k_accuracy_score(labels[:150], logits[:150], k=k))


def test_equal_scores_are_not_all_right():
    assert places(torch.zeros(3, 3), torch.arange(3)).tolist() == [0, 1, 2]


def test_a_folder_sets_the_classes_and_the_epoch(tmp_path):
    task = task_for(f"recipe.data.path='{write_colours(tmp_path)}'")
    assert task.initial_state()["fc.bias"].shape == (3,)
    assert task.steps_per_epoch == 5
