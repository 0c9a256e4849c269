"""The layers of the models, each usable and serialisable alone."""

from keras_vit.layers.attention import Attention
from keras_vit.layers.class_token import ClassToken, DistillationToken, RegisterTokens
from keras_vit.layers.efficientnet import ConvNorm, MBConv
from keras_vit.layers.heads import ClassifierHead, DistillationHead, Predictions, PreLogits, Projection
from keras_vit.layers.layer_scale import LayerScale
from keras_vit.layers.lora import LowRank
from keras_vit.layers.mlp import Mlp
from keras_vit.layers.patch_dropout import PatchDropout
from keras_vit.layers.patch_embedding import PatchEmbedding, PatchGrid
from keras_vit.layers.patch_masking import PatchMasking
from keras_vit.layers.pooling import AttentionPooling, TokenPooling
from keras_vit.layers.position_embedding import PositionEmbedding
from keras_vit.layers.preprocessor import Preprocessor
from keras_vit.layers.resnet import ResNetRoot, ResNetUnit, StandardizedConv
from keras_vit.layers.rotary import RotaryPositions
from keras_vit.layers.standardization import Standardization
from keras_vit.layers.token_merging import MergingBlock
from keras_vit.layers.tokens_to_token import TokensToToken
from keras_vit.layers.transformer_block import TransformerBlock

__all__ = [
    "Attention",
    "AttentionPooling",
    "ClassToken",
    "ClassifierHead",
    "ConvNorm",
    "DistillationHead",
    "DistillationToken",
    "LayerScale",
    "LowRank",
    "MBConv",
    "MergingBlock",
    "Mlp",
    "PatchDropout",
    "PatchEmbedding",
    "PatchGrid",
    "PatchMasking",
    "PositionEmbedding",
    "PreLogits",
    "Predictions",
    "Preprocessor",
    "Projection",
    "RegisterTokens",
    "ResNetRoot",
    "ResNetUnit",
    "RotaryPositions",
    "Standardization",
    "StandardizedConv",
    "TokenPooling",
    "TokensToToken",
    "TransformerBlock",
]
