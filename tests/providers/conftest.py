import pytest

from tests.providers.running import ROOT, install
from trivium.providers import registry
from trivium.providers.isolation import shutdown


@pytest.fixture
def pid_file(tmp_path, monkeypatch):
    """Installs the faulty provider, which writes the id of the process that compiles to this file."""
    install(tmp_path, faulty="tests.providers.faulty:FaultyProvider")
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("FAULTY_PID_FILE", str(tmp_path / "pid"))
    shutdown()
    registry._plug_ins.cache_clear()
    yield tmp_path / "pid"
    shutdown()
    registry._plug_ins.cache_clear()
