# Needs Linux, Python 3.11 or later, Rust 1.95 or later and a C compiler. The rest goes into .venv and target.

PYTHON ?= python3
# A model's name on Hugging Face, or a folder of safetensors files.
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct

export VIRTUAL_ENV := $(CURDIR)/.venv
export PATH := $(VIRTUAL_ENV)/bin:$(PATH)

.PHONY: demo test lint install wheel interop

demo: install .venv/demo
	python examples/reshard_model.py "$(MODEL)"

test: .venv/test
	cargo test --workspace --locked
	maturin develop --locked
	pytest

lint: .venv/test
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings
	ruff format --check
	ruff check
	mypy

install: .venv/build
	maturin develop --locked --release

wheel: .venv/build
	maturin build --locked --release --out dist

# Other projects' own clients against the wheel. It downloads about 20 GB.
interop: wheel .venv/interop
	python interop/run.py $(SUITES)

.venv/pyvenv.cfg:
	@command -v cargo >/dev/null || { echo "cargo is missing: install Rust from https://rustup.rs" >&2; exit 1; }
	$(PYTHON) -m venv .venv
	pip install --quiet 'pip>=25.1'

# Each stamp stands for a dependency group of pyproject.toml.
.venv/build .venv/demo .venv/interop .venv/test: .venv/%: pyproject.toml | .venv/pyvenv.cfg
	pip install --quiet --no-compile --group $*
	touch $@
