import json
import runpy
import sys
from pathlib import Path

import pytest
import torch


@pytest.fixture(scope="module")
def main():
    return runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "gpu.py"))["main"]


def test_the_small_mode_checks_and_times_every_section(main, capsys):
    assert main(["--small", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert {row["section"] for row in rows} == {"layers", "attention", "step"}
    assert all(row["speedup"] > 0 for row in rows)
    dense, four_bit, fp8 = (row for row in rows if row["section"] == "step")
    assert max(four_bit["weight_bytes"], fp8["weight_bytes"]) < dense["weight_bytes"]
    assert four_bit["error"] > fp8["error"] > dense["error"] == 0


def test_a_wrong_result_fails_the_run(main, capsys, monkeypatch):
    monkeypatch.setitem(main.__globals__, "attention", lambda q, k, v, kernel: v)
    assert main(["--small", "--only", "attention"]) == 1
    assert "FAILED: it differs from the reference" in capsys.readouterr().out


def test_it_says_what_it_skips_without_diffusers(main, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    assert main(["--small", "--only", "step"]) == 0
    assert "skipped: the FLUX.1 step needs diffusers" in capsys.readouterr().out


def test_it_refuses_full_size_without_a_gpu(main, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        main([])
    assert "no GPU" in capsys.readouterr().err
