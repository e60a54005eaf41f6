import re

from tests.conftest import ROOT
from tests.processes import python

COMPARE_FITS = ROOT / "examples" / "compare_fits.py"


def test_the_comparison_of_fits_is_short_and_gives_the_figures_in_the_manuals_chart(tmp_path):
    assert len(COMPARE_FITS.read_text().splitlines()) < 40
    printed = python(COMPARE_FITS, tmp_path / "fits.svg", PYTHONUTF8=1).stdout
    waste = dict(re.findall(r"^(.+?) +([\d.]+)% ", printed, re.M))
    assert len(waste) == 7
    assert float(waste["best fit"]) < float(waste["next fit"]) < float(waste["worst fit"])
    for chart in (tmp_path / "fits.svg", ROOT / "docs" / "images" / "fits.svg"):
        labels = re.findall(r"<!-- (.*?) -->", chart.read_text())
        assert {*waste, *waste.values()} <= set(labels)
