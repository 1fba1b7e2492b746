"""Turns options into text and back: a flag's value, and the line that builds a loader again."""

import ast
import inspect
import os
import re
import sys
import traceback
from collections.abc import Collection, Iterator, Mapping, Sized
from contextlib import suppress
from types import MappingProxyType
from typing import Any

import numpy as np
import torch

from nbloader.errors import NbloaderError, OptionError, did_you_mean
from nbloader.options import kinds
from nbloader.options.spec import FIELDS, OPTIONS, PRESETS, LoaderSpec, Option

Namespace = dict[str, Any]
DEFAULT_NAME = "loader"

#: Braces that name shards, as in train-{000..127}.tar. A magic does not expand them.
SHARD_RANGE = re.compile(r"\{[0-9]+\.\.[0-9]+\}")

_BARE_WORD = re.compile(r"(?!--?[^\W\d]|--)[\w@%+=:,./~*-]+")
_ACTIVE_IN_QUOTES = re.compile(r'["{}$\\]')
#: These kinds take a file's or a column's name as well as an object, so a bare word could be either.
_NAME_OR_OBJECT = (
    kinds.Labels | kinds.Exclusion | kinds.Relabelling | kinds.Masks | kinds.Globs | kinds.TextOrFunction
)
#: A longer list or dict is written as its variable where it has one, and a far longer one must have one.
_SHORT, _LONGEST = 8, 1000
_NONE: Mapping[str, str] = MappingProxyType({})


def to_magic(spec: LoaderSpec, name: str = DEFAULT_NAME, expressions: Mapping[str, str] = _NONE) -> str:
    """Returns the magic line. `expressions` has the Python for options whose objects no variable holds."""
    source, options = _public_parts(spec)
    first = source if isinstance(source, str) else source[0]
    words = ["%load_s3_dataset" if first.startswith("s3://") else "%load_dataset", source_words(source)]
    for option, value in options.items():
        code = expressions.get(option)
        words.append(
            f"{OPTIONS[option].flag} {_in_braces(code)}" if code else _flag_for(OPTIONS[option], value)
        )
    return " ".join(words if name == DEFAULT_NAME else [*words, "--name", name])


def source_words(source: str | tuple[str, ...]) -> str:
    """Returns a source, or several, as words of a magic's line."""
    if isinstance(source, tuple) and len(source) == 1:  # one word would give keys without the leading 0/
        return _expansion("source", source)
    words = []
    for path in [source] if isinstance(source, str) else source:
        is_misread = path.partition("=")[0] in OPTIONS or holds_sources(path, _users_namespace())
        words.append((not is_misread and quoted(path)) or f"{{{path!r}}}")
    return " ".join(words)


def holds_sources(word: str, namespace: Namespace) -> bool:
    """Tells whether a bare word stands for a variable's list of sources."""
    value = namespace.get(word)
    is_list = isinstance(value, list | tuple) and all(isinstance(each, str | os.PathLike) for each in value)
    return bool(is_list and value) and not os.path.exists(word)


def to_code(
    spec: LoaderSpec, split_of_many: str | None = None, expressions: Mapping[str, str] = _NONE
) -> str:
    """Returns the call of `load`, or of `load_splits` for one split of many."""
    source, options = _public_parts(spec)
    keywords = [
        f"{option}={expressions.get(option) or _code_for(option, value)}" for option, value in options.items()
    ]
    arguments = ", ".join([_code_for("source", source), *keywords])
    if split_of_many:
        return f'nbloader.load_splits({arguments})["{split_of_many}"]'
    return f"nbloader.load({arguments})"


def variables_for(splits: Collection[str | None], name: str) -> dict[str, str | None]:
    """Returns the variables that a load binds, each with its split. The plain name is the training loader."""
    main = "train" if "train" in splits else next(iter(splits))
    return {name: main} | ({f"{split}_{name}": split for split in splits} if len(splits) > 1 else {})


def from_text(option: Option, text: str, namespace: Namespace) -> Any:
    """Returns the value that a flag's or a control's text stands for. It is not checked yet."""
    kind, variable = option.kind, namespace.get(text)
    if text == "letterbox" and isinstance(kind, kinds.Transform) and callable(variable):
        return variable  # notebooks had functions of this name before there was a preset
    if text in kind.words:
        return text
    if could_be_a_name(option, text, namespace):
        return text if os.path.exists(text) and not isinstance(kind, kinds.Fields) else variable
    if isinstance(kind, kinds.Views) and _names_views(text, variable):
        return tuple(from_text(OPTIONS["transform"], name, namespace) for name in _items(text))
    if takes_python(option):
        return evaluate(text, namespace, kind.words)
    if isinstance(kind, kinds.Masks) and text.lower() in ("true", "false"):
        return text.lower() == "true"
    if isinstance(kind, kinds.Text | kinds.Separator):
        return variable if isinstance(kind, kinds.Labels) and callable(variable) else text
    if isinstance(kind, kinds.NameOrNames):
        return _items(text) if "," in text else text
    if isinstance(kind, kinds.Fields):
        return variable if text not in FIELDS and _takes(kind, variable) else _fields(text)
    if isinstance(kind, kinds.Names):
        is_variable = text not in FIELDS and isinstance(variable, list | tuple | Mapping)
        return variable if is_variable else _items(text)
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return namespace.get(text, text)


