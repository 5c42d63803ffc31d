# Needs Rust, Python 3.10 or later, and make. Everything is installed into $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# Use the machine's certificates, as pip does.
export UV_SYSTEM_CERTS ?= 1
UV_INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
# The release that tests/compat upgrades from, and where its package and binary are kept.
RELEASE := b13b1907b533bbd1e823daf0a9fd93470da8ae83
RELEASED := $(abspath $(or $(CARGO_TARGET_DIR),target))/released/$(RELEASE)
# What `make dist` builds for. torch's own wheels need this glibc too.
ARCHS ?= x86_64 aarch64
MANYLINUX := manylinux_2_28

.PHONY: lab demo check test test-slow released test-browser test-matrix test-oldest test-newest test-dist test-pretrained test-notebooks test-cluster test-vm fuzz bench peers soak lint reference wheel dist install develop clean

# Opens JupyterLab on a notebook that uses the gpud kernel. `SIMULATE=1` simulates GPUs.
lab: $(VENV)/.lab install
	$(if $(SIMULATE),$(BIN)/python tests/sim) $(BIN)/jupyter lab examples/demo.ipynb $(ARGS)

# `make demo SIMULATE=1` trains on simulated GPUs.
demo: $(VENV)/.demo install
	$(if $(SIMULATE),$(BIN)/python tests/sim) $(BIN)/python examples/cross_validation.py

# The quick loop: it builds no wheel and starts no daemon.
check: lint
	cargo test --locked --workspace --lib --bins
	PYTHONPATH=$(abspath python) $(BIN)/pytest --quiet tests/unit

test: $(VENV)/.dev $(VENV)/.colab install released
	cargo test --locked --workspace
	$(BIN)/pytest --timeout 300 --durations 10 --numprocesses 2 --dist loadfile -m "not slow" --ignore tests/browser --ignore tests/dist --ignore tests/gpu --ignore tests/notebooks --ignore tests/pretrained --ignore tests/vm
	$(BIN)/pytest --timeout 300 --durations 10 --numprocesses auto -m "not slow" tests/gpu

test-slow: $(VENV)/.dev $(VENV)/.colab install released
	$(BIN)/pytest --timeout 600 --numprocesses 2 --dist loadfile -m slow tests/e2e tests/compat $(ARGS)
	$(BIN)/pytest --timeout 600 --numprocesses auto -m slow tests/gpu $(ARGS) || test $$? = 5  # none chosen

# A source archive has no history to build it from. The upgrade tests then skip, except in CI.
released: $(if $(shell git rev-parse --quiet --verify '$(RELEASE)^{commit}' 2>/dev/null),$(RELEASED)/gpud)

# It has a target directory of its own: cargo would take its crates for the present ones.
$(RELEASED)/gpud:
	mkdir -p $(@D)/source
	git archive $(RELEASE) | tar -x -C $(@D)/source
	cd $(@D)/source && CARGO_INCREMENTAL=0 cargo build --locked --target-dir ../build --bin gpud
	rm -rf $(@D)/python
	mv $(@D)/source/python $(@D)/build/debug/gpud $(@D)
	rm -rf $(@D)/source $(@D)/build

# The core tests at both ends of what is supported. Each end has an environment of some 7 GB, with
# the dependency group of its name. A Python may be a version, which uv fetches, or a path.
OLDEST_PYTHON ?= 3.10
NEWEST_PYTHON ?= 3.15
CORE := values marks handles proxies changes globals sending owners never_silent like_local \
	views array_state parking modules memory checkpoints protocol workers training
