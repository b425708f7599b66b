# make simulate [SEEDS=1000000]   many seeds; `make test` runs the first 10,000
# make simulate SEED=42           one seed, with its trace
# make planted-bugs               shows that the simulation's checkers can fail
# make fuzz [FUZZ_SECONDS=30]     each fuzz target, for that long
FUZZ_SECONDS ?= 30
# fuzz/ is a workspace of its own. In this folder it finds the macros that the lint has built.
FUZZ_ENV := $(CHECKS_ENV) CARGO_PROFILE_DEV_DEBUG=false

.PHONY: simulate planted-bugs fuzz fuzz-lint

simulate:
	SEED=$(SEED) SEEDS=$(SEEDS) cargo test --locked --profile simulation --package simulation \
		-- --ignored --nocapture

planted-bugs:
	SHORT='$(SHORT)' scripts/planted-bugs.sh

fuzz:
	$(FUZZ_ENV) scripts/fuzz.sh '$(if $(IS_SHORT),short,$(FUZZ_SECONDS))'

# Clippy links nothing, so any path will do for libFuzzer, and its C++ is then not compiled.
fuzz-lint:
	cargo fmt --manifest-path fuzz/Cargo.toml --check
	$(FUZZ_ENV) CUSTOM_LIBFUZZER_PATH=unused/libfuzzer.a \
		cargo clippy --locked --manifest-path fuzz/Cargo.toml --all-targets -- -D warnings
