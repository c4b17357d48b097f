MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
URL ?= http://127.0.0.1:8000
BIN := .venv/bin
INSTALLED := .venv/installed

# A uv that runs, or else one of our own. pyenv's shims can exist and fail, hence the test.
ifeq ($(shell uv --version >/dev/null 2>&1 && echo found),found)
UV := uv
else
UV := .tools/bin/uv
OWN_UV := $(UV)
endif

.PHONY: install serve test test-slow test-cluster test-mosaic simulate plant-bugs soak bench race lint pins proto docs vllm-digests

install: $(INSTALLED)

serve: install
	@exec $(BIN)/podline serve $(MODEL) $(ARGS)

# The suite starts many processes, which would each compile our source where Python may not cache it.
test: install
	@$(BIN)/python -m compileall -q cluster kernels runner workers
	$(BIN)/pytest -n 2 --dist loadgroup $(ARGS)

test-slow: install
	$(BIN)/pytest -m slow $(ARGS)

test-cluster: install
	$(BIN)/pytest -m cluster $(ARGS)

test-mosaic: install
	$(UV) venv --quiet --allow-existing --python 3.12 build/mosaic
	$(UV) pip install --quiet --python build/mosaic jaxlib==0.8.1
	$(BIN)/pytest -m mosaic -n 2 tests/kernels/test_mosaic.py $(ARGS)

simulate: install
	PYTHONPATH=tests $(BIN)/python -m simulation $(ARGS)

plant-bugs: install
	PYTHONPATH=tests $(BIN)/python -m simulation.bugs $(ARGS)

soak: install
	$(BIN)/python -m benchmarks.soak $(ARGS)

bench: install
	$(BIN)/python -m benchmarks.throughput $(URL) $(PEER) $(ARGS)

race: install
	$(BIN)/python -m benchmarks.peers $(LLAMA_CPP) $(if $(CTRANSLATE2),--ctranslate2 $(CTRANSLATE2)) $(ARGS)

# mypy knows nothing of setuptools' package-dir, so it is shown the package as a folder of links.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/typing/podline
	for part in cluster kernels runner workers; do ln -sfn ../../../$$part build/typing/podline/$$part; done
	MYPYPATH=build/typing $(BIN)/mypy -p podline -p benchmarks -p examples

pins: | $(OWN_UV)
	$(UV) pip compile --quiet --no-header --no-annotate --extra gcp --extra dev pyproject.toml -o requirements.txt

docs: install
	PYTHONPATH=tests $(BIN)/python -m support.flag_tables docs/vllm.md

vllm-digests: install
	PYTHONPATH=tests $(BIN)/python -m support.vllm_uses

proto: install
	mkdir -p build/proto
	$(BIN)/python -m grpc_tools.protoc -Ipodline/cluster=cluster --python_out=build/proto --pyi_out=build/proto cluster/generate.proto
	cp build/proto/podline/cluster/generate_pb2.py* cluster/

# libtpu comes by itself, since it exists only for some platforms and only a TPU host can't do without it.
$(INSTALLED): pyproject.toml requirements.txt setup.py $(wildcard kernels/cpu/*.* kernels/cpu/*/*.*) | $(OWN_UV)
	$(UV) venv --allow-existing --python 3.12 .venv
	$(UV) pip install --python .venv --compile-bytecode --constraints requirements.txt \
		--reinstall-package podline --editable '.[gcp,dev]'
	@$(UV) pip install --quiet --python .venv --requirements pyproject.toml --extra tpu 2>.venv/libtpu.log \
		|| $(BIN)/python -m podline.workers.host.libtpu .venv/libtpu.log
	touch $@

# From the root folder, where no .python-version makes pyenv ask for a Python that it may not have.
.tools/bin/uv:
	cd / && python3 -m pip install --quiet --disable-pip-version-check --target "$(CURDIR)/.tools" uv
