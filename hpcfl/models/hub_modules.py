"""Make the transformers module that suits the data, from the files of `hf:NAME`."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hpcfl.data.dataset import some
from hpcfl.data.inputs import Inputs
from hpcfl.data.shape import SampleShape
from hpcfl.errors import InputError, is_out_of_memory
from hpcfl.models import hub

_FETCHING_KERNELS = ("mra", "rwkv", "yoso")
"""Types of model that do so on a GPU, whatever `use_kernels` says."""


@dataclass(frozen=True)
class HubModel:
    """A model's `build` function. Only classes of transformers itself are used."""

    name: str
    found: Path | None = None
    """Its files, once they have been looked for."""

    @property
    def folder(self) -> Path:
        return self.found or hub.folder_of(self.name)

    def origin(self) -> dict[str, Any]:
        """What a run records of the files."""
        hub_name = hub.repository_of(self.name)
        return {
            "name": hub_name[0] if hub_name else str(self.folder),
            "revision": self.folder.name if hub_name else None,
            "hash": hub.digest_of(self.folder),
        }

    def __call__(self, shape: SampleShape, classes: int) -> nn.Module:
        return self.build(shape, classes, frozen=False)

    def build(self, shape: SampleShape, classes: int, frozen: bool) -> nn.Module:
        """If `frozen`, only a classifier and the weights that the files lack are left to train."""
        hub.model_files(self.folder)
        try:
            with _quiet():
                module, new = self._load(shape, classes)
        except Exception as error:
            if isinstance(error, InputError) or is_out_of_memory(error):
                raise
            raise InputError(
                f"model.name: transformers cannot load {self.name} "
                f"({type(error).__name__}: {str(error).partition(chr(10))[0]}); "
                f"if the files in {self.folder} are damaged, fetch or save them again"
            ) from error
        base = {id(parameter) for parameter in module.base_model.parameters()}
        is_classifier = not shape.dense
        for name, parameter in module.named_parameters() if frozen else ():
            parameter.requires_grad_(name in new or (is_classifier and id(parameter) not in base))
        if len(shape) == 3:
            self._check_images(module, shape)
        elif shape.dense:
            self._check_causal(module)
        elif module.config.is_encoder_decoder:
            self._check_any_tokens(module)
        return module.train()

    def doubts(self, inputs: Inputs) -> list[str]:
        """A warning if images are not scaled as they were in the model's pretraining."""
        try:
            expected = json.loads((self.folder / "preprocessor_config.json").read_bytes())
            mean, std = expected["image_mean"], expected["image_std"]
        except (OSError, ValueError, KeyError, TypeError):
            return []
        options = inputs.options
        untouched = inputs.images and (options.mean, options.std) == (0, 1)
        if not (untouched and expected.get("do_normalize", True)):
            return []
        return [f"{self.name} was pretrained with input.mean = {mean} and input.std = {std}"]

    def doubts_about_classes(self, module: Any, classes: Sequence[Any]) -> list[str]:
        """A warning if the classifier in the files knows these classes in another order."""
        own = [str(label) for _, label in sorted((module.config.id2label or {}).items())]
        theirs, ours = ([str(name).casefold() for name in names] for names in (own, classes))
        if theirs == ours or sorted(theirs) != sorted(ours):
            return []
        return [
            f"the classifier of {self.name} has its classes in another order ({some(own, 5)}) "
            f"than the data ({some(classes, 5)}), so it starts out wrong; label the data with the "
            "model's numbers, from id2label in its config.json"
        ]

    def _load(self, shape: SampleShape, classes: int) -> tuple[Any, set[str]]:
        """The module, and the names of the weights that were drawn anew."""
        config = self._config()
        loader = self._loader(config, shape)
        text = config.get_text_config()
        if len(shape) == 1:
            self._check_tokens(text, shape)
        if not shape.dense and config.num_labels != classes:
            config.num_labels = classes
        module, found = loader.from_pretrained(
            self.folder,
            config=config,
            dtype=torch.float32,
            trust_remote_code=False,
            # Kernels on the hub are code. The files may name some, and on a GPU transformers
            # would fetch others at each change between training and evaluation.
            attn_implementation=None,
            experts_implementation=None,
            use_kernels=False,
            use_safetensors=True,
            local_files_only=True,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        new = {*found["missing_keys"], *(name for name, *_ in found["mismatched_keys"])}
        base = f"{module.base_model_prefix}."
        if lost := sorted(k for k in new if k.startswith(base) and ".pooler." not in k):
            raise InputError(
                f"model.name: the weights in {self.folder} do not fit its config.json: "
                f"{lost[0]} is absent or has another shape; fetch or save the model again"
            )
        text = module.config.get_text_config()
        if hasattr(text, "use_cache"):
            text.use_cache = False
        if shape.padding is not None:  # A decoder classifies the last token before the padding.
            text.pad_token_id = shape.padding
        module.config.return_dict = True
        return module, new

    def _config(self) -> Any:
        import transformers

        table = json.loads((self.folder / "config.json").read_bytes())
        if "model_type" not in table:
            raise InputError(
                f"model.name: {self.name} was not saved by transformers; name a model that fits "
                "its weights, such as resnet18 for timm's, and give it as model.init"
            )
        if table["model_type"] not in transformers.CONFIG_MAPPING:
            remedy = (
                "it needs code from its repository, which hpcfl never runs"
                if "auto_map" in table
                else "upgrade transformers"
            )
            raise InputError(
                f"model.name: transformers has no model of the type {table['model_type']!r}, "
                f"which {self.name} is; {remedy}. Or build it yourself, as file.py:build"
            )
        if table["model_type"] in _FETCHING_KERNELS:
            raise InputError(
                f"model.name: transformers fetches code from the hub for models like {self.name}, "
                "and hpcfl runs none; choose another model, or build it as file.py:build"
            )
        if "quantization_config" in table or "transformers_weights" in table:
            raise InputError(
                f"model.name: {self.name} is quantised or has weights in a form of its own; "
                "name the model that it was made from"
            )
        config = transformers.AutoConfig.from_pretrained(
            self.folder, trust_remote_code=False, local_files_only=True
        )
        config._attn_implementation = config._experts_implementation = None
        return config

    def _loader(self, config: Any, shape: SampleShape) -> Any:
        import transformers

        if len(shape) == 1 and shape.dense:
            use, classes = "predict tokens", transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        elif len(shape) == 1:
            use, classes = "classify text", transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        elif len(shape) == 3 and not shape.dense:
            use, classes = "classify images", transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING
        else:
            raise InputError(
                "model.name: hf: models classify text or images, or predict the next token; for "
                f"this task on samples of shape {tuple(shape)}, build one as file.py:build"
            )
        if type(config) not in classes:
            raise InputError(
                f"model.name: the data and the task call for a model that can {use}, and "
                f"transformers has none of the type {config.model_type}; choose another model"
            )
        found: Any = classes[type(config)]
        choices = found if isinstance(found, tuple | list) else [found]
        return next((c for c in choices if c.__name__ in (config.architectures or ())), choices[0])

    def _check_tokens(self, config: Any, shape: SampleShape) -> None:
        if (shape.vocabulary or 0) > getattr(config, "vocab_size", float("inf")):
            raise InputError(
                f"model.name: {self.name} knows {config.vocab_size} tokens, and the data has "
                f"{shape.vocabulary}; tokenise the text with the model's own tokeniser"
            )
        if 0 < (limit := getattr(config, "max_position_embeddings", None) or 0) < shape[0]:
            raise InputError(
                f"model.name: {self.name} takes up to {limit} tokens, and the longest sample has "
                f"{shape[0]}; set input.max_length = {limit}"
            )

    @torch.no_grad()
    def _check_causal(self, module: Any) -> None:
        """transformers also makes a language model of an encoder, which then reads the answer."""
        tokens = torch.tensor([[3, 4, 5], [3, 4, 6]]) % module.get_input_embeddings().num_embeddings
        first, second = (module(row[None]).logits[0] for row in tokens)
        if torch.dist(first[:2], second[:2]) > 1e-4 * torch.dist(first[2], second[2]):
            raise InputError(
                f"model.name: {self.name} sees the tokens that it is to predict; choose a causal "
                "language model, such as hf:distilbert/distilgpt2"
            )

    @torch.no_grad()
    def _check_any_tokens(self, module: Any) -> None:
        """The classifiers of T5 and BART fail unless all texts have equally many end marks."""
        end = module.config.get_text_config().eos_token_id
        try:
            module(torch.tensor([[3, 4, end if isinstance(end, int) else 5], [3, 4, 5]]))
        except (ValueError, RuntimeError, IndexError) as error:
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"model.name: {self.name} is an encoder with a decoder, whose classifier does not "
                "take every sequence of tokens; choose an encoder such as BERT or a decoder such "
                "as GPT-2, or build a classifier on its encoder as file.py:build"
            ) from error

    @torch.no_grad()
    def _check_images(self, module: Any, shape: SampleShape) -> None:
        try:
            module(torch.zeros(1, *shape))
        except (ValueError, RuntimeError) as error:
            channels = getattr(module.config, "num_channels", shape[0])
            size = getattr(module.config, "image_size", None)
            wanted = [f"input.channels = {channels}"] if channels != shape[0] else []
            if isinstance(size, int) and shape[1:] != (size, size):
                wanted.append(f"input.size = {size}")
            if is_out_of_memory(error) or not wanted:
                raise
            raise InputError(
                f"model.name: {self.name} cannot take images of shape {tuple(shape)}; "
                f"set {' and '.join(wanted)}"
            ) from error


@contextmanager
def _quiet() -> Iterator[None]:
    """Each rank would draw a progress bar, and warn that the head is new."""
    from transformers.utils import logging

    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()
