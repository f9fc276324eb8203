"""What a store holds, in words and as a picture."""

import itertools
import math
from pathlib import Path

import numpy as np

from hpcfl.data.dataset import IGNORED, LENGTH, some
from hpcfl.data.spool import spans
from hpcfl.data.store import Store

_CLIENTS_LISTED, _CLIENTS_DRAWN, _CLASSES_DRAWN, _SAMPLES_DRAWN = 10, 100, 12, 8
_COLUMNS_LISTED = 50
"""More neighbours than this that were read alike get one line."""


def _cells(store: Store) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(client, class, samples or pixels) for each pair that has any: a full table is huge."""
    train, classes = store.splits["train"], len(store.classes or ())
    owners = np.repeat(np.arange(len(train.sizes)), train.sizes)
    found = []
    for span in spans(len(train), 32 * math.prod(store.shapes["y"])):
        y = train.take("y", np.arange(span.start, span.stop)).reshape(span.stop - span.start, -1)
        rows, places = np.nonzero(y if store.labels == "sets" else y != IGNORED)
        labels = places if store.labels == "sets" else y[rows, places]
        found.append(np.unique(owners[span][rows] * classes + labels, return_counts=True))
    pairs, same = np.unique(np.concatenate([pair for pair, _ in found]), return_inverse=True)
    counts = np.bincount(same, np.concatenate([count for _, count in found])).astype(np.int64)
    return pairs // classes, pairs % classes, counts


def _spread(values: np.ndarray) -> str:
    return f"min {values.min():,}, median {np.median(values):,.10g}, max {values.max():,}"


def describe(place: str, store: Store) -> str:
    train, sizes = store.splits["train"], store.splits["train"].sizes
    shape = "x".join(map(str, store.shapes["x"]))
    lines = {
        "samples": ", ".join(f"{len(s):,} {name}" for name, s in reversed(store.splits.items())),
        "each": f"{'an image' if store.images else 'a row'} of {shape}",
        "arrays": ", ".join(train.names),
    }
    if store.features and (tokeniser := store.features.tokeniser):
        lengths = train.take(LENGTH, np.arange(len(train)))
        lines["each"] = f"a text of up to {tokeniser.width:,} tokens"
        lines["tokens"] = tokeniser.description
        lines["lengths"] = f"{_spread(lengths)}; {lengths.sum():,} tokens for training"
    if store.domains:
        lines["domains"] = some(store.domains)
    if place == "source":
        lines["clients"] = f"{len(sizes):,}"
        lines["client sizes"] = _spread(sizes)
    if store.classes:
        clients, classes, counts = _cells(store)
        totals = np.bincount(classes, counts, len(store.classes)).astype(np.int64)
        lines["classes"] = f"{len(store.classes):,}: {some(store.classes, 12)}"
        lines["class sizes"] = _spread(totals) + " pixels" * (store.labels == "masks")
    if store.classes and place == "source" and len(counts):
        labels = np.bincount(clients, counts)
        shares = np.minimum(counts / labels[clients], totals[classes] / totals.sum())
        overlap = np.bincount(clients, shares)[labels > 0]
        lines["classes a client"] = _spread(np.bincount(clients, minlength=len(sizes)))
        lines["label skew"] = f"{abs(1 - overlap.mean()):.3f} (0: every client has the overall mix)"
        for client in range(min(len(sizes), _CLIENTS_LISTED)):
            own = np.flatnonzero(clients == client)
            own = own[np.argsort(-counts[own], kind="stable")]
            held = [f"{store.classes[classes[k]]} ({counts[k]:,})" for k in own]
            lines[f"client {client}"] = f"{sizes[client]:,} samples: {some(held, 4)}"
    for client, name in enumerate(store.client_names[:_CLIENTS_LISTED]):
        held_by = lines.get(f"client {client}", f"{sizes[client]:,} samples")
        lines[f"client {client}"] = held_by if name == str(client) else f"{name}, {held_by}"
    if store.form:
        lines["table"] = store.form
    rows = [f"  {name:<17}{text}" for name, text in lines.items()]
    for text, run in itertools.groupby(store.columns, key=lambda column: column[1]):
        names = [name for name, _ in run]
        if len(names) > _COLUMNS_LISTED:
            names = [f"{names[0]} to {names[-1]} ({len(names):,} columns)"]
        rows += [f"  {f'column {name}':<16} {text}" for name in names]
    return "\n".join(map(_printable, [f"{place}: {store.path}", *rows]))


def _printable(name: object) -> str:
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(name))


def draw(stores: dict[str, Store], path: Path) -> bool:
    """Classes by client, and each store's first images of each class. False if neither exists."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    source = stores["source"]
    pictured = {place: store for place, store in stores.items() if store.images}
    if not (panels := bool(source.classes) + len(pictured)):
        return False
    figure = Figure(figsize=(5 * panels, 5), layout="constrained")
    axes = list(figure.subplots(1, panels, squeeze=False)[0])
    if source.classes:
        clients, classes, counts = _cells(source)
        every, shown = len(source.splits["train"].sizes), clients < _CLIENTS_DRAWN
        table = np.full((len(source.classes), min(every, _CLIENTS_DRAWN)), np.nan)
        table[classes[shown], clients[shown]] = counts[shown]
        panel, unit = axes.pop(0), "pixels" if source.labels == "masks" else "samples"
        cells = panel.imshow(table, aspect="auto", interpolation="nearest", vmin=0)
        figure.colorbar(cells, label=f"training {unit} (white: none)")
        first = f" (the first {_CLIENTS_DRAWN} of {every:,})" * (every > _CLIENTS_DRAWN)
        panel.set(title="Classes by client", xlabel=f"client{first}", ylabel="class")
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        ticks = range(0, len(source.classes), -(-len(source.classes) // 25))
        panel.set_yticks(
            ticks, [_printable(source.classes[k])[:20] for k in ticks], parse_math=False
        )
    for panel, (place, store) in zip(axes, pictured.items(), strict=True):
        sheet, step = _contact_sheet(store)
        panel.imshow(sheet, interpolation="nearest")
        names = [_printable(name)[:20] for name in _row_classes(store)[:_CLASSES_DRAWN]]
        panel.set_yticks((np.arange(len(names)) + 0.5) * step, names, parse_math=False)
        panel.set_xticks([])
        panel.set_title(f"Samples of {place}", parse_math=False)
    figure.savefig(path, dpi=120)
    return True


def _row_classes(store: Store) -> list[object]:
    """None unless each image has one class."""
    return (store.classes or []) if store.labels == "as given" else []


def _contact_sheet(store: Store) -> tuple[np.ndarray, int]:
    """A row for each class, as [height, width, 3] in 0-1, and the height of a row."""
    train, (_, height, width) = store.splits["train"], store.shapes["x"]
    rows = np.arange(len(train))
    labels = train.take("y", rows) if _row_classes(store) else rows % _SAMPLES_DRAWN
    lines = min(_CLASSES_DRAWN, int(labels.max()) + 1)
    sheet = np.ones((lines, height + 1, _SAMPLES_DRAWN, width + 1, 3), np.float32)
    for line in range(lines):
        own = rows[labels == line]
        x = train.take("x", own[:: -(-len(own) // _SAMPLES_DRAWN) or 1])
        x = x[:, :3] if x.shape[1] >= 3 else x[:, :1]
        x = x / 255 if x.dtype == np.uint8 else x.astype(np.float32)
        if x.size and (x.min() < 0 or x.max() > 1):
            x = (x - x.min()) / (np.ptp(x) or 1)
        sheet[line, :height, : len(x), :width] = x.transpose(2, 0, 3, 1)
    return sheet.reshape(lines * (height + 1), -1, 3), height + 1
