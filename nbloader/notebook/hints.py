"""Says how to mend a cell that failed on the form of its batch."""

import ast
import re
import traceback
from collections.abc import Mapping
from types import FrameType
from typing import Any

import torch

from nbloader.delivery.adapting import LoopUsage
from nbloader.delivery.batches import is_image, parts_of, roles_in
from nbloader.errors import NbloaderError
from nbloader.notebook.loops import frames, syntax
from nbloader.notebook.loops.sites import BatchSite, sites_in
from nbloader.notebook.loops.usage import DICT_METHODS, LoopBody
from nbloader.notebook.loops.values import value_of
from nbloader.notebook.patching import is_plain

_WRONG_COUNT = re.compile(r"(too many|not enough) values to unpack \(expected (\d+)")
_WRONG_TYPE = re.compile(r"\b(list|tuple|dict|str)\b")
_WRONG_FORM = AttributeError | LookupError | TypeError | ValueError
#: What training code calls each field.
_USUAL_NAMES = {
    "mask": re.compile(r"(seg\w*|masks?|gt_masks?)", re.IGNORECASE),
    "image": re.compile(r"(x|images?|imgs?|pixel_values|inputs?|data)", re.IGNORECASE),
    "label": re.compile(r"(y|yb|labels?|targets?|class(es)?|cls)", re.IGNORECASE),
    "key": re.compile(r"(keys?|paths?|(file_?)?names?)", re.IGNORECASE),
}

Trail = list[tuple[FrameType, int]]


def hint_for(error: BaseException, autowrap_is_on: bool) -> str | None:
    """Returns the cause and the fix, where a cell failed on a batch that it took from a loader."""
    if isinstance(error, NbloaderError) or not isinstance(error, _WRONG_FORM):
        return None
    trail = list(traceback.walk_tb(error.__traceback__))
    theirs = [(frame, line) for frame, line in trail if frames.package_of(frame) not in ("IPython", "torch")]
    cell = next((frame.f_globals for frame, _ in theirs if frame.f_code.co_name == "<module>"), {})
    for site in (
        site for frame, line in reversed(theirs) for site in sites_in(frame, line, cell, autowrap_is_on)
    ):
        hint = _wrong_count(site, error, trail[-1][0]) or _wants_dict(site, error, theirs)
        if hint := hint or _wants_tensor(site, error, theirs):
            return hint
    return None


def _wrong_count(site: BatchSite, error: BaseException, raised_in: FrameType) -> str | None:
    match = _WRONG_COUNT.match(str(error))
    if not (match and isinstance(error, ValueError) and raised_in is site.frame):
        return None
    tree = syntax.parse(frames.source_of(site.frame))
    is_unpacking_batch = (site.statement in tree.parent and site.line == site.statement.lineno) or any(
        isinstance(node, ast.Assign)
        and node.lineno == site.line
        and getattr(node.value, "id", "") in site.variables
        for node in tree.nodes
    )
    if not is_unpacking_batch or match[2] not in ("2", "3"):
        return None
    has = "more" if match[1] == "too many" else "fewer"
    if has == "fewer" and not hasattr(site.loader, "spec"):
        return None  # nothing can give what someone else's data set lacks
    cause = f"The batches of {site.name} have {has} parts than the {match[2]} that this code unpacks."
    if has == "fewer" and site.ours is not None and site.ours.spec.views:
        return f"{cause} The views come as one list: unpack them as in `(first, second), labels`."
    return f"{cause} {_fix(site, ('image', site.second_field, 'key')[: int(match[2])], error)}"


