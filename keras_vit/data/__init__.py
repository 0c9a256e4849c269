"""Images and labels: reading them, splitting them, and batching them for `model.fit`."""

from keras_vit.data.any_images import iter_images
from keras_vit.data.augment.augmentation import Augmentation
from keras_vit.data.augment.randaugment import RandAugment
from keras_vit.data.dataset import Dataset
from keras_vit.data.images.decode import ImageError, load_image
from keras_vit.data.images.preprocess import prepare_image
from keras_vit.data.leaks import find_duplicates
from keras_vit.data.pipeline.batches import default_processes, evaluation_batches, training_batches
from keras_vit.data.readers.any_source import open_source, open_test_set
from keras_vit.data.readers.arrays import from_arrays, unlabelled
from keras_vit.data.readers.csv import from_csv
from keras_vit.data.readers.folder import from_folder
from keras_vit.data.readers.imagenet_real import imagenet_real
from keras_vit.data.readers.tfds import from_tfds
from keras_vit.data.readers.vtab import VTAB_TASKS, from_vtab
from keras_vit.data.reading import check_readable
from keras_vit.models.graph.input_spec import InputSpec

__all__ = [
    "VTAB_TASKS",
    "Augmentation",
    "Dataset",
    "ImageError",
    "InputSpec",
    "RandAugment",
    "check_readable",
    "default_processes",
    "evaluation_batches",
    "find_duplicates",
    "from_arrays",
    "from_csv",
    "from_folder",
    "from_tfds",
    "from_vtab",
    "imagenet_real",
    "iter_images",
    "load_image",
    "open_source",
    "open_test_set",
    "prepare_image",
    "training_batches",
    "unlabelled",
]
