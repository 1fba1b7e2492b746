"""A transform as plain torchvision code."""

import enum
import inspect
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from nbloader.errors import OptionError
from nbloader.notebook.widgets.studio.steps import Step, arguments_of, composed, torchvision_name
from nbloader.notebook.widgets.studio.subject import Subject
from nbloader.options.serialize import to_text
from nbloader.options.spec import OPTIONS
from nbloader.transforms.steps import flatten, name_of

_IMPORTS = {
    "np": "import numpy as np",
    "torch": "import torch",
    "Image": "from PIL import Image",
    "transforms": "from torchvision import transforms",
    "v2": "from torchvision.transforms import v2",
}
_BY_KEYWORD = """
def {0}(image):
    for step in steps:
        if isinstance(step, {3}.Transform):
            image = step({2}.fromarray(image) if isinstance(image, {1}.ndarray) else image)
        else:
            image = step(image={1}.array(image))["image"]
    return {{"image": image}}
"""


class Unspeakable(Exception):
    """A value that has no source code."""


def code_for(steps: list[Step], subject: Subject) -> str:
    """Code that builds the transform and gives it to the dataset.

    The user's own steps are named by a variable that holds them, or by their place in the first transform.
    """
    first, writer, checks, lines = subject.first_transform, _Writer(), [], []
    transform, holder = composed(steps, like=[] if subject.is_by_keyword else first), _variable_for(first)
    places = dict(_places(first, holder or subject.attribute))
    for step in flatten(transform):
        try:
            lines.append(f"    {writer.call(step)},")
        except Unspeakable:
            variable, place = _variable_for(step), places.get(id(step))
            lines.append(f"    {variable}," if variable else f"    {place},  # {name_of(step)}")
            if not (variable or holder):  # after Apply, another step may stand there
                checks.append(f'assert type({place}).__name__ == "{type(step).__name__}", "Reset first"')
    name = "new_augmentation" if holder == "augmentation" else "augmentation"
    if subject.is_by_keyword:
        body = ["steps = [", *lines, "]", _BY_KEYWORD.format(name, *map(writer.uses, ("np", "Image", "v2")))]
    elif isinstance(transform, list):
        body = [f"{name} = [", *lines, "]"]
    else:
        body = [f"{name} = {writer.uses('v2')}.Compose([", *lines, "])"]
    imports = [line for module, line in _IMPORTS.items() if module in writer.modules]
    return "\n".join([*imports, "", *checks, *body, f"{subject.attribute} = {name}"]).strip()


class _Writer:
    def __init__(self) -> None:
        self.modules: set[str] = set()

    def uses(self, module: str) -> str:
        self.modules.add(module)
        return module

    def call(self, step: Any) -> str:
        name = torchvision_name(step)
        try:
            arguments = arguments_of(step) if name else None
        except AttributeError:
            arguments = None
        if arguments is None:
            raise Unspeakable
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
        if isinstance(value, float):
            return repr(float(f"{value:.15g}") if len(f"{value:.15g}") < 12 else value)  # 1 - 0.7 is 0.3
        if value is None or isinstance(value, int | str):
            return repr(value)
        if isinstance(value, torch.dtype):
            return f"{self.uses('torch')}.{str(value).removeprefix('torch.')}"
        if isinstance(value, enum.Enum) and hasattr(v1, type(value).__name__):
            return f"{self.uses('v2')}.{type(value).__name__}.{value.name}"
        return self.call(value)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        if value.ndim > 1:
            raise Unspeakable
        return value.tolist()
    return list(value) if isinstance(value, tuple | torch.nn.ModuleList) else value


def _places(transform: Any, expression: str) -> Iterator[tuple[int, str]]:
    if type(transform) in (v1.Compose, v2.Compose):
        transform, expression = transform.transforms, f"{expression}.transforms"
    if isinstance(transform, list | tuple) or type(transform) is torch.nn.Sequential:
        for place, part in enumerate(transform):
            yield from _places(part, f"{expression}[{place}]")
    else:
        yield id(transform), expression


def _variable_for(value: Any) -> str | None:
    with suppress(OptionError):
        return to_text(OPTIONS["transform"], value) if callable(value) or isinstance(value, list) else None
    return None
