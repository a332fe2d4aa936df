import base64
import io

import numpy as np
import pytest
from PIL import Image

from keepgate_models import InputError, ModelError
from support.onnx_models import flatten_model, load

PIXELS = np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8)


def encoded(pixels, kind="PNG", mode=None, **options):
    image = Image.fromarray(pixels)
    (image.convert(mode) if mode else image).save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


@pytest.fixture
def build(tmp_path):
    def build(shape=("n", 3, 4, 6), dtype="float32", **image):
        path = flatten_model(tmp_path / "model.onnx", shape, dtype)
        return load(path, scores="logits", image=image)

    return build


def seen(model, example):
    return model.prepare(example)["x"][0]


@pytest.mark.parametrize(
    "form",
    [
        lambda file: file,
        lambda file: base64.b64encode(file).decode(),
        lambda file: base64.encodebytes(file).decode(),
        lambda file: base64.urlsafe_b64encode(file).decode().rstrip("="),
        lambda file: "data:image/png;base64," + base64.b64encode(file).decode(),
        lambda file: {"image": np.array([file], dtype=object)},
        lambda file: np.array([base64.b64encode(file)], dtype=object),
    ],
)
def test_a_file_in_any_form_is_scaled_and_normalised(build, form):
    mean, std = [0.1, 0.2, 0.3], [0.5, 0.25, 2]
    expected = ((PIXELS / 255 - mean) / std).transpose(2, 0, 1)
    model = build(mean=mean, std=std)
    assert seen(model, form(encoded(PIXELS))) == pytest.approx(expected, abs=1e-6)
    assert seen(model, expected.tolist()) == pytest.approx(expected, abs=1e-6)


def test_layout_and_channels_follow_the_model(build):
    file = encoded(PIXELS)
    assert np.array_equal(seen(build(("n", 4, 6, 3), "uint8"), file), PIXELS)
    bgr = build(("n", "h", "w", 3), size=(4, 6), channels="bgr", divide_by=1)
    assert np.array_equal(seen(bgr, file), PIXELS[..., ::-1])
    grey = PIXELS[..., 0]
    for shape in [("n", 1, 4, 6), ("n", 4, 6, 1), ("n", 4, 6), ("n", 24)]:
        model = build(shape, size=(4, 6), divide_by=1)
        assert seen(model, encoded(grey, mode="RGB")).ravel().tolist() == grey.ravel().tolist()


def test_the_shorter_side_is_resized_and_the_centre_cropped(build):
    doubled = PIXELS.repeat(2, 0).repeat(2, 1)
    model = build(("n", 2, 2, 3), "uint8", resize=4, interpolation="nearest")
    assert np.array_equal(seen(model, encoded(doubled)), PIXELS[1:3, 2:4])


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        ("JPEG", "RGB"),
        ("JPEG", "CMYK"),
        ("JPEG", "L"),
        ("PNG", "RGBA"),
        ("PNG", "P"),
        ("PNG", "LA"),
    ],
)
def test_every_colour_mode_gives_the_same_grey(build, kind, mode):
    file = encoded(np.full((9, 9, 3), 102, np.uint8), kind, mode)
    assert seen(build(), file) == pytest.approx(np.full((3, 4, 6), 0.4), abs=0.01)


def test_sixteen_bit_grey_is_scaled_not_clipped(build):
    file = encoded(np.full((4, 6), 102 * 257, np.uint16))
    assert seen(build(), file) == pytest.approx(np.full((3, 4, 6), 0.4))


def test_a_phone_photo_is_turned_upright(build):
    exif = Image.Exif()
    exif[0x0112] = 6
    file = encoded(np.rot90(PIXELS), exif=exif)
    assert np.array_equal(seen(build(("n", 4, 6, 3), "uint8"), file), PIXELS)


@pytest.mark.parametrize(
    ("example", "cause"),
    [
        ("photos/cat.png", "not its name or URL"),
        ("", "not a PNG, JPEG or WebP"),
        (base64.b64encode(encoded(PIXELS, "GIF")), "not a PNG, JPEG or WebP"),
        (encoded(PIXELS)[:60], "damaged"),
        (encoded(PIXELS, "JPEG")[:200], "damaged"),
        (encoded(np.zeros((40, 30), np.uint8))[:50], "30 x 40 pixels, over the cap of 1000"),
        (encoded(np.zeros((1, 100), np.uint8)), "so narrow.*600 x 6"),
    ],
    ids=lambda value: value if isinstance(value, str) else "file",
)
def test_a_bad_image_is_refused_by_cause(build, example, cause):
    with pytest.raises(InputError, match=cause):
        build(max_pixels=1000, resize=6).prepare(example)


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"size": 8}, r"8 x 8 pixels.*\[3, 4, 6\]"),
        ({"shape": ("n", 3, "h", "w")}, r"set edge\.image\.size"),
        ({"shape": ("n", "c", "h", "w"), "size": 4}, r"set edge\.image\.layout"),
        ({"mean": [0, 0]}, "1 or 3 values"),
        ({"resize": 5}, "smaller than the crop"),
        ({"dtype": "uint8", "mean": [0.5]}, "cannot be normalised"),
    ],
)
def test_preprocessing_that_cannot_fit_the_model_is_refused_at_start(build, keys, cause):
    with pytest.raises(ModelError, match=cause):
        build(**keys)


def test_preprocessing_is_part_of_the_fingerprint_and_the_cap_is_not(build):
    assert build(mean=[0.5]).fingerprint == build(mean=[0.5], max_pixels=99).fingerprint
    assert build(mean=[0.5]).fingerprint != build(mean=[0.4]).fingerprint


def test_a_large_input_is_thinned_for_the_novelty_score(build):
    model = build(("n", 3, 64, 64))
    assert model.run([model.prepare(encoded(PIXELS))]).features.shape == (1, 4096)
