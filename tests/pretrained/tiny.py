"""Hugging Face models with random weights, and text for them, small enough to run in a moment."""

import numpy as np
import torch

WORDS = ["[UNK]", "[END]", "[PAD]", *"abcdefghi"]
LAYERS = {"num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 8}


def save(kind, folder, seed=0):
    """Without a classifier, as most are on the hub. The decoder has no token for padding."""
    import tokenizers
    import transformers as t

    torch.manual_seed(seed)
    text = {"vocab_size": len(WORDS), "max_position_embeddings": 16, "initializer_range": 0.5}
    makers = {
        "bert": lambda: t.BertModel(
            t.BertConfig(**LAYERS, **text, intermediate_size=8, pad_token_id=2),
            add_pooling_layer=False,
        ),
        "distilbert": lambda: t.DistilBertModel(
            t.DistilBertConfig(**LAYERS, **text, hidden_dim=8, pad_token_id=2)
        ),
        "gpt2": lambda: t.GPT2LMHeadModel(
            t.GPT2Config(**LAYERS, **text, bos_token_id=1, eos_token_id=1)
        ),
        "t5": lambda: t.T5Model(
            t.T5Config(**LAYERS, vocab_size=len(WORDS), d_kv=4, d_ff=8, decoder_start_token_id=2)
        ),
        "vit": lambda: t.ViTModel(
            t.ViTConfig(**LAYERS, intermediate_size=8, image_size=8, patch_size=4)
        ),
        "resnet": lambda: t.ResNetModel(
            t.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
        ),
    }
    makers[kind]().save_pretrained(folder)
    if kind in ("vit", "resnet"):
        t.PreTrainedConfig(image_mean=[0.5] * 3, image_std=[0.25] * 3).to_json_file(
            folder / "preprocessor_config.json"
        )
        return folder
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: k for k, word in enumerate(WORDS)}, "[UNK]")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    special = {"eos_token": "[END]"} if kind == "gpt2" else {"pad_token": "[PAD]"}
    t.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
    return folder


def texts(path, classes=3, seed=0):
    """The options of a table with texts of 2 to 6 words, for three clients."""
    rng = np.random.default_rng(seed)
    rows = (
        f"{' '.join(rng.choice(WORDS[3:], rng.integers(2, 7)))},k{k % classes},{'pqqrrrr'[k % 7]}"
        for k in range(24)
    )
    path.write_text("\n".join(["text,label,client", *rows]))
    return {"dataset": str(path), "text": "text", "client": "client"}
