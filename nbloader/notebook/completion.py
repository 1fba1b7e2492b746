"""Tab completion of our magics' flags, their values and local paths."""

import glob
import os
import re
from collections.abc import Iterable
from typing import Any

from IPython.core.completer import CompletionContext, SimpleCompletion, SimpleMatcherResult, context_matcher

from nbloader.notebook import flags
from nbloader.notebook.magic import Magic
from nbloader.options import kinds
from nbloader.options.serialize import Namespace

_IDENTIFIER = "nbloader.magics"
_LAST_WORD = re.compile(r"""(?:[^\s"']*(?:"[^"]*"|'[^']*')?\s+)*(["']?)(.*)""")


def install(shell: Any, magics: Iterable[Magic]) -> None:
    by_name = {magic.name: magic for magic in magics}

    @context_matcher(identifier=_IDENTIFIER, priority=100)
    def matcher(context: CompletionContext) -> SimpleMatcherResult:
        call = re.match(r"\s*%%?(\w+)(\s.*)", context.text_until_cursor)
        if not call or call[1] not in by_name:
            return {"completions": []}
        fragment, matches = complete(by_name[call[1]], call[2], shell.user_ns)
        found = [SimpleCompletion(text, type="param" if text[:2] == "--" else "path") for text in matches]
        return {"completions": found, "matched_fragment": fragment, "suppress": True}

    shell.Completer.custom_matchers.append(matcher)


def uninstall(shell: Any) -> None:
    matchers = shell.Completer.custom_matchers
    matchers[:] = [each for each in matchers if getattr(each, "matcher_identifier", None) != _IDENTIFIER]


def complete(magic: Magic, line: str, namespace: Namespace) -> tuple[str, list[str]]:
    """The end of the line that is being completed, and what may take its place."""
    last = _LAST_WORD.match(line)
    assert last
    quote, fragment = last.groups()
    known = flags.spellings(magic.options)
    option = known.get(["", *line[: last.start(1)].split()][-1])
    kind = option.kind if option and not isinstance(option.kind, kinds.Switch) else None

    if fragment.startswith("-"):
        return fragment, [flag for flag in known if flag.startswith(fragment)]
    names = list(kind.words) if kind else []
    if isinstance(kind, kinds.Function | kinds.Transform):
        names += [name for name, value in list(namespace.items()) if _is_users_step(name, value)]
    elif kind is None and magic.takes_expression:
        names += [name for name in list(namespace) if not name.startswith("_")]
    matches = [name for name in names if name.startswith(fragment)]
    if isinstance(kind, kinds.Folder) or (kind is None and not magic.takes_expression):
        matches += _paths(fragment, is_quoted=bool(quote), with_files=isinstance(kind, kinds.Labels))
    return fragment, matches


def _is_users_step(name: str, value: Any) -> bool:
    is_ipythons = name.startswith("_") or name in ("In", "exit", "quit", "get_ipython", "open")
    return not is_ipythons and not isinstance(value, type) and (callable(value) or isinstance(value, list))


def _paths(start: str, is_quoted: bool, with_files: bool) -> list[str]:
    expanded = os.path.expanduser(start)
    paths = []
    for found in sorted(glob.glob(glob.escape(expanded) + ("*" if with_files else "*/"))):
        path = start + found[len(expanded) :] + ("/" if with_files and os.path.isdir(found) else "")
        # The quote is left open on a folder, so that completing can go on below it.
        paths.append(f'"{path}' if " " in path and not is_quoted else path)
    return paths
