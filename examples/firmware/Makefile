NNKILN ?= $(firstword $(wildcard ../../.venv/bin/nnkiln) nnkiln)
BUILD ?= build
MODEL := ../../src/nnkiln/demo/digits.tflite
CFLAGS := -mcpu=cortex-m4 -mfloat-abi=hard -O2 -Wall -Wextra

.PHONY: run
run: $(BUILD)/firmware.elf
	timeout --foreground 60 qemu-system-arm -M mps2-an386 -display none -semihosting -kernel $<

$(BUILD)/digits.o: $(MODEL)
	$(NNKILN) build $< --cpu cortex-m4 --float-abi hard --name digits -o $(BUILD)

$(BUILD)/firmware.elf: main.c startup.c $(BUILD)/digits.o semihosting.h board.ld sections.ld
	arm-none-eabi-gcc $(CFLAGS) -I $(BUILD) -nostartfiles -T board.ld $(filter %.c %.o,$^) -o $@
