"""Picks `fields` out of anyone's batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nbloader.delivery.batches import ROLES, Path, part_at, parts_of, paths_of, roles_in, structure
from nbloader.errors import BatchError, did_you_mean
from nbloader.options import kinds

Field = str | int
Fields = Field | tuple[Field, ...] | Mapping[str, Field]


class FieldsOrPositions(kinds.Fields):
    expects = "a field's name or position, a tuple of them, or a mapping from batch keys to them"

    def convert(self, value: Any) -> Any:
        if isinstance(value, str | int):
            return _field(value)
        if not value or isinstance(value, set):
            raise ValueError
        if isinstance(value, Mapping):
            return {name: _field(field) for name, field in value.items()}
        return tuple(map(_field, value))


def _field(value: Any) -> Field:
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise TypeError
    # A flag's positions arrive as text.
    return int(value) if str(value).removeprefix("-").isdecimal() else value


@dataclass(frozen=True)
class Selection:
    """Knows where each field lies in the batches of one loader, and picks them when called."""

    fields: Fields
    paths: dict[Any, Path]  # by position or key in the new batch; a bare field's is None

    @classmethod
    def of(cls, fields: Fields, batch: Any) -> "Selection":
        named = {None: fields} if isinstance(fields, str | int) else parts_of(fields)
        return cls(fields, {step: _path_of(field, batch) for step, field in named.items()})

    def __call__(self, batch: Any) -> Any:
        picked = {step: part_at(batch, path) for step, path in self.paths.items()}
        if isinstance(self.fields, tuple):
            return list(picked.values()) if isinstance(batch, list) else tuple(picked.values())
        return picked if isinstance(self.fields, Mapping) else picked[None]

    def named(self, layout: tuple[str, ...]) -> Fields:
        """Returns the fields with names in place of positions, given the names of the old batch's parts."""
        return Selection(self.fields, {step: path[:1] for step, path in self.paths.items()})(layout)

    def origin(self, path: Path) -> Path:
        """Returns where a part of the new batch lay in the old one."""
        return self.paths[None] + path if None in self.paths else self.paths[path[0]] + path[1:]

    def moved(self, path: Path) -> list[Path]:
        """Returns where a part of the old batch lies in the new one."""
        picked = ((step, path[len(old) :]) for step, old in self.paths.items() if path[: len(old)] == old)
        return [rest if step is None else (step, *rest) for step, rest in picked]


def _path_of(field: Field, batch: Any) -> Path:
    parts = parts_of(batch)
    if field in parts:
        return (field,)
    if isinstance(field, int):
        if -len(parts) <= field < len(parts):
            return (list(parts)[field],)
        problem = f"There is no position {field} in this loader's batch."
    elif field in ROLES:
        paths = paths_of(field, roles_in(batch))
        if len(paths) == 1:
            return paths[0]
        problem = f"{len(paths) or 'No'} parts of this loader's batch could be the {field}."
    else:
        names = [*ROLES, *(step for step in parts if isinstance(step, str))]
        problem = f"There is no field {field!r} in this loader's batch.{did_you_mean(field, names)}"
    example = f" Name its parts as in fields={tuple(parts)[:2]!r}." if parts else ""
    raise BatchError(f"{problem} The batch is {structure(batch)}.{example}")
