"""What a 12-megapixel JPEG costs a gateway: in time, and in bytes sent to the cloud.

A whole request on loopback, with its commit, is timed in turn with the least that any program must
do: Pillow's decode at an eighth of the size, and one run of the model.
"""

import argparse
import base64
import http.client
import io
import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx
import numpy as np
from PIL import Image

from keepgate.config.load import load_config
from keepgate_loadtest.child import ChildGateway
from keepgate_loadtest.studies.faulty_cloud import FaultyCloud, reply
from keepgate_models import ModelSettings, load_model
from keepgate_models.bundled import model_path

SIZE = (4032, 3024)
MAX_SIDE = 1024
Upload = tuple[bytes, dict[str, str]]


def synthetic_photo(size: tuple[int, int] = SIZE) -> bytes:
    """Equal detail at every scale, as in nature, saved on its side as a phone would."""
    random = np.random.default_rng(0)
    planes = []
    for strength, finest in ((14, 0), (5, 3), (5, 3)):
        total = np.full(size[::-1], 128, np.float32)
        for octave in range(finest, 10):
            shape = [max(side >> octave, 2) for side in size[::-1]]
            # A lens softens the finest detail.
            noise = random.standard_normal(shape, np.float32) * strength * min(1, 0.25 + octave / 6)
            total += np.asarray(Image.fromarray(noise).resize(size, Image.Resampling.BILINEAR))
        planes.append(Image.fromarray(total.clip(0, 255).astype(np.uint8)))
    (exif := Image.Exif())[0x0112] = 6
    Image.merge("YCbCr", planes).save(file := io.BytesIO(), "JPEG", quality=92, exif=exif)
    return file.getvalue()


def uploads(photo: bytes) -> dict[str, Upload]:
    form = httpx.Request("POST", "/", files={"input": ("photo.jpg", photo)})
    return {
        "raw": (photo, {}),
        "form": (form.read(), {"Content-Type": form.headers["Content-Type"]}),
        "base64": (json.dumps({"input": base64.b64encode(photo).decode()}).encode(), {}),
    }


def post(connection: http.client.HTTPConnection, upload: Upload, outcome: str) -> None:
    connection.request("POST", "/v1/predict", *upload)
    answer = json.load(connection.getresponse())
    if answer.get("outcome") != outcome:
        raise RuntimeError(f"the photo was not {outcome}: {answer}")


def decode(photo: bytes, mode: str, reduced: bool) -> None:
    image = Image.open(io.BytesIO(photo))
    if reduced:
        image.draft(mode, (1, 1))
    image.load()


def medians(jobs: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """In milliseconds. The jobs take turns, after one round to warm up."""
    taken: dict[str, list[float]] = {name: [] for name in jobs}
    for _ in range(rounds + 1):
        for name, job in jobs.items():
            started = time.perf_counter()
            job()
            taken[name].append(1000 * (time.perf_counter() - started))
    return {name: statistics.median(times[1:]) for name, times in taken.items()}


def serve(folder: Path, edge: dict[str, Any], **sections: Any) -> ChildGateway:
    (config := folder / "keepgate.yaml").write_text(json.dumps({"edge": edge, **sections}))
    return ChildGateway(config)


def measure(photo: bytes, edge: dict[str, Any], rounds: int, folder: Path) -> None:
    model = load_model(ModelSettings.model_validate(edge))
    prepared = model.prepare(photo)
    mode = "L" if edge["image"].get("channels") == "grey" else "RGB"
    bodies = uploads(photo)
    with serve(folder, edge, policy={"high": 0}) as gateway:
        connection = http.client.HTTPConnection("127.0.0.1", gateway.port)
        jobs: dict[str, Callable[[], object]] = {
            "model": partial(model.run, [prepared]),
            "reduced decode": partial(decode, photo, mode, True),
            "full decode": partial(decode, photo, mode, False),
        }
        jobs |= {name: partial(post, connection, body, "kept") for name, body in bodies.items()}
        times = medians(jobs, rounds)
        connection.close()
    least = times["model"] + times["reduced decode"]
    for name, taken in times.items():
        ratio = f"  {taken / least:.2f} x the reduced decode plus the model" * (name in bodies)
        print(f"{name:<15}{taken:7.1f} ms{ratio}")

    with FaultyCloud(reply({"prediction": model.run([prepared]).predictions[0]})) as cloud:
        link = {"url": cloud.url, "image": {"max_side": MAX_SIDE}}
        with serve(folder, edge, policy={"high": "never"}, cloud=link) as gateway:
            connection = http.client.HTTPConnection("127.0.0.1", gateway.port)
            job = partial(post, connection, bodies["raw"], "escalated")
            taken = medians({"escalation": job}, min(rounds, 5))["escalation"]
            connection.close()
        sent = len(cloud.calls[-1].body)
    print(
        f"escalated at {MAX_SIDE} pixels in {taken:.0f} ms: a body of {sent:,} bytes, "
        f"{sent / len(photo):.1%} of the photo's {len(photo):,}"
    )


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photo", type=Path, help="your own JPEG (default: a synthetic one)")
    parser.add_argument("-c", "--config", type=Path, help="take the edge model from this config")
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args(arguments)
    image = {"size": 28, "channels": "grey", "reduced_decode": True}
    edge = {"model": str(model_path("fashion-cnn")), "image": image}
    if args.config:
        edge = load_config(args.config).edge.model_dump(mode="json", exclude_unset=True)
    photo = args.photo.read_bytes() if args.photo else synthetic_photo()
    with TemporaryDirectory() as folder:
        measure(photo, edge, args.rounds, Path(folder))


if __name__ == "__main__":
    main()
