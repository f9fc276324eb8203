"""hpcfl data prepare, hpcfl data show"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hpcfl.cli.arguments import Settings
from hpcfl.errors import InputError

if TYPE_CHECKING:
    from hpcfl.config.assembly import Assembly

_PICTURES = (".png", ".pdf", ".svg", ".jpg")


def register(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
    group.command()(prepare)
    group.command()(show)
    app.add_typer(group, name="data", help="Download, partition and look at data.")


def prepare(settings: Settings = None) -> None:
    """Download the data and starting weights and build the stores, so that runs need no network."""
    from hpcfl.models.pretrained import fetch

    assembly = _assemble(settings or [])
    for place, path in assembly.prepare_stores().items():
        print(f"{place}: {path}")
    if hub := assembly.parts.model.hub:
        print(f"model.name: {hub.folder}")
    if init := assembly.config.model.init:
        print(f"model.init: {fetch(init)}")


def show(
    settings: Settings = None,
    out: Annotated[
        Path | None,
        typer.Option(
            "--out", metavar="FILE.png", help="Also draw the classes by client, and sample images."
        ),
    ] = None,
) -> None:
    """Print the clients, their sizes and their skew. Builds the stores if they are missing."""
    from hpcfl.data.store import Store
    from hpcfl.data.summary import describe, draw

    if out and out.suffix.lower() not in _PICTURES:
        raise InputError(f"--out: {out} must end in one of {', '.join(_PICTURES)}")
    paths = _assemble(settings or []).prepare_stores()
    stores = {place: Store(path) for place, path in paths.items()}
    print("\n\n".join(describe(place, store) for place, store in stores.items()))
    if out:
        out = out.expanduser()
        out.parent.mkdir(parents=True, exist_ok=True)
        drawn = draw(stores, out)
        print(f"\npicture: {out if drawn else 'none, as there are no classes and no images'}")


def _assemble(arguments: list[str]) -> "Assembly":
    from hpcfl.config.assembly import assemble
    from hpcfl.config.overrides import gather, split_origin
    from hpcfl.data.notices import tell

    settings = gather(*split_origin(*arguments))
    settings.pop("sweep", None)
    assembly = assemble(settings, {})
    for text in assembly.config.idle_options():
        tell(f"warning: {text}")
    return assembly
