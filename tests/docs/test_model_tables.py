"""The generated tables of models.md against the families."""

import runpy

from quadtone.workers.families import families
from support.manual import ROOT, read

SCRIPT = runpy.run_path(str(ROOT / "docs/model_tables.py"))


def test_the_tables_of_models_are_current():
    assert read("docs/models.md") == SCRIPT["current"](), "run `make generated`"


def test_every_family_has_a_row():
    described = SCRIPT["CONFIGS"]["described_families"]()
    assert {type(family) for family in described.values()} == set(families())
