PYTHON ?= python3
BIN = .venv/bin
PYTEST_OPTIONS ?= -n 2 -q

.PHONY: demo test test-full test-xla test-slurm test-gpu lint docs bench bench-gpu

demo: .venv/ready
	$(BIN)/fabric-compat run examples/train.py

test: .venv/ready
	$(BIN)/pytest $(PYTEST_OPTIONS)

test-full: .venv/ready .venv-litgpt/ready .venv-xla/ready
	$(BIN)/pytest $(PYTEST_OPTIONS) -m 'not (xla or slurm or gpu)'
	tests/loopback-only .venv-xla/bin/pytest $(PYTEST_OPTIONS) tests/e2e/test_conformance.py

# torch-xla needs torch 2.9, the oldest that we support, so the core tests run there too.
# So do the bridges of torchvision, which does not load beside a CPU build of torch 2.13.
test-xla: .venv-xla/ready
	tests/loopback-only .venv-xla/bin/pytest $(PYTEST_OPTIONS) -m 'not (full or slow or deepspeed or slurm or gpu)'

# Needs root on Debian or Ubuntu. The cluster lives in a temporary folder and a network namespace of its own.
test-slurm: .venv/ready
	tests/install-slurm
	tests/loopback-only $(BIN)/pytest -q -m slurm

test-gpu: .venv/ready
	$(BIN)/pytest -q -rs -m gpu

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual and the API reference, in build/docs. A warning or a dead link is an error.
docs: .venv/ready
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . build/docs

BENCHMARKS ?= $(filter-out benchmarks/gpu.py,$(wildcard benchmarks/[a-z]*.py))
bench: .venv/ready .venv-litgpt/ready
	@set -e; for each in $(BENCHMARKS); do printf '\n## %s\n\n' $$each; $(BIN)/python $$each; done

bench-gpu: .venv/ready
	$(BIN)/python benchmarks/gpu.py

# torch comes first, so that nothing else chooses its version. The source is compiled once, because with
# PYTHONDONTWRITEBYTECODE each of the tests' processes would compile it again.
.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[deepspeed,test,test-full,docs,lint]'
	$(BIN)/python -m compileall -q src
	touch $@

.venv-xla/ready: pyproject.toml
	$(PYTHON) -m venv .venv-xla
	.venv-xla/bin/pip install --quiet torch==2.9.0 torch-xla==2.9.0 torchvision==0.24.0
	.venv-xla/bin/pip install --quiet --editable '.[xla,test]'
	touch $@

# litgpt pins an old huggingface-hub, which needs an old transformers. All else, torch included, comes from `.venv`.
SITE = -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
.venv-litgpt/ready: .venv/ready
	$(PYTHON) -m venv --clear .venv-litgpt
	$(BIN)/python $(SITE) > "$$(.venv-litgpt/bin/python $(SITE))/borrowed.pth"
	.venv-litgpt/bin/pip install --quiet --no-warn-conflicts litgpt==0.5.13 'transformers<5'
	touch $@
