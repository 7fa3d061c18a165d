"""The manual against itself, and against the code that it describes."""

import re
import runpy
from collections import Counter

import pytest
from test_imports import MAY_IMPORT

import quadtone.client
import quadtone.loader
import quadtone.workers.plugin
from quadtone.api.config import Config, Limits, StageConfig, load_config
from quadtone.cli.main import COMMANDS
from quadtone.protos.v1.api_pb2 import DESCRIPTOR
from support.manual import PAGES, ROOT, blocks, links, prose, read

GENERATOR = runpy.run_path(str(ROOT / "docs/reference.py"))
MOST_WORDS_IN_GUIDES = 9000  # code included


def anchors(page):
    """As GitHub makes them from headings."""
    return {
        re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-")
        for title in re.findall(r"(?m)^#+ (.*)", prose(page))
    }


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md", "CONTRIBUTING.md"])
def test_links_and_anchors_resolve(page):
    broken = []
    for link in links(prose(page)):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_readme_leads_to_every_page():
    assert {page for page in PAGES if page.startswith("docs/")} <= set(links(prose("README.md")))


def test_the_guides_stay_short():
    section = read("README.md").partition("## Guides")[2].partition("## Reference")[0]
    guides = {link for link in links(section) if link.endswith(".md")}
    words = {guide: len(read(guide).split()) for guide in guides}
    assert "docs/start.md" in words
    assert sum(words.values()) < MOST_WORDS_IN_GUIDES, words


@pytest.mark.parametrize("page", PAGES)
def test_no_table_has_a_row_twice(page):
    repeated = []
    for table in re.findall(r"(?m)(?:^\|.*\n)+", prose(page)):
        counts = Counter(table.splitlines())
        repeated += [row for row, count in counts.items() if count > 1]
    assert repeated == []


def test_the_reference_names_the_whole_interface():
    quoted = " ".join(re.findall(r"`([^`]+)`", prose("docs/api.md")))
    calls = [
        name
        for name in vars(quadtone.client.Client)
        if not name.startswith("_") and name != "close"
    ]
    rpcs = DESCRIPTOR.services_by_name["QuadtoneService"].methods_by_name
    settings = [name for model in (Config, StageConfig, Limits) for name in model.model_fields]
    names = {
        *COMMANDS,
        *calls,
        *rpcs,
        *settings,
        *quadtone.client.__all__,
        *quadtone.loader.__all__,
    }
    assert names - set(re.findall(r"\w+", quoted)) == set()


def test_the_guide_lists_what_a_plugin_may_import():
    section = prose("docs/plugins.md").partition("## What a plug-in may import")[2]
    cells = re.findall(r"(?m)^\| (`[^|]*)\|", section.partition("\n## ")[0])
    assert set(re.findall(r"\w+", " ".join(cells))) == set(quadtone.workers.plugin.__all__)


@pytest.mark.parametrize("page", GENERATOR["TABLES"])
def test_the_generated_tables_are_current(page):
    assert read(f"docs/{page}") == GENERATOR["current"](page), "run `make generated`"


def test_the_code_describes_every_generated_row():
    undescribed = []
    for tables in GENERATOR["TABLES"].values():
        for rows in tables.values():
            undescribed += [row[0] for row in rows() if not row[-1]]
    assert undescribed == []


def test_the_reference_has_the_configs_defaults():
    stated = dict(re.findall(r"(?m)^\| `(\w+)` \|(?: `--.*?` \|)? (\d+) \|", read("docs/api.md")))
    numbers = {name: str(value) for name, value in Config() if type(value) in (int, float)}
    assert numbers.items() <= stated.items()


def test_the_example_config_loads(tmp_path):
    [(_, text)] = blocks("docs/serving.md", "yaml")
    (tmp_path / "config.yaml").write_text(text)
    assert load_config(tmp_path / "config.yaml").stages.denoise.tp == 4


def test_the_architecture_has_the_table_of_imports():
    rows = re.findall(r"(?m)^\| `(\w+)/` \|[^|]*\|([^|]*)\|$", read("docs/architecture.md"))
    stated = {
        name: set(re.findall(r"`(\w+)`", cell))
        | ({*MAY_IMPORT} - {name} if "Any" in cell else set())
        for name, cell in rows
    }
    assert stated == MAY_IMPORT