def takes_python(option: Option) -> bool:
    """Tells whether an option's text is evaluated, unless it is one of the option's words."""
    return isinstance(option.kind, kinds.Function | kinds.Transform | kinds.Views)


def _names_views(text: str, variable: Any) -> bool:
    """Tells whether the text lists presets and variables, as `simclr,my_transform` does."""
    if text in PRESETS:
        return not isinstance(variable, int | list | tuple)
    return "," in text and bool(_items(text)) and all(name.isidentifier() for name in _items(text))


def could_be_a_name(option: Option, text: str, namespace: Namespace) -> bool:
    """Tells whether a bare word is a variable only as long as no file, folder or column has that name."""
    kind, variable = option.kind, namespace.get(text)
    if text in kind.words or (isinstance(kind, kinds.Labels) and callable(variable)):
        return False
    is_open = isinstance(kind, _NAME_OR_OBJECT) or (isinstance(kind, kinds.Fields) and text not in FIELDS)
    return is_open and _takes(kind, variable)


def _takes(kind: kinds.OptionKind, value: Any) -> bool:
    """Tells whether a value is a DataFrame, dict, list, report or function that the kind takes."""
    is_function = callable(value) and not isinstance(value, type)
    if isinstance(value, str) or not (isinstance(value, Sized) or is_function or kinds.is_report(value)):
        return False
    try:
        kind.convert(value)
    except (TypeError, ValueError):
        return False
    return True


def to_text(option: Option, value: Any) -> str | None:
    """Returns the text that `from_text` turns into this value for certain, or None if there is none."""
    namespace = _users_namespace()
    for text in _spellings(option, value):
        with suppress(OptionError):
            read = option.kind.checked(option.name, from_text(option, text, namespace))
            if kinds.same(read, value) and not could_be_a_name(option, text, namespace):
                return text
    return None


def to_word(option: Option, value: Any) -> str:
    """Returns a value as the one word that follows its flag."""
    text = to_text(option, value)
    return (text and quoted(text)) or _expansion(option.name, value)


def evaluate(expression: str, namespace: Namespace, also_known: tuple[str, ...] = ()) -> Any:
    """Returns the value of what the user typed. A failure is their mistake, so it gets a short message."""
    try:
        return eval(expression.strip(), namespace)
    except Exception as error:
        if isinstance(error, NbloaderError) or len(list(traceback.walk_tb(error.__traceback__))) > 2:
            raise  # from code that the expression called, whose traceback is worth seeing
        if isinstance(error, SyntaxError):
            raise OptionError(f"{expression!r} is not a variable's name or a Python expression.") from None
        if not isinstance(error, NameError):
            raise OptionError(f"{expression.strip()} fails with {type(error).__name__}: {error}") from None
        names = [*also_known, *(name for name in namespace if not name.startswith("_"))]
        fix = did_you_mean(error.name or "", names) or " Run the cell that defines it first."
        known = f" or preset ({', '.join(also_known)})" if also_known else ""
        raise OptionError(f"There is no variable{known} named {error.name!r}.{fix}") from None


def quoted(text: str) -> str | None:
    """Returns the text as one word of a magic's line, or None if quotes cannot keep it as it is."""
    plain = SHARD_RANGE.sub("0", text)
    if _BARE_WORD.fullmatch(plain):
        return text
    return f'"{text}"' if text.isprintable() and not _ACTIVE_IN_QUOTES.search(plain) else None


def _items(text: str) -> tuple[str, ...]:
    return tuple(item.strip() for item in text.split(",") if item.strip())


def _fields(text: str) -> Any:
    if "=" in text:
        pairs = (item.partition("=") for item in _items(text))
        return {key.strip(): name.strip() or key for key, _, name in pairs}
    return _items(text) if "," in text else text


def _flag_for(option: Option, value: Any) -> str:
    if isinstance(option.kind, kinds.Switch):
        return option.flag if value else option.flag.replace("--", "--no-", 1)
    return f"{option.flag} {to_word(option, value)}"


