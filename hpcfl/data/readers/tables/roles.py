"""What each column of a table is for."""

from collections import Counter
from dataclasses import dataclass

from hpcfl.data.columns import Column
from hpcfl.data.dataset import some
from hpcfl.data.options import listed
from hpcfl.data.readers.conventions import ROLES
from hpcfl.data.readers.sheets.sheet import Sheet
from hpcfl.data.reading import Reading
from hpcfl.data.words import key
from hpcfl.errors import InputError
from hpcfl.options import suggest

_MEANINGS = {"y": "the label", "client": "the client", "domain": "the domain", "split": "the split"}


@dataclass(frozen=True)
class Roles:
    tags: dict[str, int]
    """The place of `y`, `client`, `domain` and `split`, where the table has them."""
    features: dict[int, Column]
    others: dict[str, str]
    """What became of each column that is no feature, in words."""
    surplus: bool
    """Whether a target has columns that the source has not."""
    text: int | None = None
    sets: tuple[int, ...] = ()
    """The places of the labels, in place of `y`, where a sample may have several."""


def label_names(reading: Reading) -> set[str]:
    """A target's labels are first looked for under the source's name for them."""
    if not reading.labelled:
        return {key(_text_column(reading))} if reading.corpus else set()
    if reading.options.label is not None:
        return set(map(key, listed(reading.options.label)))
    of_source = reading.source and reading.source.label
    return {*ROLES["y"], *([key(of_source)] if of_source else [])}


def _text_column(reading: Reading) -> str:
    if reading.text is None:
        raise InputError(
            f"{reading.place}.text: the task is learned from text; name the table's column of "
            f"it, or for a text on each line set it to 1 and {reading.place}.header = false"
        )
    return reading.text


def distinct_names(names: list[str], reading: Reading) -> list[str]:
    """As pandas has it, the second `age` is `age.1`, and `Unnamed: 0` is no name."""
    names = ["" if name.startswith("Unnamed: ") else name for name in names]
    taken, counts, renamed = set(map(key, names)), Counter[str](), []
    for slot, name in enumerate(names):
        counts[key(name)] += 1
        if name and counts[key(name)] > 1:
            tries = (f"{name}.{k}" for k in range(counts[key(name)] - 1, 2 * len(names)))
            names[slot] = next(new for new in tries if key(new) not in taken)
            taken.add(key(names[slot]))
            renamed.append(names[slot])
    if renamed:
        reading.note(f"columns with repeated names are called {some(renamed, 5)}")
    return names


