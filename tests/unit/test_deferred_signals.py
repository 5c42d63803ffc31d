"""Ctrl-C and an alarm wait for the end of a step that must not be cut short."""

import signal

import pytest
from gpud._system import signals


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGALRM])
def test_a_handler_runs_after_the_step_and_is_put_back(number):
    def give_up(*_):
        raise TimeoutError

    before, done = signal.signal(number, give_up), []
    try:
        with pytest.raises(TimeoutError), signals.interrupts_deferred():
            signal.raise_signal(number)
            done.append(True)
        assert done and signal.getsignal(number) is give_up
    finally:
        signal.signal(number, before)
