# A thin front for the command line: NAME=value becomes --name value.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

COMMANDS := engine export rewrite calibrate build report video data train bench gpu-check doctor package inspect
SWITCHES := WINDOW VERBOSE JSON
# The options are the annotated names in the files that declare them.
DECLARED := $(shell sed -nE 's/^    ([a-z_]+): (Annotated\[|BackendOption).*/\1/p' \
	src/tokenrt/options.py src/tokenrt/cli/*.py tools/softgpu/simulate.py | tr a-z A-Z)
OPTIONS := $(filter-out BUNDLE FOLDER $(SWITCHES),$(sort $(DECLARED)))
# make keeps only the last of a name that repeats, so further sources are SOURCE2 to SOURCE32.
SOURCES := $(addprefix SOURCE,$(shell seq 2 32))

# Only the command line counts: the environment may hold a SIZE or TARGET of its own.
TYPED := $(foreach name,$(.VARIABLES),$(if $(filter command line,$(origin $(name))),$(name)))
UNKNOWN := $(filter-out $(OPTIONS) $(SOURCES) $(SWITCHES) BUNDLE PYTHON VENV,$(TYPED))
ifneq ($(UNKNOWN),)
$(error There is no option $(UNKNOWN). The options are BUNDLE $(SWITCHES) $(OPTIONS))
endif
# make would repeat it, password and all.
ifneq ($(findstring @,$(MAKECMDGOALS)),)
$(error An address must follow SOURCE= with no space between)
endif

# Values travel unexpanded in the environment, so neither make nor the shell reads them as code.
GIVEN := $(foreach name,$(filter $(TYPED),$(OPTIONS) $(SOURCES) BUNDLE),$(if $(value $(name)),$(name)))
MAKEOVERRIDES :=
unexport $(OPTIONS) $(SOURCES) BUNDLE
$(foreach name,$(GIVEN),$(eval export TOKENRT_$(name) := $$(patsubst ~/%,$$(HOME)/%,$$(value $(name)))))
option = --$(shell echo $(1) | tr A-Z_ a-z- | tr -d 0-9)
flag = $(call option,$(1))="$$TOKENRT_$(1)"
FLAGS = $(foreach name,$(filter-out BUNDLE,$(GIVEN)),$(call flag,$(name))) \
	$(foreach name,$(filter $(SWITCHES),$(TYPED)),$(if $(filter-out 0 no off,$(value $(name))),$(call option,$(name)))) \
	$(if $(filter BUNDLE,$(GIVEN)),-- "$$TOKENRT_BUNDLE")

.PHONY: help $(COMMANDS) simulate wheel test test-all lint

help: $(VENV)/.ready
	@$(BIN)/tokenrt --help

$(COMMANDS): $(VENV)/.ready
	@$(BIN)/tokenrt $@ $(FLAGS)

# The software GPU is a tool of the checkout, and so is no command of `tokenrt`.
simulate: $(VENV)/.ready
	@$(BIN)/python -m tools.softgpu.simulate $(FLAGS)

# For a device, which runs bundles and so has no use for the demo weights.
wheel: $(VENV)/.ready
	source=$$(mktemp -d) && trap 'rm -r "$$source"' EXIT && \
	cp -rL pyproject.toml README.md src "$$source" && rm "$$source"/src/tokenrt/pipeline/demo/*.safetensors && \
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir dist "$$source"

test: $(VENV)/.ready
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow and not gpu"
	$(BIN)/python -m tools.gpu_tests -n 2 -m "not slow"

test-all: $(VENV)/.ready
	$(BIN)/pytest -n 2 -m "not gpu"
	$(BIN)/python -m tools.gpu_tests -n 2

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror tools/softgpu/driver/* src/tokenrt/deploy/c/*.[ch]
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.ready: pyproject.toml requirements/dev.txt requirements/setup.sh
	@PYTHON="$(PYTHON)" sh requirements/setup.sh "$(VENV)"
	@touch $@
