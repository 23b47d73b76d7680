"""How one rank ends the others, with no MPI."""

from argparse import Namespace
from types import SimpleNamespace

from castref.cli import ranks


def test_mpiexec_gets_time_to_pass_on_an_error_before_the_abort(monkeypatch):
    events = []
    monkeypatch.setattr(ranks.time, "sleep", lambda seconds: events.append("wait"))
    ranks.end_all(Namespace(comm=SimpleNamespace(Abort=events.append)), 3)
    assert events == ["wait", 3]
