PYTHON ?= python3
# The oldest Python that we support. pyenv offers it only when it is selected.
OLDEST_PYTHON ?= PYENV_VERSION=3.10 python3.10
BIN = .venv/bin
INSTALL = $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
# The environment of `test-fast`. `.venv-xla` has the oldest Python and torch.
VENV ?= .venv
PYTEST_OPTIONS ?= -n 2 -q
SITE = -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
# `make test-gpu PYTHON=...` and `make bench-gpu PYTHON=...` use that environment as it is, and install nothing.
ifeq ($(origin PYTHON),file)
GPU_ENVIRONMENT = .venv/simulated-gpu-ready
GPU_PYTHON = $(BIN)/python
else
GPU_PYTHON = $(PYTHON)
endif
GPU_REPORT = PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" $(GPU_PYTHON) tests/gpu_report.py build/$@.txt

.PHONY: demo test-fast test test-full test-oldest test-xla test-slurm test-gpu lint docs bench bench-gpu bench-alternatives

demo: .venv/demo-ready
	$(BIN)/fabric-compat run examples/train.py

# The tests that start no process, without the long sweeps.
test-fast: $(VENV)/ready
	$(VENV)/bin/pytest $(PYTEST_OPTIONS) --cov=fabric_compat -m 'not (full or exhaustive or deepspeed)' tests/unit

test: .venv/simulated-gpu-ready
	$(BIN)/pytest $(PYTEST_OPTIONS)

ALSO_ON_OLDEST_TORCH = tests/unit tests/distributed/test_failures.py tests/e2e/test_run.py tests/e2e/test_idioms.py
test-full: .venv/simulated-gpu-ready .venv-litgpt/ready .venv-xla/ready
	$(BIN)/pytest $(PYTEST_OPTIONS) -m 'not (xla or slurm)'
	tests/loopback-only .venv-xla/bin/pytest $(PYTEST_OPTIONS) -m 'not deepspeed' tests/e2e/test_conformance.py
	tests/loopback-only .venv-xla/bin/pytest $(PYTEST_OPTIONS) -m '(slow or exhaustive) and not (full or deepspeed)' $(ALSO_ON_OLDEST_TORCH)

# torch-xla needs torch 2.9, the oldest that we support, so the core tests run there too.
# So do the bridges of torchvision, which does not load beside a CPU build of torch 2.13.
test-xla: .venv-xla/ready
	tests/loopback-only $(MAKE) test-fast VENV=.venv-xla
	tests/loopback-only .venv-xla/bin/pytest $(PYTEST_OPTIONS) -m 'exhaustive and not full' tests/unit/data
	tests/loopback-only .venv-xla/bin/pytest $(PYTEST_OPTIONS) --ignore tests/unit -m 'not (full or slow or deepspeed or slurm or gpu)'

# The fast tests, with each dependency at the lower bound that pyproject.toml declares.
test-oldest: .venv-oldest/ready
	tests/loopback-only .venv-oldest/bin/python -m pytest $(PYTEST_OPTIONS) -m 'not (full or exhaustive or deepspeed)' tests/unit

# Needs root on Debian or Ubuntu. The cluster lives in a temporary folder and a network namespace of its own.
SLURM_TESTS ?= slurm
test-slurm: .venv/ready
	tests/install-slurm
	tests/loopback-only $(BIN)/pytest -q -m '$(SLURM_TESTS)'

# This needs no plugin of pytest.
test-gpu: $(GPU_ENVIRONMENT)
	$(GPU_REPORT) -m pytest -q -rfEs --tb=short --disable-warnings -o addopts= -m 'gpu and not full' tests/distributed/gpu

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
	@set -e; for file in $(BENCHMARKS); do printf '\n## %s\n\n' $$file; $(BIN)/python $$file; done

bench-gpu: $(GPU_ENVIRONMENT)
	$(GPU_REPORT) benchmarks/gpu.py $(BENCH_GPU_OPTIONS)

bench-alternatives: .venv/ready build/old-releases/ready
	$(BIN)/python benchmarks/_alternatives.py build/old-releases

# Each real old release with a torchmetrics that it can import, and what they all need beside today's torch.
OLD_RELEASES = 1.0.8:0.2.0 1.1.4:0.2.0 1.2.9:0.2.0 1.3.5:0.6.0 1.4.2:0.6.0 1.5.10:0.11.4 1.6.5:0.11.4 1.7.7:0.11.4 1.8.6:0.11.4 1.9.5:0.11.4
OLD_NEEDS = setuptools==80.9.0 numpy==1.26.4 pyDeprecate==0.3.2 tensorboardX six
INSTALL_OLD = $(@D)/installer/bin/pip install --quiet --disable-pip-version-check --no-deps --upgrade --target
build/old-releases/ready:
	$(PYTHON) -m venv $(@D)/installer
	$(@D)/installer/bin/pip install --quiet 'pip<24.1'  # A later pip refuses the metadata of some of them.
	$(INSTALL_OLD) $(@D)/shared $(OLD_NEEDS)
	set -e; for pair in $(OLD_RELEASES); do release=$${pair%:*}; \
		$(INSTALL_OLD) $(@D)/$${release%.*} pytorch-lightning==$$release torchmetrics==$${pair#*:}; \
	done
	touch $@

# The package alone, which is all that the example needs.
.venv/demo-ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

# Everything is compiled once, because with PYTHONDONTWRITEBYTECODE each of the tests' processes would compile it again.
# Some packages ship files for a later Python, which do not compile and are not used.
.venv/ready: .venv/demo-ready
	$(INSTALL) --editable '.[deepspeed,test,test-full,docs,lint]'
	$(BIN)/python -m compileall -qq -j 0 .venv/lib || true
	$(BIN)/python -m compileall -q src
	cp tests/quick_exit.pth "$$($(BIN)/python $(SITE))"
	touch $@

.venv/simulated-gpu-ready: .venv/ready tests/simulated_gpu/install.py $(wildcard tests/simulated_gpu/csrc/*)
	$(BIN)/python tests/simulated_gpu/install.py
	touch $@

.venv-xla/ready: pyproject.toml
	$(OLDEST_PYTHON) -m venv .venv-xla
	.venv-xla/bin/pip install --quiet torch==2.9.0 torch-xla==2.9.0 torchvision==0.24.0
	.venv-xla/bin/pip install --quiet --editable '.[xla,test]'
	.venv-xla/bin/python -m compileall -q src
	cp tests/quick_exit.pth "$$(.venv-xla/bin/python $(SITE))"
	touch $@

# litgpt pins an old huggingface-hub, which needs an old transformers. All else, torch included, comes from `.venv`.
.venv-litgpt/ready: .venv/ready
	$(PYTHON) -m venv --clear .venv-litgpt
	$(BIN)/python $(SITE) > "$$(.venv-litgpt/bin/python $(SITE))/borrowed.pth"
	.venv-litgpt/bin/pip install --quiet --no-warn-conflicts litgpt==0.5.13 'transformers<5'
	touch $@


# What has no lower bound comes from `.venv-xla`, and so does the oldest torch.
.venv-oldest/ready: .venv-xla/ready tests/lower_bounds.py
	$(OLDEST_PYTHON) -m venv --clear .venv-oldest
	.venv-xla/bin/python $(SITE) > "$$(.venv-oldest/bin/python $(SITE))/borrowed.pth"
	.venv-oldest/bin/pip install --quiet --editable . $$(.venv-xla/bin/python tests/lower_bounds.py)
	cp tests/quick_exit.pth "$$(.venv-oldest/bin/python $(SITE))"
	touch $@
