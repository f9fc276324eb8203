"""One tiny model of each family that only vmap can stack, written as its users would."""

import functools
import inspect
import types

import torch
import torch.nn.functional as F
from methods import labelled, problems
from torch import nn
from torch.nn.utils import parametrizations, rnn

from hpcfl.models import MODELS


class Net(nn.Module):
    """`body(layers, x, lengths)` gives the features."""

    def __init__(self, body, width, classes, **layers):
        super().__init__()
        self.body, self.layers = body, nn.Module()
        for name, layer in layers.items():
            setattr(self.layers, name, layer)
        self.head = nn.Linear(width, classes)

    def forward(self, x, lengths=None):
        return self.head(self.body(self.layers, x, lengths))


def real(x, lengths):
    return torch.arange(x.size(1), device=x.device) < lengths[:, None]


def mean_of(h, lengths):
    return (h * real(h, lengths)[..., None]).sum(1) / lengths[:, None]


def embedding(shape, classes):
    table = nn.Embedding(shape.vocabulary, 4, padding_idx=2)  # A row that texts do use.
    return problems.fixed(Net(lambda m, x, n: mean_of(m.embed(x), n), 4, classes, embed=table))


def attention(shape, classes):
    def body(m, x, lengths):
        h = torch.cat([m.start.expand(len(x), 1, -1), m.embed(x) + m.places[: x.size(1)]], 1)
        return m.encoder(h, src_key_padding_mask=~real(h, lengths + 1))[:, 0]

    layer = nn.TransformerEncoderLayer(4, 2, 6, dropout=0.0, batch_first=True)
    layers = {
        "embed": nn.Embedding(shape.vocabulary, 4),
        "encoder": nn.TransformerEncoder(layer, 1, enable_nested_tensor=False),
        "start": nn.Parameter(torch.zeros(4)),
        "places": nn.Parameter(torch.zeros(shape[0], 4)),
    }
    return problems.fixed(Net(body, 4, classes, **layers))


def packed(shape, classes, kind=nn.LSTM, **options):
    def body(m, x, lengths):
        given = rnn.pack_padded_sequence(m.embed(x), lengths.cpu(), True, enforce_sorted=False)
        states, last = m.rnn(given)
        states, counts = rnn.pad_packed_sequence(states, batch_first=True)
        last = last[0] if kind is nn.LSTM else last
        return states.sum(1) / counts[:, None].to(states) + torch.cat([last[-2], last[-1]], 1)

    layer = kind(3, 3, 2, bidirectional=True, **options)
    width = 2 * options.get("proj_size", 3)
    return problems.fixed(
        Net(body, width, classes, embed=nn.Embedding(shape.vocabulary, 3), rnn=layer)
    )


packed_gru = functools.partial(packed, kind=nn.GRU)
projected_lstm = functools.partial(packed, proj_size=2, bias=False)


def series_rnn(shape, classes):
    def body(m, x, _):
        states, _ = m.first(x.permute(2, 0, 1), m.start.expand(1, len(x), 3).contiguous())
        return m.second(states.transpose(0, 1))[1][0]

    layers = {
        "start": nn.Parameter(torch.zeros(3)),
        "first": nn.GRU(shape[0], 3),
        "second": nn.RNN(3, 4, nonlinearity="relu", batch_first=True),
    }
    return problems.fixed(Net(body, 4, classes, **layers))


def indexing(shape, classes):
    def body(m, x, _):
        h = torch.einsum("bct,tk->bck", x[:, [1, 0], 1:].flip(2), m.mix).transpose(1, 2)
        kept = h.new_zeros(len(h), 3, 3)
        kept[:, :, :2] = h * m.scale
        return kept.tanh().sort(2).values.reshape(len(x), -1)

    layers = {"mix": nn.Parameter(torch.zeros(shape[1] - 1, 3))}
    return problems.fixed(Net(body, 9, classes, **layers, scale=nn.Parameter(torch.ones(()))))


def conv1d(shape, classes):
    return problems.fixed(
        nn.Sequential(
            nn.Conv1d(shape[0], 4, 3, stride=2, padding=2, dilation=2, groups=2, bias=False),
            nn.BatchNorm1d(4),
            nn.ReLU(inplace=True),
            parametrizations.weight_norm(nn.Conv1d(4, 3, 2, padding="same")),
            nn.ConvTranspose1d(3, 2, 2),
            nn.AdaptiveAvgPool1d(2),
            nn.Flatten(),
            nn.Linear(4, classes),
        )
    )


