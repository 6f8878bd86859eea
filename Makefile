PYTHON ?= python3
SOURCES := $(shell find harness implementations reports -name '*.py' -o -name '*.j2' | sort)
# A strict editable install links file by file, so it is redone when the list of files changes.
STAMP := installed-$(firstword $(shell echo $(SOURCES) | cat - pyproject.toml | cksum))
RUN := .venv/bin
DEV := .venv-dev/bin

.PHONY: compare test lint survey benchmarks clean

compare: .venv/$(STAMP)
	$(RUN)/softfuzz compare

test: .venv-dev/$(STAMP)
	$(DEV)/pytest -n 2

lint: .venv-dev/$(STAMP)
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy --strict -p softfuzz
	$(DEV)/lint-imports

survey: .venv-dev/$(STAMP)
	$(DEV)/python benchmarks/survey.py docs/survey.md

benchmarks: .venv-dev/$(STAMP)
	for name in detection speed commands; do $(DEV)/python benchmarks/$$name.py || exit; done

.venv/$(STAMP):
	$(call install,.venv,.)

.venv-dev/$(STAMP):
	$(call install,.venv-dev,.[dev])

define install
	test -d $(1) || $(PYTHON) -m venv $(1)
	$(1)/bin/pip install --quiet -e '$(2)' --config-settings editable_mode=strict
	rm -f $(1)/installed-* && touch $@
endef

clean:
	rm -rf .venv .venv-dev build softfuzz-report