def _wants_dict(site: BatchSite, error: BaseException, trail: Trail) -> str | None:
    """Explains `batch["image"]`, `batch.items()` and `model(**batch)` on a batch that has no such keys."""
    frame, line = trail[-1]
    tree, names = syntax.parse(frames.source_of(frame)), frames.names_in(frame)
    for batch in site.whole_batches:
        reads = [node for node in tree.nodes if isinstance(node, ast.Name) and value_of(node, names) is batch]
        users = [tree.parent[read] for read in reads]
        keys = list(dict.fromkeys(key for user in users if (key := _string_key(user))))
        failing = [tree.parent[read] for read in reads if syntax.spans(read, read, line)]
        if isinstance(batch, Mapping):
            missing = error.args[:1] if isinstance(error, KeyError) else ()
            is_cause = any((_string_key(user),) == missing for user in failing)
        elif isinstance(error, AttributeError):
            is_cause = error.obj is batch and error.name in DICT_METHODS
        else:
            is_spread = "after **" in str(error) and any(isinstance(user, ast.keyword) for user in failing)
            is_cause = is_spread or (
                isinstance(error, TypeError | IndexError) and any(map(_string_key, failing))
            )
            keys = keys or ["pixel_values", "labels"]  # what a Transformers model takes
        if not is_cause:
            continue
        has = f"has the keys {', '.join(map(str, batch))}" if isinstance(batch, Mapping) else "is no dict"
        cause = f"Each batch of {site.name} {has}, where this code wants a dict"
        fields = {key: _field_named(key, site, batch) for key in keys or ("image", site.second_field)}
        if unknown := [key for key, field in fields.items() if not field]:
            example = {unknown[0]: "image"}
            return f"{cause} with {unknown[0]!r}. Say what each key holds, as in fields={example}."
        return f"{cause}{' with ' + ', '.join(keys) if keys else ''}. {_fix(site, fields)}"
    return None


def _string_key(node: ast.AST) -> str | None:
    match node:
        case ast.Subscript(slice=ast.Constant(value=str() as key), ctx=ast.Load()):
            return key
    return None


def _field_named(key: str, site: BatchSite, batch: Any) -> str:
    """Returns the field that a dict's key most likely stands for, or nothing."""
    ours = site.ours
    if (
        ours is not None
        and (key == "index" or key in ours.index.columns)
        and not _USUAL_NAMES["image"].fullmatch(key)
    ):
        return key
    if isinstance(batch, Mapping) and key in batch and ours is None:
        return key
    field = next((field for field, names in _USUAL_NAMES.items() if names.fullmatch(key)), "")
    if ours is None:  # `wrap` finds a field by its role, which must be plain
        return field if list(roles_in(batch).values()).count(field) == 1 else ""
    return site.second_field if field == "label" or field == site.second_field else field.replace("mask", "")


def _wants_tensor(site: BatchSite, error: BaseException, trail: Trail) -> str | None:
    """Explains a tensor's method, or a call, on a whole batch, on a list of images or on file names."""
    if isinstance(error, AttributeError):
        culprits = [error.obj] if hasattr(torch.Tensor, error.name or "") else []
    elif isinstance(error, TypeError) and _WRONG_TYPE.search(str(error)) and "indices" not in str(error):
        culprits = [value for frame, line in trail for value in _values_on(frame, line)]
    else:
        return None
    held = [*site.variables.values(), *site.whole_batches]
    parts = [part for value in held for part in (value, *parts_of(value).values())]
    for value in (part for part in parts if _is_among(part, culprits)):
        roles = list(roles_in(value).values())
        wants = "where this code wants a tensor."
        if "image" in roles and len(set(roles)) > 1 and _is_among(value, held):
            return f"Each batch of {site.name} is ({', '.join(roles)}), {wants} {_fix(site, 'image', error)}"
        if set(roles) == {"image"} and parts_of(value):
            return _several_images(site, value)
        if isinstance(value, list | tuple) and value and all(_is_target(each) for each in value):
            return (
                f"The targets of {site.name} are a list with a dict for each image, {wants} Move them with "
                "[{name: value.to(device) for name, value in target.items()} for target in targets]."
            )
        if set(roles) == {"key"} and (fix := _fix_for_file_names(site, error, value, parts)):
            return f"The batches of {site.name} hold file names, {wants} {fix}"
    return None


def _is_target(value: Any) -> bool:
    return isinstance(value, Mapping) and "boxes" in value


def _several_images(site: BatchSite, value: Any) -> str:
    is_whole, ours = _is_among(value, site.whole_batches), site.ours
    tensors = list(parts_of(value).values())
    is_stacked = is_image(tensors[0]) and tensors[0].ndim > 3
    if is_whole and (not isinstance(ours.fields, str) if ours is not None else is_stacked):
        cause = f"Each batch of {site.name} has {len(tensors)} parts, where this code wants a tensor."
        first = "image" if ours is not None else next(iter(parts_of(value)))
        return f"{cause} Unpack them, or take the first alone. {_fix(site, first)}"
    what = "a tensor for each view" if is_stacked else "a tensor for each image, as their sizes may differ"
    return (
        f"The images of {site.name} are a list with {what}, where this code wants one tensor. "
        "Take them one by one, as in [each.to(device) for each in images]."
    )


