# Needs Linux, Python 3.11 or later, Rust 1.95 or later and a C compiler. The rest goes into .venv and target.

PYTHON ?= python3
# A model's name on Hugging Face, or a folder of safetensors files.
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct

# The image to build Shardwell's on.
BASE ?= debian:bookworm-slim

FEATURES := $(shell $(PYTHON) tools/build_backend.py)

export VIRTUAL_ENV := $(CURDIR)/.venv
# Without cached bytecode every process of a test compiles torch again.
unexport PYTHONDONTWRITEBYTECODE
# cargo would look for a job server that make does not hand to it.
unexport MAKEFLAGS
export PATH := $(VIRTUAL_ENV)/bin:$(PATH)

.PHONY: bench demo develop test test-python test-rust test-rdma test-compose test-install lint install wheel sdist interop

demo: install .venv/demo
	python examples/reshard_model.py "$(MODEL)"

# Valkey or Redis joins in if its server is on the path.
bench: install .venv/bench
	python -m benchmarks

test: test-python test-rust

test-python: develop
	pytest --numprocesses 3

test-rust:
	cargo test --workspace --locked $(FEATURES)

# The RDMA tests, in a virtual machine with Soft-RoCE. It needs x86-64 Debian, and root or sudo to install packages.
test-rdma: develop
	SHARDWELL_TEST_RDMA=1 SHARDWELL_TEST_PROGRAM=$(CURDIR)/target/debug/shardwell tools/rdma-lab \
		.venv/bin/python -m pytest -m rdma python/tests/test_transports.py python/tests/test_rdma.py

# maturin would compile most crates a second time, since the binding alone has other features than the workspace.
develop: .venv/test
	cargo build --workspace --locked $(FEATURES)
	install target/debug/lib_native.so python/shardwell/_native.abi3.so
	echo $(CURDIR)/python > "$$(python -c 'import site; print(site.getsitepackages()[0])')/shardwell.pth"
	printf '#!%s\nfrom shardwell.__main__ import main\nmain()\n' $(VIRTUAL_ENV)/bin/python > .venv/bin/shardwell
	chmod +x .venv/bin/shardwell

lint: .venv/test
	cargo fmt --all --check
	nice cargo clippy --workspace --all-targets --locked $(FEATURES) -- -D warnings
	nice cargo clippy --package shardwell-transport --locked -- -D warnings
	ruff format --check
	ruff check
	mypy
	python tools/licences.py

install: .venv/build
	maturin develop --locked $(FEATURES) --release

# Linked by zig against glibc 2.28, so that it runs on older systems than this one. zig names headers below the
# current directory by relative paths, which rdma-sys's build would not find, so it runs in dist.
wheel: .venv/wheel
	mkdir -p dist && rm -f dist/*.whl
	python tools/licences.py
	cd dist && maturin build --manifest-path ../python/Cargo.toml --locked $(FEATURES) --release --zig \
		--compatibility manylinux_2_28 --out .

sdist: .venv/build
	maturin sdist --out dist

# Installs the wheel, the sdist and the last commit, each into an empty environment, and uses them.
test-install: wheel sdist
	python tools/check_install.py dist/*.whl dist/*.tar.gz git+file://$(CURDIR)

# Needs Docker.
test-compose: wheel
	docker build --network host --build-arg BASE=$(BASE) --file deploy/Dockerfile --tag shardwell .
	python deploy/check_compose.py

# Other projects' own clients against the wheel. It downloads about 20 GB.
interop: wheel .venv/interop
	python interop/run.py $(SUITES)

.venv/pyvenv.cfg:
	@command -v cargo >/dev/null || { echo "cargo is missing: install Rust from https://rustup.rs" >&2; exit 1; }
	$(PYTHON) -m venv .venv
	pip install --quiet 'pip>=25.1'

# Each stamp stands for a dependency group of pyproject.toml.
.venv/bench .venv/build .venv/demo .venv/interop .venv/test .venv/wheel: .venv/%: pyproject.toml | .venv/pyvenv.cfg
	pip install --quiet --no-compile --group $*
	touch $@
