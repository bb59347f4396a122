name: CI
on:
  push:
    branches: [main]
  pull_request:
  schedule: # A new JAX can break gradtx without any commit here.
    - cron: "17 4 * * 1"
permissions:
  contents: read
jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: ${{ github.event_name == 'schedule' && 120 || 60 }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: |
            3.11
            3.13
      - run: .ci/run
        env:
          FULL: ${{ github.event_name == 'schedule' && '1' || '' }}
