"""Keep only some of the data's domains or clients."""

from collections.abc import Mapping

import numpy as np

from hpcfl.data.dataset import SITE, Dataset
from hpcfl.data.labels import Tag
from hpcfl.data.options import listed
from hpcfl.data.reading import Reading, find_name
from hpcfl.data.splits import Part
from hpcfl.errors import InputError


def select(
    parts: dict[str, Part],
    tags: Mapping[str, Tag],
    dataset: Dataset,
    reading: Reading,
    common: bool,
) -> tuple[str, list[str]]:
    """Returns the array that was chosen by, and the names that are left.

    `common` keeps the samples that belong to no client, such as a common test set.
    """
    known = {name: sorted(tags[name].names) for name in ("domain", "client", SITE) if name in tags}
    if dataset.domains:
        known = {"domain": dataset.domains}
    if not reading.chooses_domains:
        return "domain", known.get("domain", [])
    asked = [*listed(reading.options.domain), *listed(reading.leave_out)]
    fitting = (
        name
        for in_part in (False, True)
        for name, names in known.items()
        if all(find_name(given, names, in_part) for given in asked)
    )
    by = next(fitting, next(iter(known), "domain"))
    chosen = reading.choose(known.get(by, []), "domain" if by == "domain" else "client")
    for given in asked:
        if not find_name(given, known[by]):
            reading.note(f"{given} is taken to mean {find_name(given, known[by], in_part=True)}")
    wanted = np.append(np.isin(tags[by].names, chosen), common)
    for split, part in list(parts.items()):
        if (codes := part.codes(tags[by])) is not None:
            parts[split] = part[wanted[codes]]
        elif by == "domain":
            raise InputError(f"{dataset.where(split, 'domain')} is missing; add it")
        if not (len(parts[split].rows) and (common or codes is not None)):
            del parts[split]
    if not common and list(parts) == ["test"]:
        reading.note("all its samples are in the test split, and are split anew")
        parts["train"] = parts.pop("test")
    return by, chosen
