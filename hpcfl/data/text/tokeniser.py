"""How text becomes tokens. It is settled on the source, saved with the run, and used on targets."""

import functools
import json
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from hpcfl.data.digests import Snapshot
from hpcfl.errors import InputError

UNKNOWN = 1
"""The token of a character that the alphabet lacks. The padding is 0, and the alphabet follows."""
_FILES = ("tokenizer*", "*vocab*", "merges.txt", "*tokens*.json", "*.model", "config.json")
_NO_LIMIT = 1 << 30
"""transformers marks a length without limit by a number above this."""


class Tokeniser(BaseModel):
    kind: Literal["characters", "pretrained", "numbers"]
    """`numbers` is for data that holds tokens already."""
    column: str | None = None
    """The source's column or array of text."""
    width: int = 0
    """The most tokens in a sample."""
    vocabulary: int = 0
    padding: int = 0
    alphabet: str | None = None
    """In the order of the code points."""
    definition: str | None = None
    """A pretrained one, as the `tokenizers` library saves it."""

    def split(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Each text, whole. Characters are code points until `numbered` has seen them."""
        if self.definition is None:
            composed = (unicodedata.normalize("NFC", text) for text in texts)
            return [np.frombuffer(text.encode("utf-32-le", "replace"), "<i4") for text in composed]
        whole = [text.encode(errors="replace").decode() for text in texts]  # No lone surrogates.
        encoded = _loaded(self.definition).encode_batch_fast(whole)
        return [np.array(one.ids, np.int32) for one in encoded]

    def numbered(self, tokens: np.ndarray) -> np.ndarray:
        if self.alphabet is None:
            return tokens
        points = np.frombuffer(self.alphabet.encode("utf-32-le"), "<i4")
        table = np.full(points[-1] + 2, UNKNOWN, np.int32)
        table[points] = UNKNOWN + 1 + np.arange(len(points))
        return table.take(tokens, mode="clip")

    def marks(self) -> tuple[int, int]:
        """How many tokens are put before and after every text, such as [CLS] and [SEP]."""
        if self.definition is None:
            return 0, 0
        added = _loaded(self.definition).encode("a").special_tokens_mask
        before = added.index(0) if 0 in added else 0
        return before, sum(added) - before

    @property
    def description(self) -> str:
        return {
            "characters": f"{len(self.alphabet or ''):,} characters, an unknown one and padding",
            "pretrained": f"{self.vocabulary:,}, by a pretrained tokeniser",
            "numbers": f"{self.vocabulary:,}, as the data numbers them",
        }[self.kind]


@dataclass(frozen=True)
class Tokenising:
    """What a config asks of the source's text."""

    folder: Path | None = None
    """Of a pretrained tokeniser. Without one, the tokens are characters."""
    named: bool = False
    """Whether `input.tokeniser` chose, and not the model."""
    model: Path | None = None
    """The folder of a pretrained model, whose positions limit a text's length."""
    max_length: int | None = None

    def identity(self) -> dict[str, Any]:
        """For the store's name. It loads no tokeniser."""
        found = (path for name in _FILES for path in self.folder.glob(name)) if self.folder else ()
        files = {path.name: path for path in found if path.is_file()}
        return {
            "tokeniser": Snapshot(files).digest() if self.folder else "characters",
            "named": self.named,
            "limit": self.limit(),
            "max_length": self.max_length,
        }

    def limit(self) -> int | None:
        """The most tokens that the model takes."""
        if self.model is None:
            return None
        config, own = (
            _table(self.model / f"{name}.json") for name in ("config", "tokenizer_config")
        )
        given = [config.get("max_position_embeddings"), config.get("n_positions")]
        given.append(own.get("model_max_length"))
        limits = (int(n) for n in given if isinstance(n, int | float) and 0 < n < _NO_LIMIT)
        return min(limits, default=None)

    def load(self) -> Tokeniser:
        if self.folder is None:
            return Tokeniser(kind="characters")
        option = "input.tokeniser" if self.named else "model.name"
        try:
            from transformers import AutoTokenizer
        except ImportError:
            raise _missing_extra() from None
        remedy = 'name another as input.tokeniser = "hf:NAME"'
        try:
            loaded: Any = AutoTokenizer.from_pretrained(
                self.folder, local_files_only=True, trust_remote_code=False
            )
            backend = loaded.backend_tokenizer
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise InputError(
                f"{option}: {self.folder} has no tokeniser that the tokenizers library can run "
                f"({cause}); {remedy}"
            ) from None
        tokens = backend.get_vocab()
        # Without its files, transformers makes up a tokeniser that knows next to no word.
        if len(tokens.keys() - {*loaded.all_special_tokens}) < 2:
            raise InputError(f"{option}: {self.folder} has no tokeniser's files; {remedy}")
        backend.no_truncation()
        backend.no_padding()
        spare = (loaded.pad_token_id, loaded.eos_token_id, loaded.unk_token_id, 0)
        return Tokeniser(
            kind="pretrained",
            vocabulary=max(tokens.values()) + 1,
            padding=next(token for token in spare if token is not None),
            definition=backend.to_str(),
        )


def _table(path: Path) -> dict[str, Any]:
    """Empty if it cannot be read, which loading the model then reports."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


@functools.lru_cache(maxsize=1)
def _loaded(definition: str) -> Any:
    try:
        import tokenizers
    except ImportError:
        raise _missing_extra() from None
    return tokenizers.Tokenizer.from_str(definition)


def _missing_extra() -> InputError:
    return InputError(
        "a pretrained tokeniser needs the package transformers; install hpcfl with its "
        "transformers extra, as in pip install '.[transformers]'"
    )
