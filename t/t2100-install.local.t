#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='The installed files, and the plugin in a stand-in for the shell'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

# scripts/check has built everything, so cargo is stood in for.
test_expect_success 'make install honours DESTDIR' '
    mkdir build &&
    (cd build && "$top/configure" --quiet --prefix=/opt/p && make -s install DESTDIR="$PWD/../dest" CARGO=true) &&
    test -x dest/opt/p/bin/flux-pmix &&
    test -f dest/opt/p/lib/flux/shell/plugins/pmix.so &&
    test -f "dest/opt/p/etc/flux/shell/lua.d/mpi/openmpi@5.lua" &&
    grep -F "[/opt/p/lib/flux/shell/plugins/pmix.so]" dest/opt/p/etc/flux/shell/lua.d/pmix.lua
'
test_expect_success 'it builds first, unless this configuration was built last' '
    make -s -C build install DESTDIR="$PWD/dest" CARGO=false &&
    (cd build && "$top/configure" --quiet --prefix=/opt/p) &&
    ! make -s -C build install DESTDIR="$PWD/dest" CARGO=false
'
test_expect_success 'make uninstall removes every file' '
    test -f dest/opt/p/lib/flux/upmi/plugins/pmix.so && test -x dest/opt/p/libexec/flux/cmd/flux-pmix &&
    make -s -C build uninstall DESTDIR="$PWD/dest" && find dest ! -type d >out && test_must_be_empty out
'
test_expect_success '--with-pmix names a directory that holds a libpmix' '
    (cd build && ! "$top/configure" --quiet --with-pmix="$PWD" 2>../err) && grep "has no lib/libpmix.so.2" err
'
test_expect_success 'the manual and the docs name every option' '
    test_must_fail run -o pmix.unknown true &&
    for key in $(sed "s/.*the keys are //; s/[,)]//g" err); do
        tr -d "\\\\" <"$TEST_STAGE/share/man/man7/flux-shell-pmix.7" | grep -F "pmix.$key" &&
        grep -F "pmix.$key" "$top/docs/options.md" || return 1
    done && test "$key" = universe-size
'
test_expect_success 'the version, and bash completion' '
    run_bare flux-pmix --version && grep -xE "flux-pmix [0-9.]+" out &&
    bash -c ". \"\$0\" && COMP_WORDS=(flux-pmix run --la) COMP_CWORD=2 &&
        \$(complete -p flux-pmix | sed \"s/.*-F //; s/ .*//\") flux-pmix --la run && echo \"\${COMPREPLY[@]}\"" \
        "$TEST_STAGE/share/bash-completion/completions/flux-pmix" >out && printed --label-io
'
test_expect_success 'without Flux, the doctor proves a job through the launcher' '
    mkdir bin && ln -s "$(command -v timeout)" bin/ && cp "$TEST_STAGE/bin/flux-pmix" bin/ &&
    run_bare env PATH="$PWD/bin" flux-pmix doctor &&
    grep "^note *flux *none on PATH" out && grep "make install" out && grep "^ok *job .*run -N2" out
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
