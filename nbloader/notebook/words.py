"""Splits a magic's line into words and expands `{expression}` and `$name` in each.

IPython expands the whole line before it is split, so a value with a space falls apart, and one unknown
name cancels every expansion in silence. Backslashes are plain text here, for Windows paths.
"""

import ast
import os
import re
from typing import Any, NamedTuple

from nbloader.errors import OptionError
from nbloader.options.serialize import Namespace, evaluate

_VARIABLE = re.compile(r"\$([^\W\d]\w*)")
_ATTRIBUTE = re.compile(r"\.(\w+)")


class Word(NamedTuple):
    typed: str  # as it stands in the line
    value: Any  # text, or the object itself where one expansion is the whole word
    is_text: bool  # False: the value is a Python value, to be taken as it is

    @property
    def is_flag(self) -> bool:
        return re.match(r"--?[^\W\d]", self.typed) is not None


def split(line: str, namespace: Namespace) -> list[Word]:
    words, rest = [], line.strip()
    while rest and not rest.startswith("#"):
        words.append(first_word(rest, namespace))
        rest = rest[len(words[-1].typed) :].lstrip()
    return words


def first_word(line: str, namespace: Namespace) -> Word:
    pieces: list[Any] = []
    quote, at, is_literal = "", 0, False
    while at < len(line) and (quote or not line[at].isspace()):
        letter, end = line[at], at + 1
        if letter == quote or (letter in "'\"" and not quote):
            quote = "" if quote else letter
        elif line[at : at + 2] in ("{{", "}}", "$$"):
            pieces.append(letter)
            end += 1
        elif letter == "{":
            end, is_literal = _closing_brace(line, at)
            pieces.append(evaluate(line[at + 1 : end - 1], namespace))
        elif variable := _VARIABLE.match(line, at):
            value, end = _variable(variable, namespace)
            pieces.append(value)
        else:
            pieces.append(letter)
        at = end
    if quote:
        other = "'" if quote == '"' else '"'
        raise OptionError(f"A {quote} is never closed in {line}. Close it, or put the word between {other}s.")
    if len(pieces) == 1 and (is_literal or not isinstance(pieces[0], str)):
        return Word(line[:at], pieces[0], is_text=False)
    return Word(line[:at], "".join(map(str, pieces)), is_text=True)


def _closing_brace(line: str, start: int) -> tuple[int, bool]:
    """Where the expression that opens at `start` ends, and whether it is a constant."""
    for end in (at for at in range(start, len(line)) if line[at] == "}"):
        try:
            tree = ast.parse(line[start + 1 : end].strip(), mode="eval")
        except (SyntaxError, ValueError):
            continue
        return end + 1, isinstance(tree.body, ast.Constant)
    raise OptionError(
        f"The {{ in {line} starts no Python expression. For a plain brace, write {{{{ and }}}}."
    )


def _variable(match: re.Match[str], namespace: Namespace) -> tuple[Any, int]:
    """`$name` with the attributes that it really has, so that `$cfg.root` and `$stem.csv` both work."""
    name, end = match[1], match.end()
    value = os.environ[name] if name not in namespace and name in os.environ else evaluate(name, namespace)
    while (attribute := _ATTRIBUTE.match(match.string, end)) and hasattr(value, attribute[1]):
        value, end = getattr(value, attribute[1]), attribute.end()
    return value, end
