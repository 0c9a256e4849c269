"""The jobs of `commands.py`, as a user of transformers would write them."""

from __future__ import annotations

import json
import sys
from pathlib import Path

import torch
import transformers
from PIL import Image


def classify(photos: str) -> list[object]:
    paths = sorted(map(str, Path(photos).iterdir())) if Path(photos).is_dir() else [photos]
    pipeline = transformers.pipeline("image-classification", "google/vit-base-patch16-224")
    indices = pipeline.model.config.label2id
    return [
        {"source": path, "top": [{"index": indices[each["label"]]} for each in top]}
        for path, top in zip(paths, pipeline(paths, batch_size=8), strict=True)
    ]


def fine_tune(folder: str, out: str) -> None:
    """One pass from a zero head: SGD with momentum at 0.03, cosine decay, clipping at 1, batches of 16."""
    paths = sorted(Path(folder).glob("*/*"), key=lambda path: path.name)
    names, source = sorted({path.parent.name for path in paths}), "google/vit-base-patch16-224-in21k"
    processor = transformers.AutoImageProcessor.from_pretrained(source)
    model = transformers.ViTForImageClassification.from_pretrained(source, id2label=dict(enumerate(names)))
    torch.nn.init.zeros_(model.classifier.weight)
    model = model.to(device := "cuda" if torch.cuda.is_available() else "cpu").train()
    batches = [paths[start : start + 16] for start in range(0, len(paths), 16)]
    optimizer = torch.optim.SGD(model.parameters(), 0.03, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(batches))
    for batch in batches:
        inputs = processor([Image.open(path) for path in batch], return_tensors="pt").to(device)
        labels = torch.tensor([names.index(path.parent.name) for path in batch], device=device)
        model(**inputs, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.save_pretrained(out)
    processor.save_pretrained(out)


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
