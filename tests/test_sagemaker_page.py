"""The way from a notebook to a training job, as docs/sagemaker.md prints it."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.support.s3_server import free_port

pytestmark = pytest.mark.slow
PAGE = (Path(__file__).parents[1] / "docs" / "sagemaker.md").read_text(encoding="utf-8")
SOURCE = "s3://bucket/clothes"


def block_with(text):
    (block,) = [block for block in re.findall(r"(?s)```\w+\n(.*?)```", PAGE) if text in block]
    return block


def test_the_script_holds_the_call_that_the_notebook_prints(kernel, pets_in_s3):
    printed = kernel.run(block_with("to_code()").replace(SOURCE, pets_in_s3)).stdout
    call = printed.replace(pets_in_s3, SOURCE)
    assert call == block_with(f'nbloader.load("{SOURCE}"')
    assert call.replace(f'"{SOURCE}"', "source").removesuffix(")\n") in block_with("init_process_group")


def test_the_script_trains_on_two_ranks_and_saves_a_model(pets, tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "train.py").write_text(block_with("init_process_group"))
    settings, arguments = map(shlex.split, block_with(" torchrun ").split(" torchrun "))
    environment = dict(setting.replace(SOURCE, str(pets)).split("=", 1) for setting in settings)
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    result = subprocess.run(
        [sys.executable, *torchrun, *arguments, "--pretrained", "0"],
        cwd=tmp_path,
        env=os.environ | environment | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    shares = re.findall(r"epoch (\d), rank (\d): (\d+) images, loss \d", result.stdout)
    assert sorted(shares) == [(epoch, rank, "15") for epoch in "12" for rank in "01"]
    saved = torch.load(tmp_path / "model.pt")
    assert saved["classes"] == ["bird", "cat", "dog"]
    assert saved["model"]["fc.weight"].shape == (3, 512)
    assert saved["model"]["bn1.num_batches_tracked"] == 2
