import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from keepgate_models import InputError, photo
from keepgate_models.inputs import image as image_input
from support.onnx_models import flatten_model, load
from support.photos import as_text, ramps, saved


@pytest.fixture
def build(tmp_path):
    path = flatten_model(tmp_path / "model.onnx", ("n", 20, 30, 3), "uint8")
    return lambda **image: load(path, scores="logits", image=image)


def seen(model, file):
    return model.prepare(file)["x"][0].astype(int)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["PNG", "WEBP"])
def test_every_orientation_is_undone_as_pillow_undoes_it(build, kind, orientation):
    file = saved(ramps(30, 20), kind, orientation, lossless=True)
    assert np.array_equal(ImageOps.exif_transpose(Image.open(io.BytesIO(file))), ramps(30, 20))
    assert np.array_equal(seen(build(), as_text(file)), ramps(30, 20))


@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
@pytest.mark.parametrize("framing", [{}, {"resize": 32}, {"letterbox": True}])
def test_a_reduced_decode_shows_the_same_picture(build, monkeypatch, orientation, framing):
    monkeypatch.setattr(image_input, "LARGE_PIXELS", 10_000)
    decoded, in_mode = [], photo._in_mode
    monkeypatch.setattr(photo, "_in_mode", lambda i, m: decoded.append(i.size) or in_mode(i, m))
    file = saved(ramps(401, 297), orientation=orientation, quality=95)
    reduced, full = build(**framing, reduced_decode=True), build(**framing)
    assert np.abs(seen(reduced, file) - seen(full, file)).mean() < 1.5
    assert [max(size) for size in decoded] == [51, 401]
    assert reduced.fingerprint != full.fingerprint


def test_a_photo_of_ordinary_size_is_decoded_in_full(build):
    file = saved(ramps(640, 480))
    assert np.array_equal(seen(build(), file), seen(build(reduced_decode=True), file))


def test_spelling_out_the_full_decode_keeps_the_fingerprint(build):
    assert build(reduced_decode=False).fingerprint == build().fingerprint


def test_a_bad_webp_is_refused_by_cause(build):
    file = saved(ramps(30, 20), "WEBP")
    with pytest.raises(InputError, match="damaged"):
        seen(build(), file[:40])
    with pytest.raises(InputError, match=r"counts twice.*30 x 20.*max_pixels"):
        seen(build(max_pixels=1000), file)


def test_a_stretch_may_come_before_the_crop_which_may_round_down(build):
    file = saved(ramps(33, 23), "PNG")
    assert np.array_equal(seen(build(resize=(23, 33)), file), ramps(33, 23)[2:22, 2:32])
    down = build(resize=(23, 33), crop_rounding="down")
    assert np.array_equal(seen(down, file), ramps(33, 23)[1:21, 1:31])
