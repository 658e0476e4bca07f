import re
from pathlib import Path

import pytest


@pytest.mark.parametrize("page", ["mhla.md", "mhla-machines.md"])
def test_the_examples_and_their_assertions_run(page):
    text = (Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    exec(example, {})
