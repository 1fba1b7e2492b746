"""The dry run, the result as it is drawn, and the docs."""

import re
import time

import numpy as np
import pytest

from nbloader.notebook.magics.transform import transform_dataset as magic
from tests.export.jobs import PAGE, column, examples, files_in, halve, transform, write_boxes
from tests.notebook.test_magics_page import tables
from tests.support.images import write_classes


def test_a_dry_run_writes_nothing_and_estimates(pets, tmp_path):
    def tile(sample):
        time.sleep(0.02)
        return [halve(sample), {"image": sample["image"].rotate(180)}]

    estimate = transform(pets, tile, tmp_path / "out", dry_run=True)
    assert not (tmp_path / "out").exists()
    result = transform(pets, tile, tmp_path / "out")
    assert (estimate.read, estimate.written) == (result.read, result.written) == (30, 60)
    assert estimate.bytes == pytest.approx(result.bytes, rel=0.15)
    assert estimate.seconds >= 30 * 0.02

    assert estimate.preview.titles[:3] == ["in: 96×72, bird", "→ 48×36, bird", "→ 96×72, bird"]
    before, _, after = estimate.preview.images[:3]
    assert np.array_equal(before, column(pets, "image")[0])
    assert np.abs(after.astype(int) - before[::-1, ::-1]).mean() < 3
    assert "Nothing was written" in estimate._repr_html_()


def test_a_dry_run_shows_new_labels_and_what_is_dropped_and_spares_an_earlier_result(pets, tmp_path):
    transform(pets, halve, tmp_path)
    before = files_in(tmp_path)
    estimate = transform(
        pets, lambda each: {"label": "pet"} if each["label"] else None, tmp_path, dry_run=True
    )
    assert {"→ 96×72, pet", "→ dropped"} <= set(estimate.preview.titles)
    assert 0 < estimate.dropped < 15
    assert files_in(tmp_path) == before


def test_a_dry_run_draws_boxes(tmp_path):
    options = write_boxes(tmp_path / "in")
    estimate = transform(tmp_path / "in", lambda sample: sample, tmp_path / "out", dry_run=True, **options)
    assert estimate.preview.titles[2:4] == ["in: 96×72, 2 boxes", "→ 96×72, 2 boxes"]


def test_the_result_draws_itself_and_names_stay_text(tmp_path):
    source = write_classes(tmp_path / "in", {"<script>": 2, "b": 2})
    result = transform(source, lambda each: {"<i>": 1 / each["label"]}, tmp_path / "<b>", on_error="skip")
    page = result._repr_html_()
    assert "data:image/png" in page
    assert "&lt;script&gt;/0000.jpg: ZeroDivisionError" in page
    assert not re.search("<script>|<i>|/<b>", page)
    assert result.preview.titles == ["b", "b"]


def test_the_table_of_flags_is_current():
    heading, _, own = tables(magic).split("\n### ")[1].partition("\n")
    assert heading == "Job" and own in PAGE.read_text(encoding="utf-8")


@pytest.mark.parametrize("in_s3", [False, True])
def test_the_pages_examples_run(pets, tmp_path, s3, in_s3):
    variables = {"source": pets, "dest": f"s3://{s3.new_bucket()}/out" if in_s3 else tmp_path}
    for example in examples():
        if "ray" not in example and "def tile" not in example:  # test_ray.py and test_sources.py run those
            exec(example.replace("shrink, dest", "shrink, dest, num_workers=0"), variables)
    assert next(iter(variables["loader"]))[2].tolist() == [96] * 30
    assert (variables["image"].size, variables["label"]) == ((96, 72), 0)
