"""ResNet50 learns real images: scikit-learn's 1,797 UCI digits, as an image folder, on XLA.

    .venv/bin/python tools/bench/resnet50_digits.py [key=value ...]

The harness holds out a fifth of each class. The baseline is logistic regression on the same split.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

from recipes.resnet50.images.listing import ImageList, list_images

TARGET = 0.85
KEYS = (
    "recipe=resnet50",
    "recipe.data.size=32",
    "recipe.data.augment=false",  # a mirrored digit is not that digit
    "recipe.zero_init_residual=true",
    "train.batch_size=32",
    "train.steps=60",
    "train.lr=0.02",
    # The rate ends low, so that batch norm's running statistics catch up with the weights.
    "train.warmup_steps=5",
    "train.decay_start=20",
    "train.decay_steps=40",
)


def write_digits(folder: Path) -> None:
    digits = load_digits()
    for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray((pixels * 255 / 16).astype(np.uint8))
        image.save(folder / str(label) / f"{number}.png")


def linear_accuracy(folder: Path) -> float:
    def arrays(images: ImageList) -> tuple[np.ndarray, list[int]]:
        pixels = [np.ravel(Image.open(images.path(number))) for number in range(len(images))]
        return np.array(pixels) / 255, list(images.labels)

    index = list_images(str(folder))
    model = LogisticRegression(max_iter=1000).fit(*arrays(index.train))
    return model.score(*arrays(index.held_out))


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, output = Path(name, "digits"), Path(name, "run")
        write_digits(folder)
        keys = [*KEYS, f"recipe.data.path={folder}", f"output={output}", *sys.argv[1:]]
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "harness", *keys], stdout=sys.stderr, check=True)
        seconds = time.perf_counter() - started
        metrics = json.loads((output / "result.json").read_text())["metrics"]
        linear = linear_accuracy(folder)

    top1 = metrics["top1"]
    print("| Work | Ours | Baseline | Ratio | Target |\n|---|---|---|---|---|")
    print(
        f"| top-1 on {metrics['eval_samples']} held-out digits, after {metrics['steps']} steps "
        f"({seconds:.0f} s in all) | {top1:.1%} | {linear:.1%} (logistic regression) "
        f"| {top1 / linear:.2f} | {TARGET:.0%} or more |"
    )
    sys.exit(0 if top1 >= TARGET else f"{top1:.1%} is below the target.")


if __name__ == "__main__":
    main()
