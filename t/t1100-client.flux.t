#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='Flux starts under PMIx'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

export FLUX_PMI_CLIENT_SEARCHPATH=$TEST_STAGE/lib/flux/upmi/plugins
pmi=(flux pmi --method=pmix)
# What the new instance knows of itself, and any contact variable that it has kept.
report='flux getattr size; flux getattr broker.boot-method; flux exec -r all env | grep ^PMIX_; true'

test_expect_success 'a barrier and an exchange' '
    run -N2 -n4 "${pmi[@]}" barrier && grep "barrier on 4 tasks" out &&
    run -N2 -n4 "${pmi[@]}" exchange --count=2 && test "$(grep -c "exchange on 4 tasks" out)" = 2
'
test_expect_success 'a missing key is an error at once' '
    test_must_fail run -N2 "${pmi[@]}" get no.such.key && grep "no.such.key: .*NOT_FOUND" err
'
test_expect_success 'without a launcher, the method declines' '
    test_must_fail run_bare "${pmi[@]}" barrier && grep "no PMIx launcher" err
'
test_expect_success 'the keys that a nested Flux reads' '
    run -N2 -n4 --taskmap=cyclic "${pmi[@]}" get flux.instance-level flux.taskmap &&
    printed 1 "{\"map\":[[0,2,1,2]],\"version\":1}"
'
test_expect_success 'an instance starts under mpirun' '
    FLUX_PMI_CLIENT_METHODS=pmix run_bare mpirun --allow-run-as-root --oversubscribe -n 3 \
        flux start -Stbon.interface-hint=lo sh -c "$report" &&
    printed 3 pmix
'
test_expect_success 'flux alloc -o pmi=pmix is one instance, which knows its job and can run MPI' '
    (unset FLUX_PMI_CLIENT_SEARCHPATH &&
     run_bare flux alloc -t 40s -N2 -o pmi=pmix --broker-opts=-Stbon.interface-hint=lo sh -c "$report
        flux getattr instance-level; flux job id \$(flux getattr jobid); flux run -N2 -o mpi=openmpi@5 $mpi layout") &&
    printed 2 pmix 1 "$(flux job id "$(flux job last)")" "1 1"
'
test_expect_success 'an instance is not given what is true of one rank or one node alone' '
    for list in pmix simple,pmix; do
        run_bare flux alloc -t 40s -N2 -o pmi=$list --broker-opts=-Stbon.interface-hint=lo "${variables[@]}" &&
        grep ^PATH= out && ! grep -E "^OMPI_COMM_WORLD|/flux-pmix-" out || return 1
    done
'
test_expect_success 'without the client plugin it is an error, not two instances' '
    mkdir -p lone && cp "$plugin" lone/ && echo "plugin.load { file = \"$PWD/lone/pmix.so\" }" >lone/pmix.lua &&
    (unset FLUX_PMI_CLIENT_SEARCHPATH &&
     FLUX_SHELL_RC_PATH=$PWD/lone test_must_fail run_bare flux alloc -t 40s -N2 -o pmi=pmix touch ran) &&
    absent ran
'
test_expect_success 'flux pmix doctor is content' '
    (eval "$(flux-pmix env)" && run_bare flux pmix doctor --json) && grep "\"ok\": true" out && ! grep "\"ok\": false" out &&
    grep "flux run .* exchanged their keys" out
'
test_expect_success 'it gives the cure when the shell does not find the plugin, and that works' '
    (unset FLUX_SHELL_RC_PATH &&
     test_expect_code 1 run_bare flux-pmix doctor && grep "^PROBLEM plugin" out && grep "flux-pmix env" out &&
     eval "$(flux-pmix env)" && run_bare flux-pmix doctor)
'
test_expect_success 'it gives that cure when the job says something else first' '
    mkdir -p site && echo "shell.log (\"a word from the site\")" >site/site.lua &&
    ! FLUX_SHELL_RC_PATH=$PWD/site run_bare flux-pmix doctor && grep "^PROBLEM plugin" out &&
    grep "^PROBLEM job .*a word from the site" out && grep "^ .*no PMIx server" out
'

test_done
