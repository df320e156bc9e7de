#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='Switching the plugin on, and its view of the ABI'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

serves () { run_bare flux run -t 30s -N2 "$@" "$client" barrier && printed "done"; }
stays_out () { run_bare flux run -t 30s -n1 "$@" "${variables[@]}" && ! grep -E "^(PMIX|OMPI_COMM)_" out; }

for option in mpi=openmpi{,@5,@5.0.3,@6,5,-5,/5.0.11} mpi={OpenMPI@5,ompi} pmi=pmix{,_v5} pmi=simple,pmix pmi=unknown,pmix,simple; do
    test_expect_success "-o $option switches it on" 'serves -o "$option"'
done
test_expect_success 'it does nothing unless asked, and pmi=off wins' '
    stays_out &&
    stays_out -o mpi=openmpi@4 &&
    stays_out -o pmi=simple &&
    stays_out -o mpi=openmpi@5 -o pmi=off
'
test_expect_success OMPI5 'tasks that would be Open MPI singletons get one warning with the cure' '
    run_bare flux run -t 30s -N2 -n4 "$mpi" no-such-case;
    said "mpi links Open MPI 5 or later, but PMIx is off, .* 4 tasks .*-o mpi=openmpi@5" &&
    run_bare flux run -t 30s -N2 -o pmix.signals=runtime true && said "a pmix.\* option was given, but PMIx is off"
'
test_expect_success 'there is none for one task, another program or Open MPI 4, or when the user chose' '
    /usr/bin/mpicc.openmpi "$top/t/src/cases.c" -Wl,--no-as-needed -lmpi -o old-mpi &&
    for job in "-n1 $mpi" "-N2 true" "-N2 ./old-mpi" "-N2 -o pmi="{simple,off}" $mpi" "-N2 -o mpi=none $mpi"; do
        run_bare flux run -t 30s $job; ! grep "PMIx is off" err || return 1
    done
'
test_expect_success 'a job that does not ask never loads libpmix' '
    run_bare flux run -t 30s -o pmix.library=/no/such/library sh -c "cat /proc/\$PPID/maps" &&
    grep -q "$plugin" out && ! grep libpmix out
'
test_expect_success 'an rc file that is read later can still switch it on' '
    echo "shell.options.pmi = \"pmix\"" >on.lua &&
    serves -o "userrc=$PWD/on.lua"
'
test_expect_success 'loading it twice is harmless' '
    FLUX_SHELL_RC_PATH=$FLUX_SHELL_RC_PATH:$FLUX_SHELL_RC_PATH serves -o mpi=openmpi@5
'
test_expect_success 'when the plugin is missing, the jobs that ask for it fail, and only those' '
    mkdir -p orphan && sed "s|%plugindir%|/no/such|" "$top/etc/shell/lua.d/pmix.lua.in" >orphan/pmix.lua &&
    (export FLUX_SHELL_RC_PATH=$PWD/orphan &&
     for option in mpi=openmpi{,@5.0.3,@10,5,-5,/5.0.11} mpi={OpenMPI@5,ompi} pmi={simple\,PMIx,pmix_v5}; do
         ! run_bare flux run -t 30s -o "$option" true && grep "/no/such/pmix.so is missing" err || exit 1
     done &&
     stays_out && stays_out -o mpi=openmpi@4.1 && stays_out -o mpi=ompi-4 && stays_out -o mpi=openmpi@5 -o pmi=off)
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
