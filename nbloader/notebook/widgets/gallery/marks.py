"""Keeps the gallery's marks in the CSV file that `exclude` and `relabel` read, and writes the magic line."""

import csv
import io
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from nbloader.errors import OptionError, SourceError
from nbloader.loader.loader import Loader
from nbloader.notebook.widgets.gallery.samples import SampleTable
from nbloader.options import serialize
from nbloader.options.spec import LoaderSpec
from nbloader.sources.edits import guard_cell, keys_to_drop, read_edits
from nbloader.sources.formats.delimited import delimiter_of, open_rows
from nbloader.sources.labelled import composed
from nbloader.sources.labelling.label_file import LabelFile
from nbloader.sources.labelling.tables import plain
from nbloader.storage.opening import normalize_source, open_folder

_COLUMNS = ("key", "drop", "new_label")


class Mark(NamedTuple):
    """Says what is to become of one image."""

    drop: bool = False
    new_label: str = ""


NO_MARK = Mark()
#: Gives a key's new mark from its present one.
MarkChange = Callable[[str, Mark], Mark]


class MarkFile:
    """Holds the marks of one file, by key. One thread at a time may change them.

    Each change reads the file first, so that what another gallery or a spreadsheet wrote meanwhile is kept.
    """

    def __init__(self, typed: str, spec: LoaderSpec) -> None:
        if not typed.lower().endswith(".csv"):
            raise OptionError(
                f"--edits names a file that ends in .csv, as --exclude needs, and not {typed!r}."
            )
        self.typed, self.location, self._spec = typed, normalize_source(typed), spec
        folder, self.name = os.path.split(self.location)
        self.marks: Mapping[str, Mark] = {}  # It is replaced at each change, so any thread may read it.
        self._store = open_folder(folder, spec)
        self._data = b""
        self._undo: list[dict[str, Mark]] = []

    @property
    def can_undo(self) -> bool:
        return bool(self._undo)

    @property
    def exists(self) -> bool:
        return bool(self._data)

    def mark_of(self, key: str) -> Mark:
        return self.marks.get(composed(key), NO_MARK)

    def read(self) -> None:
        """Takes the marks that the file has now. A file of another kind is an error."""
        ref = self._store.stat(self.name)
        data = self._store.read(ref) if ref and ref.size else b""
        if data == self._data:
            return
        marks: dict[str, Mark] = {}
        if self._has_rows(data):
            for edit in read_edits(self.location, self._spec):
                before = marks.get(composed(edit.key), NO_MARK)
                is_dropped = edit.new_label is None if edit.drop is None else edit.drop
                marks[composed(edit.key)] = Mark(
                    before.drop or is_dropped, edit.new_label or before.new_label
                )
        self.marks, self._data = {key: mark for key, mark in marks.items() if mark != NO_MARK}, data

    def change(self, keys: Iterable[str], change: MarkChange) -> int:
        """Changes the marks of these keys and saves the file. Returns how many are different now."""
        self.read()
        before = {composed(key): self.mark_of(key) for key in keys}
        after = {key: new for key, mark in before.items() if (new := change(key, mark)) != mark}
        if after:
            self._save(after)
            self._undo.append({key: before[key] for key in after})
        return len(after)

    def undo(self) -> int:
        """Takes back the latest change that is left. Returns how many marks it had changed."""
        if not self._undo:
            return 0
        self.read()
        self._save(self._undo[-1])
        return len(self._undo.pop())

    def _save(self, changed: dict[str, Mark]) -> None:
        marks = {key: mark for key, mark in {**self.marks, **changed}.items() if mark != NO_MARK}
        rows = [
            (guard_cell(key), str(mark.drop).lower(), guard_cell(mark.new_label))
            for key, mark in marks.items()
        ]
        csv.writer(text := io.StringIO()).writerows([_COLUMNS, *rows])
        # With the byte order mark, Excel reads accents rightly.
        data = text.getvalue().encode("utf-8-sig", "backslashreplace")
        self._store.write(self.name, data)
        self.marks, self._data = marks, data

    def _has_rows(self, data: bytes) -> bool:
        """Returns whether the file holds anything, and raises unless writing it anew would lose nothing."""
        fix = "It is left as it is. Name another file with --edits."
        try:
            file = LabelFile.of(self.location, None, data)
            if not file.text.strip():
                return False
            with open_rows(file, delimiter_of(file)) as rows:
                header = next(rows, (0, []))[1]
        except SourceError:
            raise SourceError(f"{self.location} is not a file of marks. {fix}") from None
        names = [plain(name) for name in header]
        while names and not names[-1]:
            names.pop()
        if "key" not in names or len(set(names)) < len(names) or not set(names) <= set(map(plain, _COLUMNS)):
            raise SourceError(
                f"{self.location} is not a file of marks: its first line has {', '.join(header):.200}, "
                f"and marks have only key, drop and new_label. {fix}"
            )
        return True


