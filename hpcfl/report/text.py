"""Users' text, made to stay text in each format."""

import re
import unicodedata

_LATEX = {
    **{char: f"\\{char}" for char in "#$%&_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # After \\ or a rule they would be arguments.
    **{char: f"${char}$" for char in "<>|"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "\N{PLUS-MINUS SIGN}": r"$\pm$",
    "\N{MINUS SIGN}": "$-$",
    "\N{MULTIPLICATION SIGN}": r"$\times$",
    "\N{MICRO SIGN}": r"$\mu$",
    "\N{EN DASH}": "--",
    "\N{EM DASH}": "---",
    "\N{RIGHTWARDS ARROW}": r"$\to$",
    **{
        char: f"{{\\{name}}}"
        for char, name in zip("ßøØłŁæÆ", ["ss", "o", "O", "l", "L", "ae", "AE"], strict=True)
    },
}
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)
_GREEK_CAPITALS = "ΓΔΘΛΞΠΣΦΨΩ"


def printable(text: str) -> str:
    """One line, with control characters spelt out so that no terminal acts on them."""
    text = re.sub(r"\s*\n\s*", " ", text)
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def for_csv(text: str) -> str:
    """A spreadsheet takes a cell that starts with an apostrophe as text, not as a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def for_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", printable(text))


def for_latex(text: str) -> str:
    """ASCII that pdflatex takes with no font package."""
    pieces = map(_latex_character, unicodedata.normalize("NFC", printable(text)))
    return "".join(
        "-{}" if piece == "-" and "--" in text else piece  # Hyphens must not join into a dash.
        for piece in pieces
    )


def _latex_character(char: str) -> str:
    if char in _LATEX or char.isascii():
        return _LATEX.get(char, char)
    letter, *marks = list(unicodedata.normalize("NFD", char))
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    greek = re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", unicodedata.name(char, ""))
    if greek and (char in _GREEK_CAPITALS or ("\u03b1" <= char <= "ω" and char != "\u03bf")):
        name = greek[2].lower().replace("lamda", "lambda")
        return f"$\\{name if greek[1] == 'SMALL' else name.title()}$"
    return f"{{[}}U+{ord(char):04X}{{]}}"


def for_file(text: str) -> str:
    """A file's name without its suffix. LaTeX's includegraphics takes it as it is."""
    return re.sub(r"[^A-Za-z0-9_]+", "-", text).strip("-")[:120]
