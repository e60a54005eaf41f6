"""The frozen description of the first release."""

import json

from tests.conftest import ROOT

FOLDER = ROOT / "tests" / "data" / "released"
FILES = FOLDER / "files"


def table(name):
    return json.loads((FOLDER / f"{name}.json").read_text())
