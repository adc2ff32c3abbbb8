import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, PngImagePlugin
from torchvision import transforms as reference

from harness.errors import InputError
from recipes.resnet50.images import transforms


def noise(width, height):
    return Image.fromarray(
        np.random.default_rng(0).integers(256, size=(height, width, 3), dtype="u1")
    )


@pytest.mark.parametrize("shape", [(500, 375), (333, 500), (256, 256), (28, 28), (9, 301)])
@pytest.mark.parametrize(("size", "resize"), [(224, 256), (32, 36)])
def test_the_evaluation_crop_is_torchvisions(shape, size, resize):
    image = noise(*shape)
    expected = reference.CenterCrop(size)(reference.Resize(resize)(image))
    difference = np.asarray(transforms.centre_crop(image, size), int) - np.asarray(expected)
    # Rounding only: on noise, a shift by a fraction of a pixel would differ by tens.
    assert np.abs(difference).max() <= 1


@pytest.mark.parametrize("shape", [(500, 375), (40, 1000), (1, 1)])
def test_random_crops_are_distributed_like_torchvisions(shape):
    image, random = Image.new("RGB", shape), np.random.default_rng(0)
    crop = reference.RandomResizedCrop(224)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        drawn = [crop.get_params(image, crop.scale, crop.ratio) for _ in range(1500)]
    expected = [(left, top, left + across, top + down) for top, left, down, across in drawn]
    ours = [transforms.random_box(*shape, random) for _ in range(1500)]
    quantiles = [np.quantile(boxes, [0.1, 0.5, 0.9], axis=0) for boxes in (ours, expected)]
    assert (np.abs(quantiles[0] - quantiles[1]) <= 0.05 * np.array(shape * 2)).all()


def test_half_of_the_training_crops_are_mirrored():
    ramp = Image.linear_gradient("L").transpose(Image.Transpose.TRANSPOSE)
    random = np.random.default_rng(0)
    crops = np.array([transforms.random_crop_and_flip(ramp, 4, random) for _ in range(400)])
    assert np.mean(crops[:, 0, 0] > crops[:, 0, -1]) == pytest.approx(0.5, abs=0.08)


def palette():
    image = Image.new("P", (8, 8), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return image


@pytest.mark.parametrize(
    ("name", "image", "options", "colour"),
    [
        ("grey.jpg", Image.new("L", (8, 8), 90), {}, (90, 90, 90)),
        ("bits.png", Image.new("1", (8, 8), 1), {}, (255, 255, 255)),
        ("cmyk.jpg", Image.new("CMYK", (8, 8), (0, 255, 255, 0)), {}, (255, 0, 0)),
        ("opaque.png", Image.new("RGBA", (8, 8), (10, 20, 30, 255)), {}, (10, 20, 30)),
        ("half.png", Image.new("RGBA", (8, 8), (0, 0, 255, 128)), {}, (127, 127, 255)),
        ("palette.gif", palette(), {}, (10, 20, 30)),
        ("clear.png", palette(), {"transparency": 1}, (255, 255, 255)),
        ("deep.png", Image.new("I;16", (8, 8), 100 * 257), {}, (100, 100, 100)),
        ("deep.tif", Image.new("I;16", (8, 8), 100 * 257), {}, (100, 100, 100)),
        ("misnamed.jpg", Image.new("RGB", (8, 8), (1, 2, 3)), {"format": "PNG"}, (1, 2, 3)),
    ],
)
def test_every_kind_of_image_comes_out_in_its_colour(tmp_path, name, image, options, colour):
    image.save(tmp_path / name, **options)
    pixels = np.asarray(transforms.open_rgb(tmp_path / name))
    assert pixels.shape == (8, 8, 3)
    assert (pixels == colour).all()


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_a_photo_taken_sideways_is_turned_upright(tmp_path, name):
    upright = np.asarray(Image.linear_gradient("L").resize((16, 32)).convert("RGB"))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / name, exif=exif)
    assert np.abs(np.asarray(transforms.open_rgb(tmp_path / name), int) - upright).max() < 8


def much_xmp():
    chunks = PngImagePlugin.PngInfo()
    chunks.add_itxt("XML:com.adobe.xmp", "<rdf:li/>" * 170_000, zip=True)
    return chunks


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.png", {"exif": b"Exif\0\0not a TIFF header"}),
        ("a.webp", {"exif": b"Exif\0\0not a TIFF header", "lossless": True}),
        ("a.png", {"pnginfo": much_xmp()}),
    ],
)
def test_odd_metadata_does_not_cost_whole_pixels(tmp_path, name, options):
    noise(8, 8).save(tmp_path / name, **options)
    assert np.array_equal(transforms.open_rgb(tmp_path / name), noise(8, 8))


@pytest.mark.parametrize("kept", [0, 10, 1000])
def test_a_damaged_file_is_named(tmp_path, kept):
    path = tmp_path / "cut.jpg"
    noise(64, 64).save(path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(InputError, match=r"cut\.jpg"):
        transforms.open_rgb(path)
