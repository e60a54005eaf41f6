import re
from importlib.util import find_spec

import pytest

import jitalloc as ja
from jitalloc.policies.registry import BUILT_IN
from tests.conftest import ROOT, absent
from tests.manual import PAGES, blocks
from tests.processes import python


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    return tmp_path


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_the_python_examples_run(page, folder):
    if "import torch" in "".join(blocks(page, "python")) and not find_spec("torch"):
        absent("PyTorch is not installed")
    (folder / "page.py").write_text("\n".join(blocks(page, "python")))
    assert "Traceback" not in python("page.py", cwd=folder, MPLBACKEND="agg").stderr


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "console")], ids=lambda p: p.name)
def test_the_commands_print_what_the_page_shows(page, folder):
    sessions = "".join(blocks(page, "console")).replace("\\\n", "")
    for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", sessions, re.M):
        arguments = command.replace("scripts/run", "jitalloc").split()
        printed = " ".join(python("-m", *arguments, cwd=folder).stdout.split())
        for line in shown.splitlines():
            assert line == "..." or " ".join(line.split()) in printed


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda p: p.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_has_every_public_name_and_setting():
    reference = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in ja.__all__ if not re.search(rf"`{name}\b", reference)] == []
    policies = (ROOT / "docs" / "policies.md").read_text()
    assert [name for model in BUILT_IN for name in model.settings if name not in policies] == []
