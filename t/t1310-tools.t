#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='Stacks in the output, held ranks, and what tools ask'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

noting=(sh -c 'echo $PPID >host.$PMIX_RANK; echo "$PMIX_SERVER_URI41" >uri.$PMIX_RANK; exec "$@"' -)
tool () { timeout 20 "$client" "tool_$1" "$(cat host.1)" "${@:2}"; }

# The tree is printed once, so rank 0 starts its wait only when rank 1 is in its place.
test_expect_success 'pmix.stacks prints the tree with a stall warning, and the job goes on' '
    in_background -N2 -n2 -o pmix.stacks -o pmix.stall-warning=300ms \
        sh -c "test \$PMIX_RANK = 1 || timeout 30 sh -c \"until test -e ready.1; do sleep 0.05; done\"; exec $client slow 1" &&
    eventually said " 1 +1 +await_file at cases.c:" && eventually said " 0 +1 +PMIx_Fence$" &&
    touch go && finished && printed done
'
test_expect_success 'mpiexec prints states and stacks at its timeout' '
    test_expect_code 241 run_bare flux-pmix mpiexec --timeout 3 --get-stack-traces --report-state-on-timeout \
        --oversubscribe -n 4 "$mpi" halo &&
    said " 0-2 +3 +MPI_Barrier$" && said " 3 +1 +await_halo at halo.c:" && said " 0-3 +4 .* running$" &&
    said "time limit of 3 s"
'
for library in "${libraries[@]}"; do
    test_expect_success "a tool releases held ranks, and their next programs too, with $library" '
        rm -f host.* && in_background -N2 -n2 -o pmix.hold -o "pmix.library=$library" "${noting[@]}" \
            sh -c "$client slow 2 && $client slow 2" &&
        eventually said "held in MPI_Init" && eventually test -s host.1 && test_must_be_empty out &&
        tool releases && finished && printed done done
    '
    test_expect_success "a tool gets the size and the servers of a job, with $library" '
        rm -f go ready.* && in_background -N2 -n2 -o "pmix.library=$library" "${noting[@]}" \
            sh -c "echo \$PMIX_HOSTNAME >name.\$PMIX_RANK; exec $client slow 0" &&
        eventually test -e ready.0 -a -e ready.1 && tool asks "$(cat name.0)" >answers &&
        { echo 2 && cat uri.1 uri.0; } >expected && test_cmp expected answers && touch go && finished
    '
done
test_expect_success 'a tool finds its server as the manual says, with a TMPDIR that the job has set' '
    rm -f go ready.* host.* && mkdir -p elsewhere &&
    TMPDIR=$PWD/elsewhere in_background -N2 -n2 "${noting[@]}" sh -c "echo \$\$ >pid.\$PMIX_RANK; exec $client slow 0" &&
    eventually test -e ready.0 -a -e ready.1 && pid=$(cat pid.1) &&
    advice=$(grep "^export TMPDIR=" "$top/docs/debugging.md") &&
    (eval "$advice" && tool signals 0 18) | grep SUCCESS && touch go && finished
'
test_expect_success 'the advice of a held job releases it' '
    in_background -N2 -n2 -o pmix.hold "$client" slow 2 && eventually said "held in MPI_Init" &&
    read -ra advice < <(sed -n "s/.*\`\(.*\)\` lets them go.*/\1/p" err) &&
    FLUX_EXEC_PATH_PREPEND=$TEST_STAGE/libexec/flux/cmd "${advice[@]}" && finished && printed done
'
test_expect_success 'a tool signals some ranks or all, and is told of one that does not exist' '
    rm -f ready.* && in_background -N2 -n4 "${noting[@]}" sh -c "trap \"echo \$PMIX_RANK\" USR1; trap exit USR2
        touch ready.\$PMIX_RANK; for _ in \$(seq 400); do sleep 0.1 & wait; done" &&
    eventually test -e ready.0 -a -e ready.1 -a -e ready.2 -a -e ready.3 &&
    tool signals 4 10 | grep NOT.FOUND && tool signals 0 999 | grep BAD.PARAM &&
    tool signals 3 10 | grep SUCCESS && eventually printed 3 &&
    tool signals -1 10 | grep SUCCESS && eventually printed 0 1 2 3 3 &&
    { tool signals -1 9; ! finished; }
'

test_done
