"""Runs each page's Python blocks in order, and the examples on made-up data."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from oracles import make_image
from PIL import Image

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [p for p in [ROOT / "README.md", *ROOT.glob("docs/*.md")] if BLOCK.search(p.read_text())]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(BLOCK.findall(page.read_text())), page.name, "exec"), {})


@pytest.mark.parametrize("line", ["fill_in_image.py in.png", "kinetic.py in.npy", "own_loss.py"])
def test_example(line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(make_image()).save("in.png")
    np.save("in.npy", np.where(make_image() > 200, np.nan, make_image()).reshape(8, 6, 10, 12))
    monkeypatch.setattr("sys.argv", [*line.split(), "out.png"])
    runpy.run_path(ROOT / "examples" / line.split()[0])
    assert Image.open("out.png").width > 100
