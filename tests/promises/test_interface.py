from tests.promises.interface import current, promised


def test_the_public_interface_is_the_promised_one():
    now, before = current(), promised()
    assert not sorted(before - now), "programs that use these would break"
    assert not sorted(now - before), "if these are to stay for good, run `python -m tests.promises.interface`"
