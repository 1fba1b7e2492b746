"""`make demo`: runs the quickstart notebook, prints what it printed, and leaves it as a page."""

import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from nbconvert import HTMLExporter
from traitlets.config import Config

ROOT = Path(__file__).parents[1]


def print_outputs(cell, **_):
    for output in cell.outputs:
        if output.output_type == "stream":
            print(output.text, end="", flush=True)
        elif output.output_type != "error" and "application/vnd.jupyter.widget-view+json" not in output.data:
            print(output.data["text/plain"], flush=True)


def main(page=ROOT / "build" / "quickstart.html"):
    notebook = nbformat.read(ROOT / "notebooks" / "quickstart.ipynb", as_version=4)
    print("Running notebooks/quickstart.ipynb", flush=True)
    with tempfile.TemporaryDirectory() as sockets:
        config = Config(KernelManager={"transport": "ipc", "ip": f"{sockets}/kernel"})
        client = NotebookClient(notebook, config=config, timeout=None, on_cell_executed=print_outputs)
        try:
            client.execute(cwd=str(ROOT / "notebooks"))
        except CellExecutionError as error:
            sys.exit(f"{error.ename}: {error.evalue}")
    page = Path(page).absolute()
    page.parent.mkdir(parents=True, exist_ok=True)
    # Without these scripts the page opens offline.
    exporter = HTMLExporter(require_js_url="", mathjax_url="")
    page.write_text(exporter.from_notebook_node(notebook)[0], encoding="utf-8")
    print(f"Open {page.as_uri()}")


if __name__ == "__main__":
    main(*sys.argv[1:])
