"""Completes the choices of a refusal, so that one is enough where it would lead to another refusal."""

from collections.abc import Callable

from nbloader.errors import Keywords, NbloaderError, SourceError
from nbloader.options.spec import LoaderSpec
from nbloader.sources.keys.files import Files, OpenedSource

#: Reads the source with these options, or refuses it.
Read = Callable[[LoaderSpec], object]

#: A longer list is harder to read than two short ones in turn.
_MOST_CHOICES = 16
#: Each choice is tried by reading the source's labels, so only a small source is tried.
_MOST_FILES, _MOST_OTHER_FILES, _MOST_OTHER_BYTES = 50_000, 2000, 20 * 10**6


def complete_choices(error: SourceError, opened: OpenedSource, spec: LoaderSpec, read: Read) -> None:
    """Replaces each choice that is refused in turn by that choice with each answer to the second refusal.

    The second refusal's cause is added to the message, since it explains the added options.
    """
    if not _is_worth_trying(opened, spec):
        return
    choices = list(error.choices)
    causes: dict[str, str] = {}
    for choice in error.choices:
        follow_up = _refusal_of(choice, spec, read)
        if follow_up is None:
            continue
        completed = [each for each in _with_each_answer(choice, follow_up) if each not in choices]
        if completed and len(choices) - 1 + len(completed) <= _MOST_CHOICES:
            position = choices.index(choice)
            choices[position : position + 1] = completed
            if follow_up.message != error.message:
                causes.setdefault(follow_up.code, follow_up.message)
    error.choices = choices
    if causes:
        error.args = (f"{error.message} Some choices settle a further doubt. {' '.join(causes.values())}",)


def _is_worth_trying(opened: OpenedSource, spec: LoaderSpec) -> bool:
    """Only what was found is tried, so a function of the user's runs no more often than they expect."""
    if spec.labels_text != "auto" or spec.masks or spec.pairs:
        return False
    if opened.holds_shards or len(opened.listing) > _MOST_FILES:
        return False
    others = Files.of(opened.store, opened.listing).others
    return len(others) <= _MOST_OTHER_FILES and opened.listing.sizes[others].sum() <= _MOST_OTHER_BYTES


def _refusal_of(choice: Keywords, spec: LoaderSpec, read: Read) -> SourceError | None:
    # A table's second column of images may hold addresses elsewhere, which nobody has asked to read.
    if "key_column" in choice and ("masks" in choice or "pairs" in choice):
        return None
    try:
        read(spec.replace(**choice))
    except SourceError as refusal:
        return refusal
    except NbloaderError:  # The user will see it on taking that choice.
        return None
    return None


def _with_each_answer(choice: Keywords, follow_up: SourceError) -> list[dict[str, object]]:
    """Returns the choice together with each answer that builds on it."""
    completed = []
    for position, answer in enumerate(follow_up.choices):
        # An answer with masks=None takes the masks back, and counts only where it is the likeliest.
        if answer == {"labels": "none"} or (None in answer.values() and position > 0):
            continue
        taken_back = [name for name in choice if name in answer and answer[name] is None]
        both = {**choice, **answer}
        completed.append({name: both[name] for name in both if name not in taken_back})
    return completed
