"""Writes a transform as a cell of plain torchvision code."""

import enum
import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from nbloader.errors import OptionError
from nbloader.notebook.widgets.studio.catalogue import arguments_of, torchvision_name
from nbloader.options.serialize import to_text
from nbloader.options.spec import OPTIONS
from nbloader.transforms.steps import flatten, name_of

_IMPORTS = {
    "np": "import numpy as np",
    "torch": "import torch",
    "Image": "from PIL import Image",
    "transforms": "from torchvision import transforms",
    "tv_tensors": "from torchvision import tv_tensors",
    "v2": "from torchvision.transforms import v2",
}
_BY_KEYWORD = """\
class ByKeyword(list):
    def __call__(self, image):
        for step in self:
            if isinstance(step, v2.Transform):
                image = step(Image.fromarray(image) if isinstance(image, np.ndarray) else image)
                image = np.array(image) if isinstance(image, Image.Image) else image
            else:
                image = step(image=image)["image"]
        return {"image": image}
"""


class NoSourceError(Exception):
    """A value cannot be written as source code."""


class OwnSteps(list[Any]):
    """Lists the steps of the notebook's own transform that have no source code, such as lambdas.

    The generated cell takes each from its place in that transform. Apply and the cell itself move the steps,
    so both leave this list on the new transform, as `own_steps`, where a later run finds it.
    """

    places: list[str]  # such as ".transforms[2]"

    @classmethod
    def of(cls, transform: Any) -> "OwnSteps":
        kept = getattr(transform, "own_steps", None)
        if isinstance(kept, OwnSteps):
            return kept
        found = [(step, place) for step, place in _places(transform, "") if not source_of(step)]
        own = cls(step for step, _ in found)
        own.places = [place for _, place in found]
        return own

    def place_of(self, step: Any) -> int | None:
        return next((at for at, own in enumerate(self) if own is step), None)


def source_of(step: Any) -> str | None:
    """Returns the call that builds a step, or None where that cannot be known."""
    with suppress(NoSourceError):
        return _SourceWriter().call(step)
    return None


def code_for(transform: Any, first: Any, attribute: str, variable: str) -> str:
    """Returns code that builds the transform in a variable. `attribute` spells the dataset's present one.

    `first` is the transform that the notebook itself gives the dataset, and that has the user's own steps.
    """
    writer, own, lines, needs_own = _SourceWriter(), OwnSteps.of(first), [], False
    holder = None if hasattr(first, "own_steps") else _variable_for(first)
    for step in flatten(transform):
        if source_of(step):
            lines.append(f"    {writer.call(step)},")
        elif (named := _variable_for(step)) and named != variable:
            lines.append(f"    {named},")
        elif holder and holder != variable:
            lines.append(f"    {holder}{own.places[own.place_of(step) or 0]},  # {name_of(step)}")
        else:
            lines.append(f"    own_steps[{own.place_of(step)}],  # {name_of(step)}")
            needs_own = True

    before: list[str] = []
    after: list[str] = []
    if needs_own:
        places = ", ".join(attribute + place for place in own.places)
        names = ", ".join(f'"{type(step).__name__}"' for step in own)
        before = [
            f'own_steps = getattr({attribute}, "own_steps", None) or [{places}]',
            f'assert [type(step).__name__ for step in own_steps] == [{names}], "Open the studio again"',
        ]
        after = [f"{variable}.own_steps = own_steps  # so that this cell can run again"]
    if type(transform).__name__ == "ByKeyword":
        writer.modules |= {"np", "Image", "v2"}
        before, opening, closing = [_BY_KEYWORD, *before], "ByKeyword([", "])"
    elif not isinstance(transform, list):
        opening, closing = f"{writer.uses('v2')}.Compose([", "])"
    elif needs_own:
        before, opening, closing = ["class Steps(list): ...", *before], "Steps([", "])"
    else:
        opening, closing = "[", "]"
    imports = [line for module, line in _IMPORTS.items() if module in writer.modules]
    return "\n".join([*imports, "", *before, f"{variable} = {opening}", *lines, closing, *after]).strip()


class _SourceWriter:
    """Writes steps and their arguments, and notes the modules that the text needs."""

    def __init__(self) -> None:
        self.modules: set[str] = set()

    def uses(self, module: str) -> str:
        self.modules.add(module)
        return module

    def call(self, step: Any) -> str:
        if step is np.array:
            return f"{self.uses('np')}.array"
        name = torchvision_name(step)
        try:
            arguments = arguments_of(step) if name else None
        except AttributeError:
            arguments = None
        if arguments is None:
            raise NoSourceError
        words = []
        for argument, parameter in inspect.signature(type(step)).parameters.items():
            value = arguments.get(argument)
            if parameter.default is parameter.empty and argument in arguments:
                words.append(self.value(value))
            elif value is not None and _plain(value) not in (_plain(parameter.default), [parameter.default]):
                words.append(f"{argument}={self.value(value)}")
            elif value is None and parameter.default and argument in arguments:
                words.append(f"{argument}=None")
        module = self.uses("v2" if type(step) is getattr(v2, name or "", None) else "transforms")
        return f"{module}.{name}({', '.join(words)})"

    def value(self, value: Any) -> str:
        value = _plain(value)
        if isinstance(value, list):
            items = ", ".join(map(self.value, value))
            return f"({items})" if len(value) > 1 and not callable(value[0]) else f"[{items}]"
        if isinstance(value, dict):  # a fill or a dtype for each kind of field
            return (
                "{" + ", ".join(f"{self.value(key)}: {self.value(each)}" for key, each in value.items()) + "}"
            )
        if isinstance(value, float):
            return repr(float(f"{value:.15g}") if len(f"{value:.15g}") < 12 else value)  # 1 - 0.7 is 0.3
        if value is None or isinstance(value, int | str):
            return repr(value)
        if isinstance(value, torch.dtype):
            return f"{self.uses('torch')}.{str(value).removeprefix('torch.')}"
        if isinstance(value, enum.Enum) and hasattr(v1, type(value).__name__):
            return f"{self.uses('v2')}.{type(value).__name__}.{value.name}"
        if isinstance(value, type) and getattr(tv_tensors, name := value.__name__, None) is value:
            return f"{self.uses('tv_tensors')}.{name}"
        return self.call(value)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        if value.ndim > 1:
            raise NoSourceError
        return value.tolist()
    return list(value) if isinstance(value, tuple | torch.nn.ModuleList) else value


def _places(transform: Any, expression: str) -> Iterator[tuple[Any, str]]:
    if type(transform) in (v1.Compose, v2.Compose):
        transform, expression = transform.transforms, f"{expression}.transforms"
    if isinstance(transform, list | tuple) or type(transform) is torch.nn.Sequential:
        for place, part in enumerate(transform):
            yield from _places(part, f"{expression}[{place}]")
    elif transform is not None:
        yield transform, expression


def _variable_for(value: Any) -> str | None:
    with suppress(OptionError):
        text = to_text(OPTIONS["transform"], value) if callable(value) or isinstance(value, list) else None
        return None if text and text.startswith("[") else text
    return None
