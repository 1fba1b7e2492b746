"""What to say about a prefix with nothing under it."""

from collections.abc import Callable
from contextlib import suppress

from nbloader.errors import SourceError, did_you_mean
from nbloader.storage.s3.pages import ListedPage


def nothing_under(bucket: str, prefix: str, look: Callable[[str], ListedPage]) -> SourceError:
    """`look` gives the first names that begin with a text, down to their next slash."""
    root = f"s3://{bucket}/{prefix}".rstrip("/")
    if not prefix:
        return SourceError(f"The bucket {root} is empty. Upload images to it, or name another.")
    hint = ""
    with suppress(SourceError):  # a policy may allow listing under this prefix alone
        page = look(prefix)
        if prefix in page.keys:
            parent = root.rpartition("/")[0]
            return SourceError(f"{root} is a single object. Name a prefix, such as {parent}.")
        if f"{prefix}/" in page.folders:
            return SourceError(f"{root} is empty. Name a prefix that holds images.")
        if page.folders:
            return SourceError(
                f"{root} is only part of a name, and a prefix is a whole folder. "
                f"Did you mean s3://{bucket}/{page.folders[0][:-1]}?"
            )
        if page.keys:
            parent, _, name = root.rpartition("/")
            return SourceError(
                f"{root} is only the start of some objects' names, and a prefix is a whole folder. "
                f"Name {parent}, with include={name + '*'!r}."
            )
        hint = _nearest(bucket, prefix, look)
    return SourceError(f"There is nothing under {root}.{hint or ' Check the prefix.'}")


def _nearest(bucket: str, prefix: str, look: Callable[[str], ListedPage]) -> str:
    """A sentence about the first name in the prefix that is not there."""
    while prefix:
        prefix, _, name = prefix.rpartition("/")
        above = prefix and f"{prefix}/"
        page = look(above)
        if names := [folder[len(above) : -1] for folder in page.folders]:
            some = ", ".join(names[:5]) + ", ..." * (len(names) > 5)
            return did_you_mean(name, names) or f" s3://{bucket}/{above} holds {some}."
        if page.keys:
            break
    return ""
