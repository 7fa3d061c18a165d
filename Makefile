PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
PACKAGES := api cli client cluster demo gateway kernels loader planner protos quantize workers
RELEASE := 26f6aa0
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile
PROTOC := $(BIN)/python -m grpc_tools.protoc --proto_path=quadtone/protos=protos \
	--python_out=build/protos --pyi_out=build/protos --grpc_python_out=build/protos protos/*/*.proto

# The tests start hundreds of processes, and each would compile our modules again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo gpu-wheels test test-slow ruff lint types generated protos protos-current

install: $(INSTALLED)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(INSTALLED): pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --upgrade pip setuptools
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/quadtone generate "a red circle on black" --tp 2 --device cpu --seed 0 -o demo.png

# For `python benchmarks/gpu --wheels build/wheels`, on a machine with Python 3.12 and no network.
gpu-wheels:
	rm -rf build/wheels
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --python-version 3.12 --implementation cp \
		--platform manylinux_2_28_x86_64 --platform manylinux2014_x86_64 \
		--requirement benchmarks/gpu/wheels.txt --constraint constraints.txt --dest build/wheels

test: $(INSTALLED)
	$(PYTEST) -m 'not slow'

# xdist would leave the files with the fewest tests until last, and those take the longest here.
test-slow: $(INSTALLED)
	$(PYTEST) --no-loadscope-reorder -m slow

# It installs nothing but ruff, so it can run before `make install`.
ruff: | $(BIN)/pip
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt ruff
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

lint: ruff $(INSTALLED) types protos-current
	$(BIN)/buf lint
	$(BIN)/buf breaking --against ".git#ref=$$(git rev-parse $(RELEASE))"

# mypy needs the folders in the shape that they are installed in.
types:
	mkdir -p build/typecheck/quadtone
	for package in $(PACKAGES); do ln -sfn ../../../$$package build/typecheck/quadtone/$$package; done
	$(BIN)/mypy $(PACKAGES:%=--package quadtone.%)

# Everything that follows from the .proto files, the option table and the config.
generated: protos
	$(BIN)/python deploy/schema.py
	$(BIN)/python docs/reference.py

protos:
	rm -rf build/protos && mkdir -p build/protos
	$(PROTOC)
	cp -R build/protos/quadtone/protos .

protos-current:
	rm -rf build/protos && mkdir -p build/protos
	$(PROTOC)
	cd build/protos/quadtone && for file in protos/*/*; do cmp $$file $(CURDIR)/$$file || exit 1; done
