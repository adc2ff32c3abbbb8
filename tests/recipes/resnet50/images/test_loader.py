import itertools
import threading
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

from harness.errors import InputError
from recipes.resnet50.images import transforms
from recipes.resnet50.images.listing import list_images
from recipes.resnet50.images.loader import BATCHES_AHEAD, ImageBatches


@pytest.fixture
def index(tmp_path):
    """Red holds each image's number, whose parity is its class. Green and blue are noise."""
    random = np.random.default_rng(0)
    for split, number in itertools.product(["train", "val"], range(10)):
        pixels = random.integers(256, size=(20, 30, 3), dtype=np.uint8)
        pixels[..., 0] = number
        folder = tmp_path / split / str(number % 2)
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return list_images(str(tmp_path))


def batches(index, **changes):
    settings = {"training": True, "size": 8, "augment": True, "seed": 3, "global_batch": 4}
    return ImageBatches(index, **settings | {"rank": 0, "ranks": 1, "workers": 2} | changes)


def take(source, steps, start=0):
    with closing(source.iterate(start)) as stream:
        taken = list(itertools.islice(stream, steps))
    return {key: np.stack([batch[key] for batch in taken]) for key in taken[0]}


def numbers(taken):
    return taken["images"][:, :, 0, 0, 0][taken["mask"] == 1].tolist()


def test_each_epoch_has_every_image_once_in_a_new_order(index):
    source = batches(index)
    assert source.batches_per_epoch == 3
    taken = take(source, 6)
    first, second = numbers(taken)[:10], numbers(taken)[10:]
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert first != numbers(take(batches(index, seed=4), 3))
    assert np.array_equal(taken["labels"], taken["images"][:, :, 0, 0, 0] % 2)
    assert taken["mask"][2].tolist() == [1, 1, 0, 0]
    assert taken["images"][2, 2:, 0, 0, 0].tolist() == first[:2]


def test_held_out_images_come_once_in_order_padded_and_masked(index):
    taken = take(batches(index, training=False), 99)
    assert numbers(taken) == [0, 2, 4, 6, 8, 1, 3, 5, 7, 9]
    assert {key: (value.dtype, value.shape) for key, value in taken.items()} == {
        "images": (np.uint8, (3, 4, 8, 8, 3)),
        "labels": (np.int32, (3, 4)),
        "mask": (np.float32, (3, 4)),
    }
    expected = transforms.centre_crop(Image.open(index.held_out.path(0)), 8)
    assert np.array_equal(taken["images"][0, 0], expected)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("ranks", [2, 4])
def test_the_ranks_shares_make_up_the_same_global_batches(index, training, ranks):
    whole = take(batches(index, training=training), 5)
    shares = [
        take(batches(index, training=training, rank=rank, ranks=ranks, workers=1), 5)
        for rank in range(ranks)
    ]
    for key in whole:
        assert np.array_equal(np.concatenate([share[key] for share in shares], 1), whole[key])


@pytest.mark.parametrize("start", [2, 3, 4])
def test_a_resumed_run_sees_the_same_pixels(index, start):
    unbroken = take(batches(index), 8)["images"]
    assert np.array_equal(take(batches(index), 8 - start, start)["images"], unbroken[start:])


@pytest.mark.parametrize(("augment", "versions"), [(True, 3), (False, 1)])
def test_only_augmentation_changes_an_image_between_epochs(index, augment, versions):
    images = take(batches(index, augment=augment, global_batch=10), 3)["images"]
    assert len({image.tobytes() for image in images[images[:, :, 0, 0, 0] == 7]}) == versions


def test_prefetch_is_bounded_and_closing_stops_its_threads(index, monkeypatch):
    opened, open_rgb = [], transforms.open_rgb
    monkeypatch.setattr(transforms, "open_rgb", lambda path: opened.append(path) or open_rgb(path))
    take(batches(index), 1)
    assert 4 <= len(opened) <= 4 * (1 + BATCHES_AHEAD)
    assert not [each for each in threading.enumerate() if each.name.startswith("images")]


def test_a_corrupt_image_is_named_to_the_caller(index):
    index.train.path(9).write_text("<html>not found</html>")
    with pytest.raises(InputError, match=r"train/1/9\.png"):
        take(batches(index), 3)