def conv3d(shape, classes):
    def body(m, x, _):
        h = F.max_pool3d(m.norm(m.conv(x[:, None])).tanh(), (1, 2, 2))
        return m.up(h).mean((2, 3, 4))

    layers = {"conv": nn.Conv3d(1, 2, 2, padding=1), "norm": nn.GroupNorm(1, 2)}
    return problems.fixed(Net(body, 3, classes, **layers, up=nn.ConvTranspose3d(2, 3, 2)))


def upsampling(shape, classes):
    def body(m, x, _):
        h = F.interpolate(m.conv(m.up(x)), size=(4, 3), mode="bilinear")
        h = F.interpolate(m.act(m.back(m.norm(h).relu())), size=(3, 2), mode="bicubic")
        return h.view(h.size(0), -1)

    layers = {
        "up": nn.Upsample(scale_factor=2),
        "conv": nn.Conv2d(shape[0], 2, 3, stride=2, bias=False),
        "norm": nn.BatchNorm2d(2),
        "back": nn.ConvTranspose2d(2, 2, 2, stride=2),
        "act": nn.PReLU(2),
    }
    return problems.fixed(Net(body, 12, classes, **layers))


def _from_transformers(kind, config, **settings):
    import transformers

    config = getattr(transformers, config)(**settings)
    for name in vars(config):
        if "drop" in name:
            setattr(config, name, 0.0)
    return getattr(transformers, kind)(config)


def bert(shape, classes):
    """With LoRA."""
    import peft

    sizes = {"hidden_size": 4, "intermediate_size": 6, "num_attention_heads": 2}
    tokens = {"vocab_size": shape.vocabulary, "max_position_embeddings": shape[0]}
    options = sizes | tokens | {"num_hidden_layers": 1, "num_labels": classes}
    model = _from_transformers("BertForSequenceClassification", "BertConfig", **options)
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["query", "value"]), model)
    model.classifier.requires_grad_(True)
    return problems.fixed(model)


def gpt2(shape, classes):
    sizes = {"n_embd": 4, "n_layer": 1, "n_head": 2, "n_positions": shape[0], "use_cache": False}
    tokens = {"vocab_size": classes, "bos_token_id": 0, "eos_token_id": 0}
    return problems.fixed(_from_transformers("GPT2LMHeadModel", "GPT2Config", **sizes, **tokens))


def _built_in(name, **options):
    return lambda shape, classes: problems.fixed(MODELS[name](shape, classes, **options))


lstm = _built_in("lstm", width=4, layers=2)
transformer = _built_in("transformer", width=4, layers=1, heads=2)
cnn1d = _built_in("cnn1d", widths=[4, 3], kernel=3, embedding=3)
unet = _built_in("unet", widths=[2, 4], norm="batch")
group_unet = _built_in("unet", widths=[2, 4])

SIZES = (3, 9, 1, 6)
DATA = {
    "texts": ({"name": "classification"}, functools.partial(labelled.texts, True)),
    "tokens": ({"name": "next-token"}, labelled.texts),
    "masks": ({"name": "segmentation", "ignore": 9}, labelled.masks),
    "series": ({"name": "classification"}, lambda: problems.classes((2, 7), SIZES)),
    "images": ({"name": "classification"}, lambda: problems.classes((2, 4, 4), SIZES)),
}
FAMILIES = [
    *((name, "texts") for name in ("embedding", "attention", "bert", "transformer", "cnn1d")),
    *((name, "texts") for name in ("packed", "packed_gru", "projected_lstm", "lstm")),
    *((name, "tokens") for name in ("gpt2", "lstm", "transformer")),
    *((name, "series") for name in ("series_rnn", "indexing", "conv1d", "lstm")),
    *((name, "images") for name in ("conv3d", "upsampling")),
    ("unet", "masks"),
    ("group_unet", "masks"),
]


def as_in_a_plain_loop(module, padding):
    """The module, taking a client's batch at the full width, and cutting it to its longest."""

    def forward(self, x):
        lengths, own = (x != padding).sum(1), type(self).forward
        cut = x[:, : lengths.max()]
        given = {"lengths": lengths, "attention_mask": (cut != padding).long()}
        names = inspect.signature(own).parameters
        output = own(self, cut, **{name: given[name] for name in given if name in names})
        output = getattr(output, "logits", output)
        return F.pad(output, (0, 0, 0, x.shape[1] - cut.shape[1])) if output.ndim == 3 else output

    if padding is not None:
        module.forward = types.MethodType(forward, module)
    return module
