"""Pre-train a small ViT on unlabelled images with a plain `fit`, then fine-tune it on labelled ones.

python examples/masked_patches.py --images=photos/ --labelled=parts/
"""

from absl import app, flags

import keras_vit as kv

IMAGES = flags.DEFINE_string("images", None, "A folder of images, which need no labels.", required=True)
LABELLED = flags.DEFINE_string("labelled", None, "A folder of class folders to fine-tune on afterwards.")
OUT = flags.DEFINE_string("out", "encoder.keras", "Where to save the encoder.")
STEPS = flags.DEFINE_integer("steps", 1000, "The paper takes a million, at a batch size of 4,096.")
BATCH_SIZE = flags.DEFINE_integer("batch_size", 32, "Images in one step.")

# Small enough for a CPU. The paper's model is kv.ViTB16(weights=None, include_top=False).
CONFIG = kv.ViTConfig(image_size=(32, 32), patch_size=4, width=64, depth=2, heads=2, mlp_width=128)


def main(_: list[str]) -> None:
    encoder = kv.VisionTransformer(CONFIG, include_top=False)
    predictor = kv.training.MaskedPatchPredictor(encoder)
    schedule = kv.training.WarmupDecay(2e-3, STEPS.value, warmup_steps=STEPS.value // 10)
    predictor.compile(kv.training.AdamW(schedule))
    batches = kv.data.training_batches(kv.data.unlabelled(IMAGES.value), encoder, batch_size=BATCH_SIZE.value)
    predictor.fit(batches, steps_per_epoch=STEPS.value, shuffle=False)
    encoder.save(OUT.value)

    if LABELLED.value:
        train, val = kv.data.from_folder(LABELLED.value, validation=0.2)
        model = kv.load_pretrained(OUT.value, classes=train.class_names)
        print(kv.training.fine_tune(model, train, val, epochs=1).report)


if __name__ == "__main__":
    app.run(main)
