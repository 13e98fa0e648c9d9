name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  make:
    name: make ${{ matrix.targets }} (Python ${{ matrix.python }})
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { python: "3.11", targets: lint docs demo }
          - { python: "3.11", targets: test }
          - { python: "3.11", targets: test-slurm, root: true }
          - { python: "3.10", targets: test-xla, root: true }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      # Slurm and the network namespace of these two targets need root.
      - run: ${{ matrix.root && 'sudo --preserve-env env "PATH=$PATH"' || '' }} make ${{ matrix.targets }}