def assign_roles(sheet: Sheet, reading: Reading, labelled: bool) -> Roles:
    """Columns without a name are taken for row numbers."""
    place, names = reading.place, sheet.names
    every = {key(name): slot for slot, name in enumerate(names) if name}

    def named_by(option: str) -> list[str]:
        for name in listed(given := reading.use(option)):
            if key(name) not in every and not (option == "ignore" and reading.several):
                raise InputError(
                    f"{place}.{option}: {sheet.file} has no column {name}; "
                    f"{suggest(str(name), list(every)[:100])}"
                )
        return [name for name in map(key, listed(given)) if name in every]

    ignored, declared = named_by("ignore"), named_by("categorical")
    reading.met.update(ignored)
    free = {name: slot for name, slot in every.items() if name not in ignored}
    others, tags = {names[every[name]]: f"left out by {place}.ignore" for name in ignored}, {}
    source = reading.source
    of_source = {key(feature.name) for feature in (source and source.columns) or ()}

    def take(name: str, option: str, meaning: str) -> int:
        if name not in free:
            raise InputError(
                f"{place}.{option}: {sheet.file} has no column {name} that is left for it; "
                f"{suggest(name, list(free)[:100])}"
            )
        others[names[free[name]]] = meaning
        return free.pop(name)

    text, sets = None, tuple[int, ...]()
    if reading.corpus:
        reading.use("text")
        text = take(key(_text_column(reading)), "text", "the text")
    elif not reading.labelled:
        for name in named_by("label") or [name for name in ROLES["y"] if name in free]:
            slot = take(name, "label", "left out: the task needs no labels")
            reading.note(f"the column {names[slot]} is left out, as the task needs no labels")
    if labelled and isinstance(reading.options.label, list):
        sets = tuple(take(name, "label", "a class") for name in named_by("label"))
    for role, option in {"y": "label", "client": "client", "domain": "", "split": ""}.items():
        if role == "y" and (sets or not labelled):
            continue
        given = named_by(option) if option else []
        usual, features_only = (
            list(ROLES.get(role, [role])),
            of_source | {*declared} if role != "y" else of_source,
        )
        if role == "y" and source and source.label and key(source.label) in free:
            usual = [key(source.label)]
        found = [
            name for name in given or usual if name in free and (given or name not in features_only)
        ]
        if (len(found) > 1 and found[0] != usual[0]) or (not found and (given or role == "y")):
            choice = " or ".join(found) or f"any of {some(list(free), 20)}"
            raise InputError(
                f"{sheet.file}: the {option} column could be {choice}; set {place}.{option}"
            )
        if not found:
            continue
        if f"{found[0]}.1" in free and option:
            raise InputError(
                f"{sheet.file} has two columns called {names[free[found[0]]]}; leave the second "
                f"out with {place}.ignore = {found[0] + '.1'!r}, or rename one"
            )
        tags[role] = free.pop(found[0])
        others[names[tags[role]]] = _MEANINGS[role] + ", by its name" * (not given)
        if not given and found[0] != (option or role):
            reading.note(f"the column {names[tags[role]]} is taken for {_MEANINGS[role]}")
    classes = tags.get("y") if reading.categorical else None
    if reading.labels.kind == "sets" and "y" in tags:
        sets = (tags.pop("y"),)
    if text is not None and free:
        rest = [names[slot] for slot in free.values()]
        others, free = others | dict.fromkeys(rest, "left out: only the text is input"), {}
        reading.note(f"left out, as only the text is input: {some(rest)}")
    if unfit := [name for name in declared if name not in free and every[name] != classes]:
        raise InputError(f"{place}.categorical: {unfit[0]} is not among the features; remove it")
    features = {slot: Column(names[slot], name in declared) for name, slot in free.items()}
    surplus = _match_source(features, sheet, reading)
    others |= dict.fromkeys(surplus, "left out: the source has no such feature")
    if not features and text is None:
        raise InputError(f"{sheet.file} has no column of features; add some")
    for slot in range(1, max([*features, *tags.values(), 0])):
        if not names[slot]:
            reading.note(f"column {slot + 1} has no name, and is left out")
    for name in sorted({key(c.name) for c in features.values()} & {"id", "index", "row"}):
        reading.note(f"the column {name} counts as a feature; {place}.ignore leaves it out")
    return Roles(tags, features, others, bool(surplus), text, sets)


def _match_source(features: dict[int, Column], sheet: Sheet, reading: Reading) -> list[str]:
    """Leave a target the source's columns, of the source's kinds. Returns its other ones."""
    if not (reading.source and reading.source.columns):
        return []
    wanted = {key(feature.name): feature for feature in reading.source.columns}
    own = {key(column.name): slot for slot, column in features.items()}
    surplus = [features.pop(slot).name for name, slot in own.items() if name not in wanted]
    if absent := [feature.name for name, feature in wanted.items() if name not in own]:
        instead = f"; it has {some(surplus)} instead" if surplus else ""
        raise InputError(
            f"{reading.place}: columns are matched by name, and {sheet.file} lacks the source's "
            f"{some(absent)}{instead}. Name them alike, or leave them out with source.ignore"
        )
    for name, feature in wanted.items():
        features[own[name]].inherited = feature.categories is not None
    if surplus:
        reading.note(f"left out, as the source has no such feature: {some(surplus)}")
    return surplus
