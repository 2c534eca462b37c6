# Runs the slow tests that test.yml leaves out. That workflow already covers the slow tests of the
# manual, the recipes, the reports and the installation.
name: slow
on:
  schedule:
    - cron: "17 3 * * 0"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  slow:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version-file: .python-version
      - run: make test-slow
        env:
          PYTEST_ADDOPTS: >-
            --ignore tests/docs --ignore tests/recipes --ignore tests/reports --ignore tests/install
