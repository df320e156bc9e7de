# Builds the test programs into the current directory: make -f t/src/Makefile

src := $(dir $(abspath $(lastword $(MAKEFILE_LIST))))
abi := $(src)../../include/flux_abi.h
# On AArch64, return addresses are signed, as in distributions' own programs.
CFLAGS = -O1 -g -Wall -Werror $(if $(filter aarch64,$(shell uname -m)),-mbranch-protection=standard)
# The client links the libpmix that Open MPI uses, unless told another. The headers may be older.
LIBPMIX ?= $(or $(shell ldd mpi | awk '/libpmix/ { print $$3 }'),$(shell pkg-config --variable=libdir pmix)/libpmix.so)
pmix_flags = $(shell pkg-config --cflags pmix | sed 's/-I/-isystem /g')
pmix_link = -Wl,--no-as-needed $(LIBPMIX) -Wl,-rpath,$(dir $(LIBPMIX)),--allow-shlib-undefined
common = $(src)cases.c $(src)cases.h

all: mpi client fake_shell safepoint sleeper stale_frames without_perf jitter.so

mpi: $(common) $(wildcard $(src)mpi/*)
	mpicc $(CFLAGS) -Wno-deprecated-declarations $(filter %.c,$^) -pthread -o $@

client: $(common) $(wildcard $(src)pmix/*) | mpi
	$(CC) $(CFLAGS) $(pmix_flags) $(filter %.c,$^) $(pmix_link) -pthread -o $@

safepoint: $(src)safepoint.c
	$(CC) $(CFLAGS) $< -ldl -o $@

sleeper: $(src)sleeper.cpp
	$(CXX) $(CFLAGS) $< -o $@

stale_frames: $(src)stale_frames.c
	$(CC) $(CFLAGS) -O0 $< -o $@

without_perf: $(src)without_perf.c
	$(CC) $(CFLAGS) $< -o $@

# The cases about hangs, for another MPI: make hangs HANGS=FILE MPICC=... MPI_FLAGS=...
.PHONY: hangs
hangs: $(common) $(addprefix $(src)mpi/,world.c callbacks.c deadlocks.c look_alikes.c stalls.c)
	$(MPICC) $(CFLAGS) -Wno-stringop-overflow $(filter %.c,$^) $(MPI_FLAGS) -pthread -o '$(HANGS)'

jitter.so: $(src)jitter.c
	$(CC) $(CFLAGS) -O2 -shared -fPIC $< -ldl -o $@

# make spy SPY=FILE SETTINGS=-D...
.PHONY: spy
spy:
	$(CC) $(CFLAGS) $(pmix_flags) $(SETTINGS) -shared -fPIC $(src)spy.c $(pmix_link) -o '$(SPY)'

abi_functions.h: $(abi)
	sed -n '/^typedef/d; s/^[a-z].*[ *]\([a-z_]*\) (.*/UNEXPECTED (\1)/p' $< >$@

fake_shell: $(src)fake_shell.c $(src)fake_shell_rest.c abi_functions.h
	$(CC) $(CFLAGS) -I. -I$(dir $(abi)) -rdynamic $(filter %.c,$^) -ldl -o $@
