#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='Switching the plugin on, and its view of the ABI'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

# A job of several tasks would get PMIx anyway.
serves () { run_bare flux run -t 30s -n1 "$@" "$client" barrier && printed "done"; }
stays_out () { run_bare flux run -t 30s -n1 "$@" "${variables[@]}" && ! grep -E "^(PMIX|OMPI_COMM)_" out; }

for option in mpi=openmpi{,@5,@5.0.3,@6,5,-5,/5.0.11} mpi={OpenMPI@5,ompi} pmi=pmix{,_v5} pmi=simple,pmix pmi=unknown,pmix,simple; do
    test_expect_success "-o $option switches it on" 'serves -o "$option"'
done
test_expect_success 'a job of one task is left alone, and pmi=off wins' '
    stays_out && stays_out -o mpi=openmpi@5 -o pmi=off
'
test_expect_success 'an rc file that is read later can still switch it on' '
    echo "shell.options.pmi = \"pmix\"" >on.lua &&
    run_bare flux run -t 30s -n1 -o "userrc=$PWD/on.lua" "$client" barrier && printed done
'
test_expect_success 'loading it twice is harmless' '
    FLUX_SHELL_RC_PATH=$FLUX_SHELL_RC_PATH:$FLUX_SHELL_RC_PATH serves -o mpi=openmpi@5
'
test_expect_success 'when the plugin is missing, jobs are told so, and run' '
    mkdir -p orphan && sed "s|%plugindir%|/no/such|" "$top/etc/shell/lua.d/pmix.lua.in" >orphan/pmix.lua &&
    FLUX_SHELL_RC_PATH=$PWD/orphan run_bare flux run -t 30s -N2 true && said "/no/such/pmix.so is missing"
'
test_expect_success 'our header agrees with those of Flux' '
    flags=$(PKG_CONFIG_PATH=$(dirname "$(command -v flux)")/../lib/pkgconfig pkg-config --cflags flux-core) &&
    gcc -fsyntax-only -Wall -Werror -I"$top/include" $flags "$top/t/src/abi_check.c"
'
test_expect_success 'collectives follow a deep overlay' '
    run_bare flux start --test-size=6 -Stbon.topo=kary:2 \
        flux run -t 30s -o pmi=pmix -N5 --requires=rank:1-5 "$client" exchange 1000 &&
    printed done
'

test_done
