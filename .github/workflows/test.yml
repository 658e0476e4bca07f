name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

# A hosted runner has 14 GB of disk, and pip's cache would hold a second copy of torch's CUDA libraries.
env:
  PIP_NO_CACHE_DIR: "1"

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make test
