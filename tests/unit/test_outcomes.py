"""The daemon reads the board while the worker writes it, so the order of the writes matters."""

from gpud._pickling.state import state
from gpud._runtime import board, outcomes, streams


def test_notes_for_a_wait_are_written_while_the_board_shows_submitted_work(monkeypatch):
    notes = []
    monkeypatch.setattr(state, "outcomes", {})
    monkeypatch.setattr(
        streams, "note", lambda text: notes.append((text, board._page[board._IS_SUBMITTED]))
    )
    failed = {"title": "fit", "cancelled": False, "failure": b"", "error": "no data"}
    for outcome in {"cancelled": False, "last_line": "epoch 25\n"}, failed, failed:
        outcomes.begin("fit")
        outcomes.end(outcome)
    assert [each for each in notes if each[0]] == [
        ("epoch 25\n", True),
        ("gpud: fit has failed too: no data\n", True),
    ]
