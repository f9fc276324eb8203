"""A table's columns of features as they were read, before anything is learned from them."""

from dataclasses import dataclass, field

from hpcfl.errors import InputError

MOST_CATEGORIES = 1_000


@dataclass
class Column:
    """Its values in `x` are numbers, or places in `words`. A missing one is NaN."""

    name: str
    declared: bool = False
    """Whether it was said to hold categories, so that nothing about it is a guess."""
    inherited: bool = False
    """Whether it is a target's, and holds categories in the source."""
    words: dict[str, int] = field(default_factory=dict)
    first_number: str = ""
    first_word: str = ""
    """Where each was found, for messages."""
    gaps: int = 0

    @property
    def categorical(self) -> bool:
        return self.declared or self.inherited or bool(self.words)

    def number_words(self, words: list[str], origin: object, place: str) -> list[int]:
        codes = [self.words.setdefault(word, len(self.words)) for word in words]
        if len(self.words) > MOST_CATEGORIES:
            raise InputError(
                f"{origin}: the column {self.name} has over {MOST_CATEGORIES:,} different values, "
                f"which is too many for categories; {self.how_to_drop(place)}"
            )
        return codes

    def how_to_drop(self, place: str) -> str:
        if next(iter(self.words), "").lower().endswith((".png", ".jpg", ".jpeg")):
            return f"if it names images, set {place}.dataset to the folder with them and the table"
        if sum(" " in word for word in self.words) > len(self.words) / 2:
            return f"name it as {place}.text to learn from it, or leave it out with {place}.ignore"
        return f"leave it out with {place}.ignore, or group its values"

    def require_one_kind(self, place: str) -> None:
        if self.first_number and self.first_word:
            raise InputError(
                f"{self.first_word} is not a finite number, unlike {self.first_number}. Mend it, "
                f"or add it to {place}.missing_values if it marks a missing value, or name the "
                f"column in {place}.categorical or {place}.ignore"
            )
