"""A progress bar drawn as HTML. tqdm's own is a widget, which a saved notebook shows as "model not found"."""

from typing import Any

from IPython.display import DisplayHandle, display
from tqdm import tqdm

from nbloader.reports import markup


class NotebookBar(tqdm):  # type: ignore[type-arg]
    """Draws itself in one output, which it empties when the work ends."""

    _output: DisplayHandle | None = None

    def __init__(self, **options: Any) -> None:
        # With `gui`, tqdm writes nothing to the stream, and leaves all drawing to `display`.
        options.setdefault("mininterval", 0.25)
        options.update(gui=True)
        super().__init__(**options)

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        figures: dict[str, Any] = {**self.format_dict, "ncols": 0}
        text = self.format_meter(**figures)
        value = f' max="{self.total}" value="{self.n}"' if self.total else ""
        bar = markup.Html(f'<progress{value} style="width:120px;margin-right:10px"></progress>')
        bundle = {"text/html": str(markup.block(bar, markup.muted(text))), "text/plain": text}
        if self._output:
            self._output.update(bundle, raw=True)
        else:
            self._output = display(bundle, raw=True, display_id=True)
        return True

    def close(self) -> None:
        super().close()
        if output := self._output:
            self._output = None
            output.update({"text/plain": ""}, raw=True)
