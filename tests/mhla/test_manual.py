import pytest

from tests.manual import snippets


@pytest.mark.parametrize("page", ["mhla.md", "mhla-machines.md"])
def test_the_examples_and_their_assertions_run(page):
    (example,) = snippets(f"docs/{page}")
    exec(example, {})
