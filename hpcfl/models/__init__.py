"""Ordinary torch modules, each a feature extractor and a head."""

from hpcfl.models import resnet, sequences, small, unet

MODELS = {
    "linear": small.linear,
    "mlp": small.mlp,
    "lenet": small.lenet,
    "cnn": small.cnn,
    "cifar-cnn": small.cifar_cnn,
    "resnet18": resnet.resnet18,
    "lstm": sequences.lstm,
    "transformer": sequences.transformer,
    "cnn1d": sequences.cnn1d,
    "unet": unet.unet,
}
