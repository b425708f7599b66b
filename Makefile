.DEFAULT_GOAL := build
WASM_TARGET := wasm32-wasip1
TARGET_DIR := $(or $(CARGO_TARGET_DIR),target)
# Cargo locks its folder, so the checks that run beside the tests have their own.
CHECKS_ENV := CARGO_TARGET_DIR=$(abspath $(TARGET_DIR))/checks

# What `make run` and the long tests load: wasm or native.
MODULE ?= wasm
export MODULE
CHOSEN_MODULE = $(if $(filter native,$(MODULE)),native,module)

# SHORT=1 asks a test target for its short form.
IS_SHORT := $(filter 1,$(SHORT))

# Arguments that select tests by their tags, which tests/support/tag explains.
tagged = $(addprefix __,$(1))
without = $(addprefix --skip __,$(1))
SKIP_LONG := $(if $(IS_SHORT),$(call without,long))

.PHONY: build module native wasm-target

build: module

# The crate type is given here because Cargo skips LTO for a library that is also an rlib. Unasked, the
# linker pads every call and address to five bytes.
module: wasm-target
	cargo rustc --locked --package envoy-idempotency --lib --crate-type cdylib --no-default-features --profile wasm --target $(WASM_TARGET) \
		-- -C link-arg=--compress-relocations
	@mkdir -p dist
	@cp $(TARGET_DIR)/$(WASM_TARGET)/wasm/envoy_idempotency.wasm dist/idempotency.wasm.new
	@mv dist/idempotency.wasm.new dist/idempotency.wasm

# A running Envoy has the old file mapped, so the new one is moved into place.
native:
	cargo build --locked --package idempotency-native --profile native
	@mkdir -p dist
	@cp $(TARGET_DIR)/native/libidempotency_native.so dist/libidempotency.so.new
	@mv dist/libidempotency.so.new dist/libidempotency.so

wasm-target:
	@test -d "$$(rustc --print target-libdir --target $(WASM_TARGET))" || rustup target add $(WASM_TARGET)

include $(wildcard make/*.mk)
