import re


def test_snippets_run(pytestconfig):
    page = (pytestconfig.rootpath / "docs/operator.md").read_text("utf-8")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), names)
    assert names["y"].shape == names["v"].shape
