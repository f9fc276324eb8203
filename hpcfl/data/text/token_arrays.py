"""Texts that were tokenised elsewhere: rows of integers, padded at the end, as PFLlib has them."""

from collections.abc import Iterator

import numpy as np

from hpcfl.data.dataset import LENGTH, Arrays, Dataset
from hpcfl.data.reading import Reading
from hpcfl.data.spool import blocks
from hpcfl.data.text.strings import admit_empty
from hpcfl.data.text.tokeniser import Tokeniser
from hpcfl.errors import InputError

_MASK = "attention_mask"
"""Hugging Face's tokenisers give this: 1 for a token, and 0 for padding."""


def add_token_arrays(dataset: Dataset, reading: Reading) -> None:
    """Move the rows to the corpus, and leave their numbers as `x`."""
    corpus, place = reading.corpus, reading.place
    assert corpus
    _require_tokens(dataset, reading)
    lengths = {split: _lengths(dataset, split) for split in dataset.splits}

    def texts(split: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Blocks of rows, and where in them the tokens are."""
        for start, block in blocks(dataset.splits[split]["x"]):
            yield (
                block,
                np.arange(block.shape[1]) < lengths[split][start : start + len(block), None],
            )

    low, high, zero_is_token, counts = 0, 0, False, dict[str, list[np.ndarray]]()
    for split in dataset.splits:
        for block, real in texts(split):
            tokens, filled = block[real], (block != 0) & real
            low, high = min(low, int(tokens.min(initial=0))), max(high, int(tokens.max(initial=0)))
            zero_is_token |= bool((filled[:, 1:] > filled[:, :-1]).any())
            # A length below the row's is exact, so a 0 before it is no padding.
            zero_is_token |= bool((real & ~filled)[~real[:, -1]].any())
            counts.setdefault(split, []).append(filled.sum(1))
    if low < 0 or high >= 2**31 - 1:
        raise InputError(
            f"{dataset.origin} has the token {low or high}; number the tokens from 0, "
            f"and give any padding by an array called {LENGTH}"
        )
    if corpus.source is None:
        padding = high + 1 if zero_is_token else 0
        vocabulary = max(high, padding) + 1
        corpus.tokeniser = Tokeniser(kind="numbers", vocabulary=vocabulary, padding=padding)
    elif high >= (known := corpus.source.padding or corpus.source.vocabulary):
        raise InputError(
            f"{place}: has the token {high}, and the source's end at {known - 1}; "
            "tokenise both with one vocabulary, whose last token the source has"
        )
    if corpus.tokeniser and not (zero_is_token or corpus.tokeniser.padding):
        shorter = {split: np.concatenate(own) for split, own in counts.items()}
        if any((shorter[split] < lengths[split]).any() for split in lengths):
            reading.note("the token 0 only ever ends a text, so it is taken for padding")
        lengths = shorter
    if all((lengths[k] == a["x"].shape[1]).all() for k, a in dataset.splits.items()):
        reading.note(
            "every token of a row counts as text; if the rows are padded, put the padding at "
            f"their ends and give each text's number of tokens in an array called {LENGTH}"
        )
    for split, arrays in dataset.splits.items():
        if not lengths[split].all():
            admit_empty(dataset.where(split, "x"), int(lengths[split].argmin()), reading)
        numbers = [
            corpus.add_tokens(np.split(block[real].astype(np.int32), real.sum(1).cumsum()[:-1]))
            for block, real in texts(split)
        ]
        rest: Arrays = {name: array for name, array in arrays.items() if name != LENGTH}
        dataset.splits[split] = rest | {"x": np.concatenate(numbers)}


def _require_tokens(dataset: Dataset, reading: Reading) -> None:
    corpus, place = reading.corpus, reading.place
    assert corpus
    for split, arrays in dataset.splits.items():
        if len(arrays["x"].shape) != 2 or arrays["x"].dtype.kind not in "iu":
            raise InputError(
                f"{place}: text is needed, and {dataset.where(split, 'x')} holds neither text nor "
                f"rows of integers; name a column or array of text as {place}.text"
            )
    if corpus.source and corpus.source.kind != "numbers":
        raise InputError(
            f"{place}: {dataset.origin} holds numbered tokens, and the source text; give it the "
            "text itself, so that both are tokenised alike"
        )
    if corpus.asked.named:
        raise InputError(f"input.tokeniser: {dataset.origin} is tokenised already; remove it")


def _lengths(dataset: Dataset, split: str) -> np.ndarray:
    """PFLlib may give a text's length from before it was cut."""
    arrays = dataset.splits[split]
    count, width = arrays["x"].shape
    if _MASK in arrays:
        arrays[LENGTH] = _masked_lengths(dataset, split)
        del arrays[_MASK]
    lengths = arrays[LENGTH][:] if LENGTH in arrays else np.full(count, width)
    if lengths.size != count or lengths.dtype.kind not in "iu" or lengths.min() < 0:
        raise InputError(
            f"{dataset.where(split, LENGTH)} needs each text's number of tokens; mend it"
        )
    return lengths.reshape(-1).astype(np.int64).clip(max=width)


def _masked_lengths(dataset: Dataset, split: str) -> np.ndarray:
    x, mask = (dataset.splits[split][name] for name in ("x", _MASK))
    lengths = []
    for _, block in blocks(mask):
        if mask.shape != x.shape or ((block[:, 1:] != 0) > (block[:, :-1] != 0)).any():
            raise InputError(
                f"{dataset.where(split, _MASK)} needs a 1 for each token of x, and after those a 0 "
                "for each place of padding; pad the texts at their ends"
            )
        lengths.append(np.count_nonzero(block, axis=1))
    return np.concatenate(lengths)
