name: Build

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  packages:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install the toolchain and the RDMA headers
        run: |
          rustup default 1.95
          sudo apt-get update
          sudo apt-get install -y pkg-config libibverbs-dev librdmacm-dev libclang-dev
      - name: Check licences, build the wheel and the sdist, and use each
        run: make test-install FEATURES='--features rdma'
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: dist/
