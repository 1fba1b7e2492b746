"""The widgets as a user works them: real JupyterLab, in Chromium, on an S3 server."""

import time

import nbformat
import pytest

from tests.support.browser import CHROMIUM, PATIENCE_MS, jupyterlab
from tests.support.images import textured, write_files
from tests.support.widgets import until

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=PATIENCE_MS)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on PATH")]

TRAINING = (
    "import torch; model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(3))\n"
    "for images, labels in loader: torch.nn.functional.cross_entropy(model(images), labels).backward()\n"
    "print(tuple(images.shape[1:]), bool((images[:, 0] == images[:, 1]).all()), len(model[1].weight.grad))"
)


@pytest.fixture(scope="module")
def lab(s3, tmp_path_factory):
    with jupyterlab(tmp_path_factory.mktemp("lab")) as lab:
        lab.open("tour.ipynb")
        lab.run("%load_ext nbloader")
        yield lab


def drag(slider, share):
    """Pulls the slider's first handle to a share of its track."""
    handle, mouse = slider.locator(".noUi-handle").first, slider.page.mouse
    handle.hover()
    track = slider.locator(".noUi-base").bounding_box()
    mouse.down()
    mouse.move(track["x"] + share * track["width"], track["y"], steps=4)
    mouse.up()


def test_browse_build_tune_apply_and_train(lab, pets_in_s3):
    builder = lab.run("%load_s3_dataset --size 32 --normalize none").locator(".nbl")
    names = builder.locator(".nbl-browser select")
    names.select_option(label=pets_in_s3.split("/")[2] + "/")
    names.select_option(label="data/")
    expect(builder).to_contain_text("3 folders")
    builder.get_by_role("button", name="Use this folder").click()
    expect(builder).to_contain_text("30 images")
    builder.get_by_label("Val fraction").fill("0.2")
    builder.get_by_role("button", name="Build").click()
    expect(builder).to_contain_text("Built loader, train_loader, val_loader")
    expect(builder.locator(".nbl-found img")).to_be_visible()

    builder.get_by_role("button", name="Put in a new cell").click()
    line = f"%load_s3_dataset {pets_in_s3} --val-fraction 0.2 --size 32 --normalize none"
    new_cell = lab.cells.locator(".cm-content").filter(has_text=line)
    question = lab.page.locator(".jp-Dialog", has_text="Run Command?")  # JupyterLab 4.5 asks first
    new_cell.or_(question).wait_for()
    if question.count():
        question.locator(".jp-mod-accept").first.click()
    expect(new_cell).to_have_count(1)

    studio = lab.run("%augment loader").locator(".nbl")
    picture, apply = studio.locator("img"), studio.get_by_role("button", name="Apply")
    expect(picture).to_be_visible()
    expect(apply).to_be_disabled()
    studio.locator(".nbl-steps > .widget-dropdown select").select_option(label="Grey")
    expect(studio).to_contain_text("RandomGrayscale(p=0.2)")
    before = picture.screenshot()
    drag(studio.locator(".nbl-step", has_text="Grey").locator(".widget-slider"), 1.1)
    expect(studio).to_contain_text("RandomGrayscale(p=1.0)")
    until(lambda: picture.screenshot() != before)
    assert lab.printed(TRAINING) == "(3, 32, 32) False 3"
    apply.click()
    expect(studio).to_contain_text("Applied")
    assert lab.printed(TRAINING) == "(3, 32, 32) True 3"


def test_the_still_is_hidden_while_the_widget_lives_and_is_saved(lab, pets):
    cell = lab.run(f"%load_dataset {pets} --ui --name saved")
    still = cell.locator(".jp-RenderedImage img")
    expect(still).to_be_attached()
    expect(still).to_be_hidden()
    position = lab.cells.count() - 2
    lab.run("%load_dataset --name saved")
    expect(still).to_be_visible()
    expect(cell.locator(".nbl")).to_have_count(0)

    def saved_outputs():
        lab.page.keyboard.press("Control+s")
        time.sleep(0.5)
        cells = nbformat.read(lab.folder / "tour.ipynb", as_version=4).cells
        return [output.data for cell in cells[position : position + 1] for output in cell.outputs]

    until(lambda: any("image/png" in bundle for bundle in saved_outputs()))


def test_both_fit_a_narrow_pane_in_the_dark_and_names_stay_text(lab, tmp_path):
    name = "<u>$x^2$ & co"
    write_files(tmp_path, {f"{name}/1.jpg": textured(1), "plain/1.jpg": textured(2)})
    builder = lab.run(f"%load_dataset {tmp_path} --ui --name odd").locator(".nbl")
    builder.get_by_role("button", name="Build").click()
    expect(builder).to_contain_text("Built odd")
    builder.get_by_role("button", name="Browse").click()
    expect(builder.locator("option", has_text=name)).to_have_count(1)
    studio = lab.run("%augment odd").locator(".nbl")
    expect(studio.locator("img")).to_be_visible()
    lab.set_theme("dark")
    lab.page.set_viewport_size({"width": 860, "height": 1300})
    for widget in (builder, studio):
        expect(widget).to_contain_text(name)
        expect(widget.locator("u, mjx-container")).to_have_count(0)
        until(lambda widget=widget: widget.bounding_box()["width"] < 500)
        assert widget.evaluate("root => root.scrollWidth <= root.clientWidth")
        assert widget.locator(".nbl-title b").evaluate(
            "b => getComputedStyle(b).color.match(/\\d+/)[0] > 200"
        )
