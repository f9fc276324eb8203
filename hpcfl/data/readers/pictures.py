"""Image files as arrays of one size."""

import io
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np
from PIL import Image, ImageOps

from hpcfl.data.readers.tree import File, Tree
from hpcfl.data.reading import Reading
from hpcfl.data.spool import Spool
from hpcfl.errors import InputError

SUFFIXES = (
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".bmp",
    ".gif",
    ".tif",
    ".tiff",
    ".webp",
    ".ppm",
    ".pgm",
    ".pbm",
)
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
"""Whatever its name, a file is opened as one of these. Pillow would hand EPS to Ghostscript."""
_GREY = ("1", "L", "LA", "I", "I;16", "I;16B", "I;16L", "F")
_MOST_UNASKED = 256
_ORIENTATION = 0x0112


def pictures_in(tree: Tree) -> list[str]:
    return [name for name in tree if name.lower().endswith(SUFFIXES)]


def is_image(content: bytes) -> bool:
    """By its first bytes, so a damaged image is one too."""
    Image.init()
    checks = (Image.OPEN[name][1] for name in _FORMATS if name in Image.OPEN)
    return any(check and check(content[:16]) for check in checks)


@contextmanager
def opened(file: File) -> Iterator[Image.Image]:
    content = file.read()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
                yield image
    except (Image.DecompressionBombWarning, Image.DecompressionBombError):
        raise InputError(
            f"{file} has more than {Image.MAX_IMAGE_PIXELS:,} pixels; scale it down"
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError, TypeError) as error:
        cause = "no known format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise InputError(f"{file} is not a whole image ({cause}); replace or remove it") from None


def is_grey(image: Image.Image) -> bool:
    if image.mode == "P":
        colours = np.asarray(image.convert("RGBA"))[..., :3]
        return bool((colours == colours[..., :1]).all())
    return image.mode in _GREY


def orientation(image: Image.Image) -> int:
    """By EXIF: 1 is upright, and above 4 the image lies on its side."""
    return int(image.getexif().get(_ORIENTATION, 1)) if "exif" in image.info else 1


def upright_size(image: Image.Image) -> tuple[int, int]:
    return image.size[::-1] if orientation(image) > 4 else image.size


def pixels(image: Image.Image, grey: bool, size: tuple[int, int] | None = None) -> np.ndarray:
    """[channels, height, width] in bytes, as a viewer shows it: upright, on a white page."""
    if image.getexif().get(_ORIENTATION, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode == "F":
        raise ValueError("its pixels are floats, of no known range; save such images as arrays")
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if grey else "RGB")
    if size and image.size != size:
        image = image.resize(size, Image.Resampling.BILINEAR)
    return np.asarray(image)[None] if grey else np.asarray(image).transpose(2, 0, 1)


def read_pictures(splits: Mapping[str, Iterable[File]], reading: Reading) -> dict[str, Spool]:
    """Grey only if every file is. The files are gone through twice, first to settle the size."""
    sizes: Counter[tuple[int, int]] = Counter()
    grey = True
    for files in splits.values():
        for file in files:
            with opened(file) as image:
                sizes[upright_size(image)] += 1
                grey = grey and is_grey(image)
    size, spools = _settle_size(sizes, reading), {}
    for split, files in splits.items():
        spools[split] = Spool((1 if grey else 3, size[1], size[0]), np.uint8)
        for file in files:
            with opened(file) as image:
                block = pixels(image, grey, size)[None]
            spools[split].append(block)
    return spools


def _settle_size(sizes: Counter[tuple[int, int]], reading: Reading) -> tuple[int, int]:
    width, height = size = max(sizes, key=lambda size: (sizes[size], size))
    if reading.size and (len(sizes) > 1 or width * height > reading.size**2):
        return reading.size, reading.size
    if len(sizes) > 1:
        if max(size) > _MOST_UNASKED:
            raise InputError(
                f"{reading.options.dataset} has images of {len(sizes)} sizes, most often "
                f"{width}x{height}; choose one for all with input.size, such as 64 or 224"
            )
        reading.notes.append(
            f"images of {len(sizes)} sizes are brought to the commonest, {width}x{height}; "
            "input.size chooses another"
        )
    return size
