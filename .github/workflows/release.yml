name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

# A hosted runner has 14 GB of disk, and pip's cache would hold a second copy of torch's CUDA libraries.
env:
  PIP_NO_CACHE_DIR: "1"

jobs:
  release:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make test
      - run: make release
        env:
          GH_TOKEN: ${{ github.token }}
          TAG: ${{ github.ref_name }}
