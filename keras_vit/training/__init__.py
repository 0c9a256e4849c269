"""Fine-tuning and pre-training through `model.fit`: whole recipes, and their pieces for your own code."""

from keras_vit.devices.cluster import distribute
from keras_vit.models.logits import logits_of
from keras_vit.probes.head import start_from_probe
from keras_vit.training.engine.loop import Diverged
from keras_vit.training.engine.result import Result
from keras_vit.training.engine.train import train
from keras_vit.training.objectives.distillation import Distiller
from keras_vit.training.objectives.losses import SigmoidCrossEntropy, SoftmaxCrossEntropy
from keras_vit.training.objectives.mae import MaskedAutoencoder
from keras_vit.training.objectives.masked_patches import MaskedPatchPredictor
from keras_vit.training.objectives.pseudo_labels import with_pseudo_labels
from keras_vit.training.optim.layerwise import freeze_all_but_last, layer_rate_scales
from keras_vit.training.optim.optimizers import AdamW, Momentum
from keras_vit.training.optim.schedules import WarmupDecay
from keras_vit.training.recipes.presets import RECIPES, get_recipe
from keras_vit.training.recipes.recipe import Recipe
from keras_vit.training.workflows.command_line import command_line
from keras_vit.training.workflows.fine_tune import fine_tune
from keras_vit.training.workflows.job import Job
from keras_vit.training.workflows.noisy_student import noisy_student
from keras_vit.training.workflows.sweeps import repeat, sweep
from keras_vit.training.workflows.table2 import table2
from keras_vit.training.workflows.vtab import vtab

__all__ = [
    "RECIPES",
    "AdamW",
    "Distiller",
    "Diverged",
    "Job",
    "MaskedAutoencoder",
    "MaskedPatchPredictor",
    "Momentum",
    "Recipe",
    "Result",
    "SigmoidCrossEntropy",
    "SoftmaxCrossEntropy",
    "WarmupDecay",
    "command_line",
    "distribute",
    "fine_tune",
    "freeze_all_but_last",
    "get_recipe",
    "layer_rate_scales",
    "logits_of",
    "noisy_student",
    "repeat",
    "start_from_probe",
    "sweep",
    "table2",
    "train",
    "vtab",
    "with_pseudo_labels",
]
