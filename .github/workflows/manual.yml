name: manual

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
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - run: make docs
      - uses: actions/upload-pages-artifact@v4
        with:
          path: site

  publish:
    if: github.event_name == 'push'
    needs: build
    runs-on: ubuntu-latest
    environment: github-pages
    concurrency: pages
    permissions:
      id-token: write
      pages: write
    steps:
      - uses: actions/deploy-pages@v4
