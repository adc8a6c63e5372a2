import itertools
import time

from sandmesh._backoff import JITTER, Backoff


def is_about(delay: float, seconds: float) -> bool:
    return seconds <= delay <= seconds * (1 + JITTER)


def test_delays_double_up_to_the_longest_and_start_again_after_a_reset():
    backoff = Backoff(1, 5)
    assert all(map(is_about, itertools.islice(backoff, 5), [1, 2, 4, 5, 5]))
    backoff.reset()
    assert is_about(backoff.next_delay(), 1)
    assert is_about(backoff.delay(10**6), 5)


def test_callers_that_fail_together_wait_for_different_times():
    assert len({Backoff(1, 5).next_delay() for _ in range(10)}) > 1


def test_a_servers_delay_is_kept_even_above_the_longest():
    assert is_about(Backoff(1, 5).next_delay(at_least=30), 30)


def test_the_window_starts_at_the_first_failure(monkeypatch):
    backoff = Backoff(1, 1)

    def retries_at(now: float) -> bool:
        with monkeypatch.context() as patch:
            patch.setattr(time, "monotonic", lambda: now)
            return backoff.next_delay_within(10) is not None

    assert [retries_at(now) for now in (100, 108, 109.5)] == [True, True, False]
    backoff.reset()
    assert retries_at(200)
