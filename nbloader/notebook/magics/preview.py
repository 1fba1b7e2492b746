"""`%preview`."""

from nbloader.notebook.magic import Call, magic
from nbloader.reports import preview as view


@magic("EXPR", options=view.OPTIONS)
def preview(call: Call) -> view.Preview:
    """Draws a loader, dataset, batch, tensor or array, ours or anyone's, with its normalisation undone.

    It moves neither the loader's epoch nor any random state.

    Examples:
      %preview loader
      %preview loader --count 4 --variants 7
      %preview images[:8] --normalize imagenet
      %preview frame --channels bgr
    """
    return view.preview(call.arguments[0], **call.options)
