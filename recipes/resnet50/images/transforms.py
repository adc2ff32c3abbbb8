"""Decoding, and the usual ImageNet crops on Pillow alone.

torchvision's random transforms draw from torch's global generator, which ranks may share.
"""

import math
from contextlib import suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin

from harness.errors import InputError

# Pillow goes by content, not by suffix, and would hand some other formats to outside programs.
FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
BILINEAR = Image.Resampling.BILINEAR
CROP_AREA = (0.08, 1.0)
CROP_RATIO = (3 / 4, 4 / 3)
CROP_ATTEMPTS = 10

# Pillow refuses a PNG with over 1 MB of packed metadata, and editors write more XMP than that.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY


def open_rgb(path: Path) -> Image.Image:
    """Decode an image as a viewer shows it: upright, 8 bits a channel, and on white."""
    try:
        with Image.open(path, formats=FORMATS) as image:
            image.load()
            # The pixels are whole by now, and a viewer passes over EXIF that it cannot read.
            with suppress(Exception):
                ImageOps.exif_transpose(image, in_place=True)
            return _to_rgb(image)
    except Exception as error:  # Pillow's decoders raise many kinds for a damaged file.
        raise InputError(
            f"Cannot read the image {path}: {error}. Replace the file or remove it."
        ) from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode == "F":
        raise ValueError("its pixels are floats, of unknown range, and not 8 or 16 bits")
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit grey at 255, which leaves it almost all white.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode in ("RGBA", "LA", "PA") or "transparency" in image.info:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def plain_resize(image: Image.Image, size: int) -> Image.Image:
    return image.resize((size, size), BILINEAR)


def centre_crop(image: Image.Image, size: int) -> Image.Image:
    """Return the middle of the image once its short side is size * 256 / 224."""
    short = size * 256 // 224
    spans = []
    for side in image.size:
        resized = short * side // min(image.size)
        margin = round((resized - size) / 2)
        spans.append((margin * side / resized, (margin + size) * side / resized))
    (left, right), (top, bottom) = spans
    # Only the part that is kept is resized, so a long thin image costs no more than any other.
    return image.resize((size, size), BILINEAR, box=(left, top, right, bottom))


def random_crop_and_flip(image: Image.Image, size: int, random: np.random.Generator) -> Image.Image:
    image = plain_resize(image.crop(random_box(*image.size, random)), size)
    return ImageOps.mirror(image) if random.random() < 0.5 else image


def random_box(width: int, height: int, random: np.random.Generator) -> tuple[int, int, int, int]:
    """Draw left, top, right and bottom as torchvision's RandomResizedCrop does."""
    narrowest, widest = CROP_RATIO
    for _ in range(CROP_ATTEMPTS):
        area = width * height * random.uniform(*CROP_AREA)
        ratio = math.exp(random.uniform(math.log(narrowest), math.log(widest)))
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            left = int(random.integers(width - across + 1))
            top = int(random.integers(height - down + 1))
            break
    else:
        across, down = min(width, round(height * widest)), min(height, round(width / narrowest))
        left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down