def _fix_for_file_names(site: BatchSite, error: BaseException, keys: Any, parts: list[Any]) -> str | None:
    tensors = [part for part in parts if isinstance(part, torch.Tensor)]
    if not tensors:
        return None
    if not all(map(is_image, tensors)):
        return _fix(site, ("image", "label"), error)
    keys_come_first = next(each for each in parts if each is keys or each is tensors[0]) is keys
    if keys_come_first and not _uses_labels(site):
        if not isinstance(error, AttributeError):
            return None
        usage = _usage_at(site)  # a loop that uses its second variable is not adapted
        is_unused = usage is not None and 1 in usage.parts and usage.parts[1].used is False
        return _fix(site, ("image", "key"), error if is_unused else None)
    if site.ours is not None and (site.ours.classes or site.second_field == "mask"):
        return _fix(site, ("image", site.second_field))
    return (
        "There are no labels in them, and this code uses labels. Have the dataset give one, or use "
        "%load_dataset with class folders or with --labels."
    )


def _uses_labels(site: BatchSite) -> bool:
    """Tells whether the code takes the batch's last variable for labels, by its name or by its use."""
    *others, name = site.variables
    tree = syntax.parse(frames.source_of(site.frame))
    for user in (tree.parent[read] for read in syntax.loads(name, tree.nodes[:1]) if others):
        is_tensor = isinstance(user, ast.Attribute) and hasattr(torch.Tensor, user.attr)
        is_in_loss = isinstance(user, ast.Call) and re.search(
            "loss|criterion|entropy", ast.unparse(user.func)
        )
        if is_tensor or is_in_loss or _USUAL_NAMES["label"].fullmatch(name):
            return True
    return False


def _values_on(frame: FrameType, line: int) -> list[Any]:
    """Returns the variables that the failing line passes to a call or an operator whole."""
    tree, names = syntax.parse(frames.source_of(frame)), frames.names_in(frame)
    users = (
        node
        for node in tree.nodes
        if isinstance(node, ast.Call | ast.BinOp) and syntax.spans(node, node, line)
    )
    return [value_of(child, names) for node in users for child in ast.iter_child_nodes(node)]


def _is_among(value: Any, others: list[Any]) -> bool:
    return any(value is other for other in others)


def _fix(site: BatchSite, wanted: Any, error: BaseException | None = None) -> str:
    """Says how to get these fields. With the error, it also says where `%autowrap on` alone would do."""
    if isinstance(wanted, dict):
        fields = ",".join(f"{key}={field}" for key, field in wanted.items())
    else:
        fields = ",".join(wanted) if isinstance(wanted, tuple) else wanted
    keyword = f"fields={wanted!r}".replace("'", '"')
    if hasattr(site.loader, "spec"):
        return f"Load it with --fields {fields} (in Python, {keyword})."
    wrapping = f"{site.name} = nbloader.wrap({site.name}, {keyword})"
    if not is_plain(site.loader):
        return f"Use {wrapping}."
    if error and not site.autowrap_is_on and _is_adaptable(site, error):
        return f"Run %autowrap on and then this cell again, or use {wrapping}."
    return f"Run %autowrap on --fields {fields} and then this cell again, or use {wrapping}."


def _is_adaptable(site: BatchSite, error: BaseException) -> bool:
    """Tells whether the loop itself shows what it needs, so that no fields have to be named."""
    if (usage := _usage_at(site)) is None:
        return False
    return usage.unpacks if isinstance(error, ValueError) else _looks_up_attributes(usage)


def _usage_at(site: BatchSite) -> LoopUsage | None:
    tree = syntax.parse(frames.source_of(site.frame))
    loop = next((loop for loop in syntax.loops_in(tree) if loop.node is site.statement), None)
    if loop is None:
        return None
    return LoopBody(loop, tree, frames.names_in(site.frame)).usage_of(site.batch_target, loop.body)


def _looks_up_attributes(usage: LoopUsage) -> bool:
    return bool(usage.attributes) or (usage.unpacks and any(map(_looks_up_attributes, usage.parts.values())))
