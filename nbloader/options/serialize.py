"""Options to and from text: a flag's value, and the magic line or Python call that builds a loader again."""

import ast
import inspect
import re
import sys
import traceback
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch

from nbloader.errors import NbloaderError, OptionError, did_you_mean
from nbloader.options import kinds
from nbloader.options.spec import FIELDS, OPTIONS, LoaderSpec, Option

Namespace = dict[str, Any]
DEFAULT_NAME = "loader"

_BARE_WORD = re.compile(r"(?!--)[\w@%+=:,./~*-]+")
_ACTIVE_IN_QUOTES = re.compile(r'["{}$\\]')


def to_magic(spec: LoaderSpec, name: str = DEFAULT_NAME) -> str:
    source, options = _public_parts(spec)
    words = ["%load_s3_dataset" if source.startswith("s3://") else "%load_dataset"]
    words.append(quoted(source) or f"{{{source!r}}}")
    words += [_flag_for(OPTIONS[option], value) for option, value in options.items()]
    return " ".join(words if name == DEFAULT_NAME else [*words, "--name", name])


def to_code(spec: LoaderSpec, split_of_many: str | None = None) -> str:
    source, options = _public_parts(spec)
    keywords = [f"{option}={_code_for(option, value)}" for option, value in options.items()]
    arguments = ", ".join([_code_for("source", source), *keywords])
    if split_of_many:
        return f'nbloader.load_splits({arguments})["{split_of_many}"]'
    return f"nbloader.load({arguments})"


def variables_for(splits: Collection[str | None], name: str) -> dict[str, str | None]:
    """The variables that a load binds, each with its split. The plain name is the training loader."""
    main = "train" if "train" in splits else next(iter(splits))
    return {name: main} | ({f"{split}_{name}": split for split in splits} if len(splits) > 1 else {})


def from_text(option: Option, text: str, namespace: Namespace) -> Any:
    """The value that a flag's or a control's text stands for. It is not checked yet."""
    kind, variable = option.kind, namespace.get(text)
    if text in kind.words:
        return text
    if isinstance(kind, kinds.Function | kinds.Transform):
        return evaluate(text, namespace, kind.words)
    if isinstance(kind, kinds.Text):
        return variable if isinstance(kind, kinds.Labels) and callable(variable) else text
    if isinstance(kind, kinds.NameOrNames):
        return _items(text) if "," in text else text
    if isinstance(kind, kinds.Names | kinds.Fields):
        if text not in FIELDS and isinstance(variable, list | tuple | Mapping):
            return variable
        return _items(text) if isinstance(kind, kinds.Names) else _fields(text)
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return namespace.get(text, text)


def to_text(option: Option, value: Any) -> str | None:
    """The text that `from_text` turns into this value, or None if there is no such text."""
    for text in _spellings(option.name, value):
        try:
            if option.kind.checked(option.name, from_text(option, text, _users_namespace())) == value:
                return text
        except OptionError:
            continue
    return None


def evaluate(expression: str, namespace: Namespace, also_known: tuple[str, ...] = ()) -> Any:
    """The value of what the user typed. A failure is their mistake, so it gets a short message."""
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
    """The text as one word of a magic's line, or None if quotes cannot keep it as it is."""
    if _BARE_WORD.fullmatch(text):
        return text
    return f'"{text}"' if text.isprintable() and not _ACTIVE_IN_QUOTES.search(text) else None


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
    text = to_text(option, value)
    # Braces hold any Python value, so they serve wherever plain text would be read as something else.
    return f"{option.flag} {(text and quoted(text)) or '{ ' + _code_for(option.name, value) + ' }'}"


def _spellings(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, str | torch.dtype):
        yield str(value).removeprefix("torch.")
    elif isinstance(value, dict):
        yield ",".join(f"{key}={field}" for key, field in value.items())
    elif isinstance(value, tuple) and all(isinstance(item, str) for item in value):
        yield ",".join(value) + "," * (len(value) == 1)
    else:
        yield _code_for(name, value)


def _code_for(name: str, value: Any) -> str:
    if isinstance(value, str | torch.dtype):
        text = repr(str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else str(value))
        return text if '"' in text else f'"{text[1:-1]}"'
    if isinstance(value, dict):
        pairs = (f"{_code_for(name, key)}: {_code_for(name, item)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    is_sequence = isinstance(value, list | tuple)
    if not (callable(value) or is_sequence):
        return repr(value)
    if (callable(value) or any(map(callable, value))) and (variable := _variable_for(value)):
        return variable
    if is_sequence:
        items = ", ".join(_code_for(name, item) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    raise OptionError(
        f"{name} cannot be written down, because no variable holds its {type(value).__name__}. "
        f"Assign it to a variable first, and pass that as {name}."
    )


def _variable_for(value: Any) -> str | None:
    """An expression that gives this very object in the user's notebook or script."""
    variables = {name: held for name, held in _users_namespace().items() if not name.startswith("_")}
    for name, held in variables.items():
        if held is value:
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


def _users_namespace() -> Namespace:
    return vars(sys.modules["__main__"])


def _public_parts(spec: LoaderSpec) -> tuple[str, dict[str, Any]]:
    """The source and the options given, without the passwords and signatures that URLs can hold."""
    options = {name: _unsigned(value) for name, value in spec.given().items()}
    if spec.endpoint:
        options["endpoint"] = re.sub(r"(?s)^(\w+://)?.*@", r"\1", options["endpoint"])
    return _unsigned(spec.source), options


def _unsigned(value: Any) -> Any:
    if not (isinstance(value, str) and re.match(r"(?i)(https?|s3[an]?)://", value)):
        return value
    return re.sub(r"(?is)(?<=://)[^/]*:[^/]*@|\?.*(signature|token|credential)=.*", "", value)
