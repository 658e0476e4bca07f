from tests.manual import run_snippets


def test_snippets_run():
    names = run_snippets("docs/operator.md")
    assert names["y"].shape == names["v"].shape
