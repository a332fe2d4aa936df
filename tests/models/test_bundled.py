import numpy as np
import pytest

from keepgate_models import ModelError
from keepgate_models.bundled import FASHION_LABELS, fashion_test_sample, model_path
from keepgate_models.fashion import DEBIAN_FOLDER, load_fashion, to_pixels
from support.onnx_models import answer, load

FLOORS = {"fashion-relu": 0.87, "fashion-cnn": 0.92, "fashion-yat": 0.82}


def accuracy(name, images, labels):
    model = load(model_path(name))
    parts = np.array_split(to_pixels(images), len(images) // 100)
    return np.mean([p for part in parts for p in answer(model, *part).predictions] == labels)


@pytest.mark.parametrize("name", FLOORS)
def test_the_card_states_the_accuracy_on_the_bundled_images(name):
    measured = accuracy(name, *fashion_test_sample())
    assert measured >= FLOORS[name]
    assert measured == pytest.approx(stated(name, "Bundled"), abs=1e-3)


def stated(name, row):
    card = model_path(name).with_suffix(".md").read_text().splitlines()
    line = next(line for line in card if line.startswith(f"| {row}"))
    return float(line.split("|")[-2].strip(" %")) / 100


@pytest.mark.slow
@pytest.mark.skipif(not DEBIAN_FOLDER.is_dir(), reason="needs Debian's dataset-fashion-mnist")
@pytest.mark.parametrize("name", FLOORS)
def test_the_card_states_the_accuracy_on_the_whole_test_set(name):
    data = load_fashion()
    assert [len(s.labels) for s in (data.train, data.held_out, data.test)] == [55000, 5000, 10000]
    assert np.array_equal(fashion_test_sample()[0], data.test.images[:5000])
    measured = accuracy(name, data.test.images, data.test.labels)
    assert measured >= FLOORS[name]
    assert measured == pytest.approx(stated(name, "Test"), abs=1e-3)


def test_an_image_may_be_flat_or_nested_and_yat_names_its_kernel_match():
    image = fashion_test_sample()[0][0] / 255
    model = load(model_path("fashion-yat"), labels=FASHION_LABELS)
    output = answer(model, image.tolist(), image.ravel().tolist(), np.zeros(784))
    assert output.predictions[:2] == ["ankle-boot"] * 2
    assert output.outputs["kernel_match"][0] > output.outputs["kernel_match"][2]


def test_unscaled_pixels_keep_their_accuracy_but_pin_the_confidence_and_inflate_the_logits():
    images, labels = (part[:500] for part in fashion_test_sample())
    model = load(model_path("fashion-relu"))
    scaled, unscaled = answer(model, *to_pixels(images)), answer(model, *images)
    assert np.mean(unscaled.predictions == labels) > 0.75
    assert np.median(unscaled.confidence) == 1
    assert np.median(unscaled.logits.max(1)) > 10 * scaled.logits.max()


def test_missing_files_say_what_to_do(tmp_path):
    with pytest.raises(ModelError, match="fashion-relu"):
        model_path("fashion")
    with pytest.raises(FileNotFoundError, match="dataset-fashion-mnist"):
        load_fashion(tmp_path)
