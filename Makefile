PYTHON ?= python3
# On Linux, PyTorch's default build brings gigabytes of CUDA, which the tests do not use. To spare
# them, set TORCH_INDEX to the index of CPU builds that PyTorch's installation guide gives.
export TORCH_INDEX
TORCH := $(shell grep -o 'torch==[0-9.]*' pyproject.toml)
SOURCES := $(shell find harness implementations reports -name '*.py' -o -name '*.j2' | sort)
# A strict editable install links file by file, so it is redone when the list of files changes.
STAMP := installed-$(firstword $(shell echo $(SOURCES) | cat - pyproject.toml | cksum))
RUN := .venv/bin
DEV := .venv-dev/bin

.PHONY: compare test lint survey benchmarks gpu clean

compare: .venv/$(STAMP)
	$(RUN)/softfuzz compare

test: .venv-dev/$(STAMP)
	OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(DEV)/pytest -n 2

lint: .venv-dev/$(STAMP)
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy --strict -p softfuzz
	$(DEV)/lint-imports

survey: .venv-dev/$(STAMP)
	$(DEV)/python benchmarks/survey.py docs/survey.md
	$(DEV)/ruff format docs/survey.md

# It needs PyTorch's CUDA build, so leave TORCH_INDEX unset.
gpu: .venv-dev/$(STAMP)
	$(DEV)/python benchmarks/device.py; status=$$?; $(DEV)/python benchmarks/gpu.py && exit $$status

# All that the docs cite, which takes some two hours and downloads eleven models. Set KERNELBENCH to
# folders of its problems to run those too. It goes on past one that misses its target.
BENCHMARKS := speed.py commands.py timing.py "assert_close.py time" "assert_close.py memory" \
	waiting.py "scan.py time" "scan.py models" "scan.py fix" "blame.py tiled" \
	detection.py hunt.py narrow.py "pairs.py 420 20" diagnosis.py \
	blame.py references.py "noise.py sharpness" "noise.py operators" "noise.py sound" \
	"noise.py climb" $(if $(KERNELBENCH),"tasks.py $(KERNELBENCH)")

benchmarks: .venv-dev/$(STAMP)
	status=0; for line in $(BENCHMARKS); do \
		echo "== $$line"; $(DEV)/python benchmarks/$$line || status=1; \
	done; exit $$status

.venv/$(STAMP): | .venv/bin/pip
	$(call install,.venv,.)

.venv-dev/$(STAMP): | .venv-dev/bin/pip
ifneq ($(TORCH_INDEX),)
	$(DEV)/pip install --quiet --no-deps --index-url "$$TORCH_INDEX" '$(TORCH)'
endif
	$(call install,.venv-dev,.[dev])

# The python3 that comes with macOS is too old, and an environment made with it would stay.
.venv/bin/pip .venv-dev/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo 'softfuzz needs Python 3.11 or newer. Name one: make PYTHON=python3.13' >&2; exit 1; }
	$(PYTHON) -m venv $(@:/bin/pip=)

define install
	$(1)/bin/pip install --quiet -e '$(2)' --config-settings editable_mode=strict
	$(1)/bin/python -m compileall -q build
	rm -f $(1)/installed-* && touch $@
endef

clean:
	rm -rf .venv .venv-dev build softfuzz-report