test-matrix: test-oldest test-newest
test-oldest: END_PYTHON = $(OLDEST_PYTHON)
test-newest: END_PYTHON = $(NEWEST_PYTHON)
test-oldest test-newest: test-%: wheel
	$(BIN)/uv venv --quiet --allow-existing --python $(END_PYTHON) $(VENV)-$*
	$(BIN)/uv pip install --quiet --python $(VENV)-$* --upgrade --reinstall-package gpud \
		dist/*.whl --group $*
	$(VENV)-$*/bin/pytest --timeout 300 --numprocesses 2 --dist loadfile -m "not slow" \
		-k "not fastai" $(wildcard $(CORE:%=tests/e2e/*/test_%.py)) tests/unit/test_open_loops.py \
		'tests/e2e/parking/test_fidelity.py::test_torchs_objects_go_on_as_they_would_have[Everyday]' \
		$(ARGS)

# It needs micromamba, and qemu-user for the other processor.
test-dist: $(VENV)/.dist dist
	$(BIN)/pytest --timeout 1800 tests/dist $(ARGS)

# It needs Chromium on the PATH. `ARGS="--picture docs/kernel.png"` also takes the README's picture.
test-browser: $(VENV)/.dev $(VENV)/.browser install
	$(BIN)/pytest --timeout 600 tests/browser $(ARGS)

# It downloads three small models from Hugging Face.
test-pretrained: $(VENV)/.dev install
	$(BIN)/pytest --timeout 600 tests/pretrained $(ARGS)

# It downloads three too. Choose notebooks as in `make test-notebooks ARGS="-k fastai"`.
test-notebooks: $(VENV)/.dev install
	$(BIN)/pytest --timeout 1800 tests/notebooks $(ARGS)

# As root. Slurm's part needs slurmctld, slurmd and slurm-client.
test-cluster: $(VENV)/.dev $(VENV)/.bench install
	GPUD_TEST_CLUSTER=1 $(BIN)/pytest --timeout 600 tests/cluster $(ARGS)

# As root, with qemu-system-x86 and debootstrap. The guest's Debian is cached in ~/.cache/gpud-vm.
test-vm: $(VENV)/.dev install released
	$(BIN)/pytest --timeout 1800 tests/vm $(ARGS)

# Needs `cargo install cargo-fuzz`. ARGS is the seconds for each parser.
fuzz:
	fuzz/run $(ARGS)

# On an idle machine. Pass options as in `make bench ARGS="--quick --only call"`.
bench: $(VENV)/.bench install
	$(BIN)/python bench/run.py $(ARGS)

peers: $(VENV)/.bench install
	$(BIN)/python bench/peers.py $(ARGS)

# As root it runs in every mode. Pass options as in `make soak ARGS="no-cgroup --seed 7"`.
soak: $(VENV)/.dev install
	$(BIN)/python tests/soak/soak.py $(ARGS)

lint: $(VENV)/.dev
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy

# Writes docs/reference from the docstrings, the command's help and the config's comments.
reference: $(VENV)/.dev install
	$(BIN)/python docs/reference/generate.py
	$(BIN)/python docs/reference/from_binary.py

# For this machine only.
wheel: $(BIN)/maturin
	rm -f dist/*.whl
	$(BIN)/maturin build --release --out dist

# What a release publishes. zig links against the old glibc, and for the other processor.
dist: $(VENV)/.dist
	@for target in $(ARCHS:=-unknown-linux-gnu); do \
		test -d "$$(rustc --print target-libdir --target $$target)" || \
		{ echo "Rust cannot build for $$target yet: run \`rustup target add $$target\`" >&2; exit 1; }; \
	done
	rm -rf dist/release
	$(BIN)/maturin sdist --out dist/release
	for target in $(ARCHS:=-unknown-linux-gnu); do \
		PATH="$(BIN):$$PATH" maturin build --release --zig --target $$target \
			--compatibility $(MANYLINUX) --out dist/release || exit; \
	done

# Tests and the demo run from the wheel, as users do.
install: wheel
	$(UV_INSTALL) --reinstall-package gpud dist/*.whl

# For working on gpud: Python changes apply at once, and Rust changes after running this again.
develop: $(VENV)/.dev
	VIRTUAL_ENV=$(abspath $(VENV)) PATH="$(BIN):$$PATH" $(BIN)/maturin develop --uv

$(BIN)/maturin:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv maturin

$(addprefix $(VENV)/.,bench browser demo dev dist lab): $(VENV)/.%: pyproject.toml | $(BIN)/maturin
	$(UV_INSTALL) --group $*
	touch $@

$(VENV)/.colab: pyproject.toml | $(BIN)/maturin
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(VENV)/colab
	$(BIN)/uv pip install --quiet --python $(VENV)/colab --group colab
	touch $@

clean:
	rm -rf $(VENV) $(VENV)-oldest $(VENV)-newest dist target
