"""`%augment` opens the augmentation studio."""

from nbloader.notebook.magic import Call, magic


@magic("NAME")
def augment(call: Call) -> None:
    """Opens the augmentation studio on a loader or a dataset, ours or anyone's.

    Add, tune and reorder steps, and see what the model would get. The loader is untouched until Apply.

    Examples:
      %augment loader
      %augment loaders["train"]
    """
    from nbloader.notebook.widgets.studio import open_studio

    open_studio(call.shell, call.arguments[0], call.expression)
