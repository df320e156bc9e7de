#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='The installed files, and the plugin in a stand-in for the shell'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

test_expect_success 'make install honours DESTDIR' '
    mkdir build &&
    (cd build && "$top/configure" --quiet --prefix=/opt/p && make -s install DESTDIR="$PWD/../dest") &&
    test -x dest/opt/p/bin/flux-pmix &&
    test -f dest/opt/p/lib/flux/shell/plugins/pmix.so &&
    test -f "dest/opt/p/etc/flux/shell/lua.d/mpi/openmpi@5.lua" &&
    grep -F "[/opt/p/lib/flux/shell/plugins/pmix.so]" dest/opt/p/etc/flux/shell/lua.d/pmix.lua
'
test_expect_success 'the prefix defaults to that of Flux, else to /usr/local' '
    mkdir -p site/bin && touch site/bin/flux && chmod +x site/bin/flux &&
    cargo=$(command -v cargo) &&
    (cd build && PATH=$PWD/../site/bin:$PATH "$top/configure" --quiet) &&
    grep "^prefix = .*/site$" build/Makefile &&
    (cd build && PATH=/usr/bin:/bin CARGO=$cargo "$top/configure" --quiet) &&
    if test -x /usr/bin/flux; then default=/usr; else default=/usr/local; fi &&
    grep -x "prefix = $default" build/Makefile
'
test_expect_success 'the plugin exports one symbol, and does not link libpmix' '
    nm -D --defined-only --format=just-symbols "$plugin" >out && printed flux_plugin_init &&
    ! ldd "$plugin" | grep -E "libpmix|libflux"
'
test_expect_success 'the plugin is loaded, boots an MPI job and is unloaded' '
    mkdir jobtmp &&
    FLUX_JOB_TMPDIR=$PWD/jobtmp run_bare "$TEST_BUILD/fake_shell" "$plugin" 3 "$mpi" layout &&
    printed "3 3 3" && said "serving with OpenPMIx"
'

test_done
