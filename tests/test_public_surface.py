"""A program written against a release keeps working."""

from support.processes import ROOT
from support.surface import surface


def test_everything_that_has_been_released_is_still_there():
    released = set((ROOT / "tests/data/surface.txt").read_text().splitlines())
    assert len(released) > 500
    assert sorted(released - set(surface())) == []
