NNKILN ?= $(firstword $(wildcard ../../.venv/bin/nnkiln) nnkiln)
BUILD ?= build
MODEL := ../../src/nnkiln/demo/digits.tflite
CFLAGS := -O2 -Wall -Wextra

.PHONY: run
run: $(BUILD)/digits
	$< < zero.txt

$(BUILD)/digits.o: $(MODEL)
	$(NNKILN) build $< --cpu host --name digits -o $(BUILD)

$(BUILD)/digits: main.c $(BUILD)/digits.o
	$(CC) $(CFLAGS) -I $(BUILD) $^ -o $@
