name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run

  # fusednorm uses private names of torch's, so it should learn of a change before its users do.
  nightly:
    if: github.event_name == 'schedule' || github.event_name == 'workflow_dispatch'
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install torch's nightly build
        env:
          INDEX: ${{ vars.TORCH_NIGHTLY_INDEX }}
        run: |
          python -m venv .venv
          .venv/bin/pip install --pre torch torchvision --index-url "${INDEX:?set TORCH_NIGHTLY_INDEX; see CONTRIBUTING.md}"
      - run: .ci/run