def _expansion(name: str, value: Any) -> str:
    """Returns a word that holds any Python value, for where plain text would be read as something else."""
    code = _code_for(name, value)
    if code.isidentifier():
        return f"${code}"
    return code if isinstance(value, Mapping) and value and code.startswith("{") else _in_braces(code)


def _in_braces(code: str) -> str:
    # A doubled brace would be read as a plain one.
    return f"{{ {code} }}" if code.startswith("{") else f"{{{code}}}"


def _spellings(option: Option, value: Any) -> Iterator[str]:
    """Yields texts that may stand for the value, the plainest first."""
    if isinstance(value, str | torch.dtype):
        yield str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value
    elif isinstance(option.kind, kinds.Range):
        yield ",".join(repr(end).removesuffix(".0") for end in value)
    elif isinstance(value, Mapping):
        if isinstance(option.kind, kinds.Fields):
            yield ",".join(f"{key}={field}" for key, field in value.items())
    elif isinstance(value, tuple) and all(isinstance(item, str) for item in value):
        yield ",".join(value) + "," * (len(value) == 1)
    else:
        yield _code_for(option.name, value)


def _code_for(name: str, value: Any) -> str:
    if isinstance(value, str | torch.dtype):
        text = repr(str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else str(value))
        return text if '"' in text else f'"{text[1:-1]}"'
    if isinstance(value, np.generic):
        return _code_for(name, value.item())
    if value is None or isinstance(value, int | float):
        return repr(value) if value == value else 'float("nan")'
    # Class names are always spelt out, since they say what each index means.
    is_literal = isinstance(value, Mapping | list | tuple) and (len(value) <= _LONGEST or name == "classes")
    is_short = is_literal and (len(value) <= _SHORT or name == "classes") and not any(map(callable, value))
    if not is_short and (variable := _variable_for(value)):
        return variable
    if name == "views" and callable(value) and (item := _item_for(value)):
        return item  # The studio has tuned another view, so no variable holds the whole list.
    if is_literal and isinstance(value, Mapping):
        pairs = (f"{_code_for(name, key)}: {_code_for(name, item)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if is_literal:
        items = ", ".join(_code_for(name, item) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    raise OptionError(
        f"{name} cannot be written down, because no variable holds its {type(value).__name__}. "
        f"Assign it to a variable first, and pass that as {name}."
    )


def _variable_for(value: Any) -> str | None:
    """Returns an expression that gives this very object in the user's notebook or script."""
    variables = {name: held for name, held in _users_namespace().items() if not name.startswith("_")}
    for name, held in variables.items():
        # A spec keeps a list of keys as a tuple.
        if held is value or (type(held) is list and _are_same_keys(held, value)):
            return name
    attribute = getattr(value, "__name__", "")
    for name, held in variables.items():
        if inspect.ismethod(value) and held is value.__self__:
            return f"{name}.{attribute}"
        if inspect.ismodule(held) and vars(held).get(attribute) is value:
            return f"{name}.{attribute}"
        if type(held) is dict and name != "Out":  # a transform for each split, as tutorials have them
            for key in (key for key, item in held.items() if item is value and isinstance(key, str)):
                return f"{name}[{key!r}]"
    return None


def _item_for(value: Any) -> str | None:
    """Returns an expression that takes this very object from one of the user's short lists."""
    for name, held in _users_namespace().items():
        if type(held) in (list, tuple) and len(held) <= _SHORT and not name.startswith("_"):
            for place in (place for place, item in enumerate(held) if item is value):
                return f"{name}[{place}]"
    return None


def _are_same_keys(held: list[Any], value: Any) -> bool:
    return (
        isinstance(value, tuple)
        and all(isinstance(key, str) for key in (*held, *value))
        and tuple(held) == value
    )


def _users_namespace() -> Namespace:
    return vars(sys.modules["__main__"])


def _public_parts(spec: LoaderSpec) -> tuple[Any, dict[str, Any]]:
    """Returns the source and the options given, without the passwords and signatures that URLs can hold."""
    options = {name: _unsigned(value) for name, value in spec.given().items()}
    if spec.endpoint:
        options["endpoint"] = re.sub(r"(?s)^(\w+://)?.*@", r"\1", options["endpoint"])
    source = spec.source
    return _unsigned(source) if isinstance(source, str) else tuple(map(_unsigned, source)), options


def _unsigned(value: Any) -> Any:
    if not (isinstance(value, str) and re.match(r"(?i)(https?|s3[an]?)://", value)):
        return value
    return re.sub(r"(?is)(?<=://)[^/]*:[^/]*@|\?.*(signature|token|credential)=.*", "", value)
