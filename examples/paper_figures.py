"""The paper's Figures 6 and 7, from released weights. Like the paper, it measures distances on 128 photos.

pip install ".[jax,plot]"
python examples/paper_figures.py --photos=photos/ --out=figures

The paper's filters and positions are L/32's; its nearest release is google/vit-large-patch32-224-in21k.
"""

import itertools
from pathlib import Path

from absl import app, flags, logging

import keras_vit as kv
from keras_vit import inspection
from keras_vit.inspection import plots

PHOTOS = flags.DEFINE_string("photos", str(Path(__file__).with_name("cat.jpg")), "A photo or a folder.")
OUT = flags.DEFINE_string("out", "figures", "The folder for the figures.")
WEIGHTS = flags.DEFINE_string("weights", "google/vit-base-patch16-224", "A hub id or a checkpoint.")


def main(_: list[str]) -> None:
    logging.set_verbosity(logging.WARNING)  # absl would show every request of a download.
    model = kv.load_pretrained(WEIGHTS.value)
    photos = [photo for _, photo in itertools.islice(kv.data.iter_images(PHOTOS.value), 128)]
    rollout = inspection.on_photo(model, photos[0], inspection.attention_rollout(model, photos[0])[0])
    figures = {
        "6_attention": plots.overlay(photos[0], {"attention": rollout}),
        "7_filters": plots.filters(inspection.filter_components(model)),
        "7_positions": plots.positions(inspection.position_similarity(model)),
        "7_distances": plots.distances(inspection.attention_distance(model, photos)),
    }
    for name, figure in figures.items():
        plots.save(figure, path := Path(OUT.value, f"figure_{name}.png"))
        print(path)


if __name__ == "__main__":
    app.run(main)
