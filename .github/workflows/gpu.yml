name: gpu

on: workflow_dispatch

permissions:
  contents: read

jobs:
  gpu:
    runs-on: [self-hosted, gpu]
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make test-gpu
