# The first run and the tests. `make -o test-programs TARGET` tests the programs as they are.

.PHONY: run test test-c test-long sanitized-programs test-sanitized test-peers test-gpu test-gpu-long

OWN_TEXT := $(BUILD)/first-run.txt
$(OWN_TEXT): $(wildcard *.md docs/*.md) $(call find,$(FOLDERS),*.[ch])
	@mkdir -p $(@D); cat $^ >$@

RUN_SECONDS ?= 60
run: $(BUILD)/moerig $(OWN_TEXT)
	@.make/first-run $^ $(BUILD)/first-run $(RUN_SECONDS)

# How many tests run at once. On a GPU, the ranks of all Python tests take turns, and share its memory.
TEST_JOBS ?= $(shell cores=$$(nproc); echo $$((cores < 16 ? cores : 16)))
GPU_TEST_JOBS ?= $(shell echo $$(($(TEST_JOBS) < 6 ? $(TEST_JOBS) : 6)))

C_TESTS = python3 .make/run_c_tests.py $(TEST_JOBS) $(TESTS)
# $(call pytest,PACKAGES,JOBS)
pytest = MOERIG_BUILD=$(abspath $(BUILD)) $(call python,$1) -m pytest -n $2 $(PYTEST_FLAGS)
NO_PEERS := tests --ignore tests/peers
# $(call both,FIRST,SECOND) runs the second command even if the first fails, and then fails.
both = $1; status=$$?; $2 && { [ $$status = 0 ] || { echo "Some of the earlier tests failed." >&2; exit 1; }; }

test: test-programs
	@$(call both,$(C_TESTS),$(call pytest,TEST,$(TEST_JOBS)) $(NO_PEERS))

test-c: $(TESTS)
	@$(C_TESTS)

test-long: test-programs
	@$(call pytest,TEST,$(TEST_JOBS)) $(NO_PEERS) -m slow

test-peers: test-programs
	@$(call pytest,PEER,$(TEST_JOBS)) tests/peers

SANITIZED := BUILD=$(BUILD)/sanitized CUDA=0 WERROR=0 VECTORISE='$(filter-out -O3,$(VECTORISE))' \
    CFLAGS='-Og -g1 -fno-omit-frame-pointer -fsanitize=address,undefined -fno-sanitize-recover=all'
sanitized-programs:
	@$(MAKE) $(SANITIZED) $(TESTS:$(BUILD)/%=$(BUILD)/sanitized/%)
test-sanitized:
	@UBSAN_OPTIONS=print_stacktrace=1 $(MAKE) $(SANITIZED) test-c

HAS_GPU = $(BUILD)/moerig --version | grep -q '^usable GPUs: [1-9]'
ON_GPU = $(HAS_GPU) || { echo "$(BUILD)/moerig finds no GPU to use; see docs/start.md." >&2; exit 1; }; \
    export MOERIG_TEST_DEVICE=cuda

test-gpu: test-programs
	@$(ON_GPU); $(call both,$(C_TESTS),$(call pytest,BASE,$(GPU_TEST_JOBS)) $(NO_PEERS) -m 'gpu and not slow')

# The slow tests may fill a card, so they run alone.
test-gpu-long: test-programs
	@$(ON_GPU); $(call both,$(call pytest,TORCH,$(GPU_TEST_JOBS)) -m 'gpu_long and not slow', \
	    $(call pytest,TORCH,0) -m 'slow and (gpu or gpu_long)')
