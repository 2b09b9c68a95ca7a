from pathlib import Path

import pytest
from numba import njit

from pyro_ising.utils.disk_cache import on_disk


def doubled(value):
    return 2 * value


@pytest.fixture
def fresh(monkeypatch, tmp_path):
    """Makes the function as a new process would find it."""
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("pyro_ising.utils.disk_cache._source_of", lambda _: "")
    return lambda: on_disk(njit(doubled))


def is_loaded(function, value=3):
    assert function(value) == 2 * value
    return bool(function.stats.cache_hits)


def test_each_signature_is_compiled_once(fresh):
    assert [is_loaded(fresh(), value) for value in (3, 0.25, 3, 0.25)] == [False, False, True, True]


@pytest.mark.parametrize(
    "damage",
    [lambda whole: b"", lambda whole: whole[: len(whole) // 2], lambda whole: whole[:500] + bytes(500) + whole[1000:]],
    ids=["empty", "truncated", "zeroed"],
)
def test_a_damaged_file_is_compiled_anew(fresh, tmp_path, damage):
    is_loaded(fresh())
    (path,) = tmp_path.rglob("*.nb?")
    path.write_bytes(damage(path.read_bytes()))
    assert [is_loaded(fresh()), is_loaded(fresh())] == [False, True]


def test_a_full_disk_stops_nothing(fresh, monkeypatch):
    def refuse(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", refuse)
    assert not is_loaded(fresh())