class CleanedLoad:
    """Writes the magic line that loads a source with a file's marks, and knows what that line would lose."""

    def __init__(self, spec: LoaderSpec, file: MarkFile, name: str, relabels: bool) -> None:
        self._spec, self._file, self._name = spec, file, name
        self._options = ("exclude", "relabel")[: 1 + relabels]

    def line(self) -> str:
        """Returns the whole line, or the flags to add where an option of the loader cannot be written."""
        file = self._file
        path = file.typed if normalize_source(file.typed) == file.location else file.location
        try:
            return serialize.to_magic(self._spec.replace(**dict.fromkeys(self._options, path)), self._name)
        except OptionError:
            flags = " ".join(f"--{option} {serialize.quoted(path) or repr(path)}" for option in self._options)
            return f"# Add to the line that loads the data: {flags}"

    def replaced(self) -> dict[str, Any]:
        """Returns the loader's own `exclude` and `relabel`, where the line puts the file in their place."""
        given = {option: getattr(self._spec, option) for option in self._options}
        return {
            option: value
            for option, value in given.items()
            if value is not None and not (_is_file(value) and normalize_source(value) == self._file.location)
        }

    def replaced_marks(self) -> dict[str, Mark]:
        """Returns as marks what `replaced` names, but for a glob."""
        replaced, marks = self.replaced(), {}
        if "exclude" in replaced and not self.replaces_glob:
            marks = dict.fromkeys(keys_to_drop(self._spec), Mark(drop=True))
        labels = replaced.get("relabel", {})
        if isinstance(labels, str):
            labels = {edit.key: edit.new_label for edit in read_edits(labels, self._spec) if edit.new_label}
        for key, label in labels.items():
            marks[composed(str(key))] = marks.get(composed(str(key)), NO_MARK)._replace(new_label=str(label))
        return marks

    @property
    def replaces_glob(self) -> bool:
        return isinstance(self._spec.exclude, str) and not _is_file(self._spec.exclude)


def cleaned_loads(samples: SampleTable, file: MarkFile, variables: dict[str, Any]) -> list[CleanedLoad]:
    """Returns one for each load that the splits came from, under the name that its loader has now."""
    names: dict[int, str] = {}
    for variable, value in sorted(variables.copy().items(), key=lambda pair: len(pair[0])):
        if type(value) is Loader and not variable.startswith("_"):
            names.setdefault(id(value.dataset), variable)
    loads: dict[tuple[str, str | None], CleanedLoad] = {}
    # The options of a training split hold all that the load was given.
    for split in sorted(samples.splits, key=lambda split: split.dataset.index.split != "train"):
        spec = split.loader.spec if getattr(split.loader, "origin", None) else split.dataset.spec
        name = names.get(id(split.dataset), serialize.DEFAULT_NAME)
        name = name if spec.split else name.removeprefix(f"{split.dataset.index.split}_")
        load = CleanedLoad(spec, file, name, samples.has_single_labels)
        loads.setdefault((split.dataset.root, spec.split), load)
    return list(loads.values())


def _is_file(value: Any) -> bool:
    return isinstance(value, str) and value.lower().endswith(".csv")
