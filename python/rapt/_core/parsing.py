"""Reads names, lists and numbers as people type or paste them on a command line."""

import re

_DECORATION = re.compile(r"""["'`\u2018\u2019\u201c\u201d()\[\]{}]""")
_THOUSANDS_COMMA = re.compile(r"(?<=\d),(?=\d{3}\b)")
_COUNT = re.compile(r"(\d+(?:_\d+)*)([km]?)")
_MULTIPLES = {"": 1, "k": 1 << 10, "m": 1 << 20}
_FLAGS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(
    ("0", "false", "no", "off"), False
)


def parse_name(text: str) -> str:
    return _DECORATION.sub(" ", text).strip().lower()


def parse_list(text: str) -> list[str]:
    """The items between commas, semicolons or spaces. An item may be `name=value`."""
    joined = re.sub(r"\s*[=:]\s*", "=", _THOUSANDS_COMMA.sub("", parse_name(text)))
    return re.findall(r"[^,;\s]+", joined)


def parse_pairs(text: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in parse_list(text) or [""]:
        if not (found := re.fullmatch(r"([^=]+)=([^=]+)", item)):
            raise ValueError(f"a shape is name=value pairs between commas, got {text!r}")
        name, value = found[1].replace("-", "_"), found[2]
        if pairs.setdefault(name, value) != value:
            raise ValueError(f"{name} is given twice, as {pairs[name]} and {value}")
    return pairs


def parse_count(name: str, word: str) -> int:
    if not (found := _COUNT.fullmatch(parse_name(word))):
        raise ValueError(f"{name} must be a whole number, such as 4096 or 4k, got {word!r}")
    return int(found[1]) * _MULTIPLES[found[2]]


def parse_flag(name: str, word: str) -> bool:
    if word not in _FLAGS:
        raise ValueError(f"{name} must be 1 or 0, or true or false, got {word!r}")
    return _FLAGS[word]
