name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          # The last is the default.
          python-version: |
            3.13
            3.11
      - run: .ci/run
        env:
          # The real test images are not in the repository; see docs/contributing.md.
          KERAS_VIT_TEST_DATA: none

  systems:
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        system: [windows-latest, macos-latest]
    env:
      KERAS_VIT_TEST_DATA: none
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: pip install ".[jax,test]"
      - run: keras-vit classify examples/cat.jpg
      - run: python -m pytest -q -n auto
      # These take an older JAX.
      - run: pip install ".[jax,export-jax,tune,test]"
      - run: python -m pytest -q -n auto tests/export

  installs:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      matrix:
        backend: [jax, tensorflow, torch]
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.13
            3.11
      - run: pip install uv
      - run: .ci/installs "$BACKEND":{3.11:highest,3.13:highest,3.11:lowest-direct}
        env:
          BACKEND: ${{ matrix.backend }}
