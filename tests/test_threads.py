import pytest

from vidshadow.pipeline.threads import read_ahead, write_behind


def raise_close_error():
    raise OSError("close failed")


def test_read_ahead_raises_the_error_of_close_after_the_last_item():
    received = []
    with pytest.raises(OSError, match="close failed"), read_ahead(range(20), raise_close_error) as items:
        received.extend(items)
    assert received == list(range(20))


def test_read_ahead_prefers_the_read_error_to_the_close_error():
    with pytest.raises(ZeroDivisionError), read_ahead((1 / n for n in (1, 0)), raise_close_error) as items:
        list(items)


def test_write_behind_runs_no_call_after_a_failed_one():
    written = []
    with pytest.raises(ZeroDivisionError), write_behind() as submit_call:
        for divisor in (1, 0, 2, 4):
            submit_call(lambda value: written.append(1 / value), divisor)
    assert written == [1]
