"""Tiny-ImageNet: `train/WNID/images/`, and `val/images/` with `val/val_annotations.txt`."""

import posixpath

from hpcfl.data.readers.images.samples import Sample
from hpcfl.data.readers.text import open_text
from hpcfl.data.readers.tree import File, Tree
from hpcfl.errors import InputError

_ANNOTATIONS = "val/val_annotations.txt"


def by_tiny_imagenet(tree: Tree, pictures: list[str]) -> list[Sample] | None:
    """None for other data, and for a copy that has been sorted into plain class folders."""
    tops = [n.removesuffix(_ANNOTATIONS) for n in tree if f"/{n}".endswith(f"/{_ANNOTATIONS}")]
    if not tops:
        return None
    top, file = tops[0], tree[tops[0] + _ANNOTATIONS]
    paths = {name: name[len(top) :].split("/") for name in pictures if name.startswith(top)}
    train = {name: s[1] for name, s in paths.items() if s[0] == "train" and len(s) > 2}
    held = [name for name, steps in paths.items() if steps[0] == "val"]
    if len(set(train.values())) < 2 or all(
        len(s) == 3 and s[1] != "images" for s in map(paths.__getitem__, [*train, *held])
    ):
        return None
    if len(tops) > 1:
        raise InputError(
            f"{file} and {tree[tops[1] + _ANNOTATIONS]} belong to two copies of the data; "
            "remove one, or name the inner one's folder"
        )
    labels = _annotations(file, {posixpath.basename(name) for name in held})
    named = ((name, labels.get(posixpath.basename(name))) for name in held)
    return [
        *(Sample(name, "train", label) for name, label in train.items()),
        *(Sample(name, "validation", label) for name, label in named if label),
    ]


def _annotations(file: File, present: set[str]) -> dict[str, str]:
    """A line has an image's name, its class and the corners of a box."""
    labels: dict[str, str] = {}
    with open_text(file) as text:
        for number, line in enumerate(text, start=1):
            if not (words := line.split()):
                continue
            place = f"{file}, line {number}"
            if len(words) < 2:
                raise InputError(f"{place}: needs an image's name and its class; fetch it again")
            if words[0] not in present:
                raise InputError(f"{place}: there is no {words[0]} in val/images; put it there")
            if labels.setdefault(words[0], words[1]) != words[1]:
                raise InputError(f"{place}: {words[0]} has another label above; remove one line")
    return labels
