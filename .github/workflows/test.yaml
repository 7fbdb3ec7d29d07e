name: test
on:
  push:
    branches: [main]
  pull_request:
  workflow_call:
permissions:
  contents: read
jobs:
  test:
    runs-on: ubuntu-24.04 # it has Docker, so the cluster is kind
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: make test
  test-slow:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # the upgrade test builds the previous release from the history
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Allow the network namespace in which real engines run
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make test-slow
