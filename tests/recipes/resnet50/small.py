"""A shallow ResNet, and pictures that it can tell apart."""

import numpy as np
from PIL import Image

from harness.checkpoint.storage import Folder, candidates_in
from harness.training.restore import Checkpoint

BLOCKS = [1, 1, 1, 1]
SMALL = ("recipe=resnet50", "recipe.model.blocks=[1,1,1,1]", "recipe.data.size=40")
COLOURS = {"blue": (30, 30, 220), "green": (30, 220, 30), "red": (220, 30, 30)}


def write_colours(folder, each=15):
    random = np.random.default_rng(0)
    for name, colour in COLOURS.items():
        (folder / name).mkdir(parents=True)
        for number in range(each):
            pixels = colour + random.integers(-30, 30, (12, 16, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{number}.png")
    return folder


def saved_weights(output):
    return Checkpoint(candidates_in(Folder(str(output)))[0]).whole()
