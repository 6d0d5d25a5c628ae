"""The regular expressions of `--tensor-type`, which llama-quantize gives to C++'s std::regex."""

import re

from q8codec.errors import DataError

_CLASSES = {
    "alnum": "a-z0-9", "alpha": "a-z", "lower": "a-z", "digit": "0-9", "d": "0-9",
    "xdigit": "0-9a-f", "w": r"\w", "space": r"\s", "s": r"\s", "blank": r" \t", "graph": "!-~",
    "print": " -~", "punct": r"!-/:-@\[-`{-~", "cntrl": r"\x00-\x1f\x7f",
}  # fmt: skip
_ESCAPE_OR_SET = re.compile(r"\\.|\[\^?+((?:\[:\w+:\]|\\.|[^\]])*)\]", re.DOTALL)
_IN_A_SET = re.compile(r"\[:(\w+):\]|\\.|\[[.=]|[\[&|~]|(?<=-)-", re.DOTALL)


def _member(match: re.Match[str]) -> str:
    text, name = match[0], match[1]
    if name in _CLASSES:
        return _CLASSES[name]
    if name or text in ("[.", "[="):
        raise DataError(f"q8codec does not know {text} in a set; list the characters themselves")
    return text if text.startswith("\\") else f"\\{text}"


def _in_python(match: re.Match[str]) -> str:
    text, members = match[0], match[1]
    if members is None:
        return text
    if not members:  # in C++ a set may be empty, where Python would read on
        return "(?!)" if text == "[]" else "(?s:.)"
    return f"{text.removesuffix(members + ']')}{_IN_A_SET.sub(_member, members)}]"


def as_in_llama_quantize(pattern: str) -> re.Pattern[str]:
    """It matches the same names, or is refused. llama-quantize first lowers the pattern's case."""
    if capital := next((m for m in re.findall(r"\\.", pattern) if m[1].isupper()), None):
        raise DataError(
            f"llama-quantize reads {capital} as {capital.lower()}, so do without it."
            r" [^0-9] can stand for \D, and ^ and $ for the ends of a name"
        )
    try:
        return re.compile(_ESCAPE_OR_SET.sub(_in_python, pattern.lower()), re.IGNORECASE)
    except re.error as error:
        raise DataError(f"it is no regular expression: {error.msg}") from None
