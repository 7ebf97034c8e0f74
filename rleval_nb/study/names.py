"""Names in the order that people expect, and in sentences."""

import re


def natural(name: str) -> list[tuple[str, int]]:
    """A sort key under which "seed 2" comes before "seed 10"."""
    return [(text.casefold(), int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d{0,18})", name)]


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
