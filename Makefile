PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
OUTSIDE := .conformance
MODELS ?= $(wildcard ../shared/models $(HOME)/.cache/nnkiln-yardstick)

.PHONY: demo test lint format docs clean benchmark benchmark-scaling
.PHONY: benchmark-microcontrollers benchmark-quantization conformance-devices conformance-builds
.PHONY: conformance-installation conformance-endurance benchmark-callers conformance-compare fuzz
.PHONY: conformance conformance-quantize conformance-circle conformance-tosa conformance-models conformance-vulkan
.PHONY: conformance-onnx conformance-onnx-convert conformance-nncase benchmark-kmodel conformance-v0 conformance-pypto
.PHONY: conformance-ascend-checker conformance-ascend-models conformance-ascend-timing conformance-graphs

demo: $(VENV)/has-nnkiln
	$(BIN)/python -m nnkiln.demo

test: $(VENV)/has-test
	$(BIN)/python -m pytest -q -n auto

lint: $(VENV)/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/has-lint
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

fuzz: $(VENV)/has-test
	$(BIN)/python -m fuzz --workers 0 $(OPTIONS)

docs: $(VENV)/has-test
	$(BIN)/python scripts/operator_table.py
	$(BIN)/python scripts/instruction_tables.py
	$(BIN)/python scripts/onnx_operator_table.py

benchmark: $(VENV)/has-benchmark
	$(BIN)/python benchmarks/latency.py $(MODELS) $(OPTIONS)

benchmark-scaling: $(VENV)/has-benchmark
	$(BIN)/python benchmarks/scaling.py $(MODELS) $(OPTIONS)

benchmark-callers: $(VENV)/has-nnkiln
	$(BIN)/python benchmarks/callers.py $(MODELS) $(OPTIONS)

benchmark-microcontrollers: $(VENV)/has-test
	$(BIN)/python benchmarks/microcontrollers.py $(OPTIONS)

benchmark-quantization: $(VENV)/has-test $(OUTSIDE)/quantizer/ready
	$(BIN)/python benchmarks/quantization.py $(MODELS)

conformance: conformance-circle conformance-nncase conformance-models conformance-vulkan conformance-tosa \
	conformance-v0 conformance-ascend-models conformance-ascend-timing conformance-pypto \
	conformance-ascend-checker conformance-onnx conformance-onnx-convert conformance-graphs \
	conformance-installation conformance-endurance \
	conformance-devices conformance-builds conformance-quantize conformance-compare

conformance-circle: $(OUTSIDE)/onert/ready
	$(OUTSIDE)/onert/bin/python conformance/circle_in_onert.py

conformance-nncase: $(VENV)/has-test $(OUTSIDE)/nncase-1.0/ready $(OUTSIDE)/nncase-1.9/ready
	$(BIN)/python conformance/kmodel_in_nncase.py

benchmark-kmodel: $(VENV)/has-nnkiln $(OUTSIDE)/nncase-1.4/ready $(OUTSIDE)/nncase-1.9/ready
	$(BIN)/python benchmarks/kmodel.py

conformance-models: $(VENV)/has-test $(OUTSIDE)/tools/ready $(OUTSIDE)/vela/ready
	$(BIN)/python conformance/tosa_models.py

conformance-quantize: $(VENV)/has-test $(OUTSIDE)/vela/ready
	$(BIN)/python conformance/quantized_models.py

conformance-vulkan: $(VENV)/has-test $(OUTSIDE)/cts/ready $(OUTSIDE)/vulkan/ready
	$(BIN)/python conformance/vulkan.py

conformance-tosa: $(VENV)/has-test $(OUTSIDE)/cts/ready
	$(BIN)/python conformance/tosa_suite.py

conformance-onnx-convert: $(VENV)/has-test
	$(BIN)/python conformance/onnx_to_tflite.py

conformance-onnx: $(VENV)/has-test
	$(BIN)/python conformance/onnx_nodes.py

conformance-graphs: $(VENV)/has-test
	$(BIN)/python conformance/random_graphs.py

conformance-devices: $(VENV)/has-test
	NNKILN_TEST_ROUNDS=10 $(BIN)/python -m pytest -q -n auto tests/targets/native/emulated \
		tests/targets/native/firmware

conformance-endurance: $(VENV)/has-test
	$(BIN)/python conformance/endurance.py

conformance-compare: $(VENV)/has-test
	$(BIN)/python conformance/spoiled_layers.py

conformance-installation: $(VENV)/has-lint
	$(BIN)/python conformance/installation.py $(PYTHONS)

conformance-builds: $(VENV)/has-nnkiln
	$(BIN)/python conformance/builds_on_host.py

conformance-v0: $(VENV)/has-test
	NNKILN_TEST_ROUNDS=30 $(BIN)/python -m pytest -q tests/targets/v0/compiler

conformance-ascend-models: $(VENV)/has-nnkiln
	$(BIN)/python conformance/ascend_models.py

conformance-ascend-checker: $(VENV)/has-test
	$(BIN)/python conformance/ascend_mutations.py --sample 50

conformance-ascend-timing: $(VENV)/has-nnkiln
	$(BIN)/python conformance/ascend_timing.py

conformance-pypto: $(VENV)/has-test $(OUTSIDE)/pypto/ready
	$(BIN)/python conformance/ascend_pypto.py

clean:
	rm -rf $(VENV) $(OUTSIDE) build dist

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/has-nnkiln: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@

# Each outside tool pins its own dependencies, and so gets an environment of its own.
PACKAGES_onert := -e ".[conformance]"
PACKAGES_pypto := pypto==0.2.0 torch==2.13.0 numpy
PACKAGES_quantizer := ai-edge-quantizer==0.10.0 ai-edge-litert==2.3.0
PACKAGES_vela := ethos-u-vela==5.2.0
PACKAGES_tools := tosa-tools==2026.11.0 ai-ml-sdk-vgf-library==0.11.0 \
	ai-ml-sdk-scenario-runner==0.11.0 ai-ml-emulation-layer-for-vulkan==0.11.0

$(OUTSIDE)/%/ready:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install -q $(PACKAGES_$*)
	touch $@

# The wheels of nncase 1 end at Python 3.10.
NNCASE_1.0 := 1.0.0.20211029
NNCASE_1.4 := 1.4.0.20220303
NNCASE_1.9 := 1.9.0.20230322

$(OUTSIDE)/nncase-%/ready:
	micromamba create -q -y -p $(abspath $(@D)) -c conda-forge python=3.10 pip
	$(@D)/bin/python -m pip install -q nncase==$(NNCASE_$*) "numpy<2"
	touch $@

$(OUTSIDE)/vulkan/ready:
	micromamba create -q -y -p $(abspath $(@D)) -c conda-forge \
		mesa-lavapipe libvulkan-loader spirv-tools
	touch $@

$(OUTSIDE)/cts/ready: $(OUTSIDE)/tools/ready
	cd $(OUTSIDE) && PATH="$$PWD/tools/bin:$$PATH" tosa_verif_conformance_generator \
		--tosa-version 1.0.2 --profile all --extension all --output-type binary \
		--output-directory cts --build-directory tmp -j1
	touch $@
