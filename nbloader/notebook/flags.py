"""Reads a magic's flags. Each flag is an `Option`, so its kind says how its text is read and checked."""

from collections.abc import Iterable
from typing import Any

from nbloader.errors import OptionError, did_you_mean
from nbloader.notebook.words import Word, first_word, split
from nbloader.options import kinds
from nbloader.options.serialize import Namespace, from_text
from nbloader.options.spec import Option

_TRUTHS = {"true": True, "false": False}


def flag(name: str, default: Any, kind: kinds.OptionKind, help: str) -> Option:
    """A flag of one magic's own, which is no option of a loader."""
    return Option(name, default, kind, help, group="Notebook", common=False)


def spellings(options: Iterable[Option]) -> dict[str, Option]:
    """Every flag that can be typed. A switch has two."""
    flags = {}
    for option in options:
        flags[option.flag] = option
        if isinstance(option.kind, kinds.Switch):
            flags[option.flag.replace("--", "--no-", 1)] = option
    return flags


def parse(line: str, options: Iterable[Option], namespace: Namespace) -> tuple[list[Any], dict[str, Any]]:
    """The words that are no flags, and the checked value of each flag that was given."""
    known, words = spellings(options), split(line, namespace)
    arguments, values = [], {}
    while words:
        word = words.pop(0)
        if not word.is_flag:
            arguments.append(word.value)
            continue
        typed, equals, attached = word.typed.partition("=")
        if equals:
            words.insert(0, first_word(attached, namespace))
        name = typed.replace("_", "-")
        if name not in known:
            hint = did_you_mean("--" + name.lstrip("-"), known) or " Add ? to the magic's name to list them."
            raise OptionError(f"There is no flag {typed}.{hint}")
        option = known[name]
        if isinstance(option.kind, kinds.Switch):
            says_which = equals or (words and _truth(words[0]) is not None)
            value = option.kind.checked(name, _switch(words.pop(0))) if says_which else True
            values[option.name] = value if name == option.flag else not value
        elif not words or words[0].is_flag:
            raise OptionError(f"{name} needs a value: {option.kind.expects}.")
        else:
            word = words.pop(0)
            value = from_text(option, word.value, namespace) if word.is_text else word.value
            values[option.name] = checked(option, value, name)
    return arguments, values


def checked(option: Option, value: Any, called: str) -> Any:
    return None if value is None and option.default is None else option.kind.checked(called, value)


def _truth(word: Word) -> bool | None:
    return _TRUTHS.get(str(word.value).lower())


def _switch(word: Word) -> Any:
    return word.value if _truth(word) is None else _truth(word)
