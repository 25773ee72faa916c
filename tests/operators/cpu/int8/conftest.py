import pytest
from guarded import check_bounds


@pytest.fixture(autouse=True)
def fences(monkeypatch):
    """These kernels read and write whole vectors where they can, so every test checks their bounds."""
    check_bounds(monkeypatch)
