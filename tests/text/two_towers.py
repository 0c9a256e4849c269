"""Tiny SigLIPs and CLIPs that transformers writes, with tokenizers trained here."""

import functools
import io
import json

import pytest

from tests.checkpoints.peers import randomize, torch, transformers

tokenizers = pytest.importorskip("tokenizers")
sentencepiece = pytest.importorskip("sentencepiece")

KINDS = ("siglip", "siglip2", "clip")
LENGTH = 40
_TEXT = [
    "a photo of a cat", "a photo of a dog", "a drawing of the golden retriever", "the number 0123456789",
    "bolt nut pin screw washer", "the quick brown fox jumps over lazy dogs",
]  # fmt: skip


def _siglip_tokenizer(folder):
    with io.BytesIO() as model:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(_TEXT * 5),
            model_writer=model,
            vocab_size=340,
            hard_vocab_limit=False,
            byte_fallback=True,
            minloglevel=2,
            **dict(pad_id=0, eos_id=1, unk_id=2, bos_id=-1),
        )
        (folder / "spiece.model").write_bytes(model.getvalue())
    theirs = transformers.SiglipTokenizer(str(folder / "spiece.model"))
    pieces = theirs.sp_model
    scored = [(pieces.id_to_piece(i), pieces.get_score(i)) for i in range(pieces.get_piece_size())]
    file = tokenizers.Tokenizer(tokenizers.models.Unigram(scored, 2, byte_fallback=True))
    file.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    file.add_special_tokens(["<pad>", "</s>", "<unk>"])
    return theirs, file


def _trained_bpe(like, special, **options):
    file = tokenizers.Tokenizer.from_str(like.backend_tokenizer.to_str())
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=380, special_tokens=special, show_progress=False, **options
    )
    file.train_from_iterator(_TEXT, trainer)
    model = json.loads(file.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


def _siglip2_tokenizer(folder):
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "</s>", *(f"<0x{i:02X}>" for i in range(256))]
    vocabulary, merges = _trained_bpe(transformers.Siglip2Tokenizer(), special)
    how = dict(vocab=vocabulary, merges=merges, add_bos_token=False, add_eos_token=True, padding_side="right")
    # The releases hold Gemma's file, which keeps case. Its own padding and cutting must not count.
    file = transformers.GemmaTokenizer(vocabulary, merges, add_bos_token=True).backend_tokenizer
    file.enable_padding(direction="left", length=8)
    file.enable_truncation(8)
    return transformers.Siglip2Tokenizer(**how), file


def _clip_tokenizer(folder):
    letters = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    vocabulary, merges = _trained_bpe(transformers.CLIPTokenizer(), [], end_of_word_suffix="</w>")
    tokens = {*vocabulary, *letters, *(f"{letter}</w>" for letter in letters)}
    ordered = [*sorted(tokens), "<|startoftext|>", "<|endoftext|>"]
    theirs = transformers.CLIPTokenizer({token: index for index, token in enumerate(ordered)}, merges)
    return theirs, theirs.backend_tokenizer


def write(kind, folder, **text_options):
    """Write a checkpoint with every weight random; return transformers' model and a function to token ids."""
    folder.mkdir(parents=True, exist_ok=True)
    theirs, file = globals()[f"_{kind}_tokenizer"](folder)
    file.save(str(folder / "tokenizer.json"))
    sizes = dict(num_hidden_layers=2, num_attention_heads=2)
    vision = sizes | dict(hidden_size=16, intermediate_size=24, image_size=16, patch_size=8)
    text = sizes | dict(hidden_size=12, intermediate_size=20, vocab_size=len(theirs))
    text |= dict(max_position_embeddings=LENGTH, bos_token_id=None, eos_token_id=theirs.eos_token_id)
    if kind == "clip":
        config = transformers.CLIPConfig(
            text_config=text | text_options, vision_config=vision, projection_dim=10
        )
        model = transformers.CLIPModel(config)
    else:
        text |= {"projection_size": 16} | text_options
        model = transformers.SiglipModel(transformers.SiglipConfig(text_config=text, vision_config=vision))
    with torch.no_grad():
        randomize(model).logit_scale += 2.5
    model.save_pretrained(folder)
    transformers.SiglipImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    return model, functools.partial(theirs, padding="max_length", max_length=LENGTH, return_tensors="pt")
