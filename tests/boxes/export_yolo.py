"""Exports YOLO models with Ultralytics, and saves the boxes that it finds in each photo.

It runs in the exporters' Python, in an empty folder. The weights are random, so the boxes mean
nothing: they are only there to be decoded alike.
"""

import json
import shutil
from pathlib import Path

import torch
from PIL import Image
from ultralytics import YOLO
from ultralytics.utils import ASSETS

SIZE = 320
EXPORTS = {
    "yolo11": ("yolo11n.yaml", {}),
    "yolo11-free-size": ("yolo11n.yaml", {"dynamic": True}),
    "yolo11-suppressed": ("yolo11n.yaml", {"nms": True, "conf": 0.05}),
    "yolo26": ("yolo26n.yaml", {"nms": False}),
}


def save_photos():
    Path("photos").mkdir()
    for name in ("bus", "zidane"):
        photo = Image.open(ASSETS / f"{name}.jpg")
        photo.save(f"photos/{name}.png")
        photo.crop((100, 50, 311, 187)).save(f"photos/{name}-small.png")
    return sorted(Path("photos").iterdir())


def random_model(config):
    """Fresh weights give every place the same tiny score, so the scores are spread out."""
    torch.manual_seed(0)
    yolo = YOLO(config)
    for name, layer in yolo.model.named_modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum, layer.eps = 1.0, 1e-6
            # A small gain keeps the network nearly linear, and so calm under rounding.
            torch.nn.init.constant_(layer.weight, 0.1)
        elif isinstance(layer, torch.nn.Conv2d) and layer.bias is not None:
            torch.nn.init.normal_(layer.weight, std=1.5)
            torch.nn.init.constant_(layer.bias, -5.0 if "cv3" in name else 0.0)
    pixels = [Image.open(photo).resize((SIZE, SIZE)).tobytes() for photo in photos]
    batch = torch.frombuffer(bytearray(b"".join(pixels)), dtype=torch.uint8)
    with torch.no_grad():
        yolo.model.train()(batch.reshape(-1, SIZE, SIZE, 3).permute(0, 3, 1, 2) / 255)
    yolo.model.eval()
    yolo.model.names = {index: f"thing{index}" for index in range(80)}
    return yolo


photos = save_photos()
for name, (config, options) in EXPORTS.items():
    exported = random_model(config).export(format="onnx", imgsz=SIZE, simplify=False, **options)
    shutil.move(exported, f"{name}.onnx")
    found = {
        photo.name: YOLO(f"{name}.onnx").predict(photo, imgsz=SIZE, rect=False, conf=0.05)[0]
        for photo in photos
    }
    boxes = {photo: result.summary() for photo, result in found.items()}
    Path(f"{name}.json").write_text(json.dumps(boxes))
