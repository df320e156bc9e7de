#!/bin/bash
# shellcheck disable=SC2016,SC2034,SC2154

test_description='Guests of a system instance, with systemd, MUNGE, flux-imp and cgroups'

# shellcheck source=t/machines/lib.sh
. "$(dirname "$0")/lib.sh"

test_expect_success 'Open MPI starts with no option, as the guest and in a cgroup of the job' '
    run -N2 -n4 "$mpi" layout && printed "2 2 2 2" && test_must_be_empty err &&
    run -N2 sh -c "echo \$(hostname) \$(id -un) \$(cat /sys/fs/cgroup\$(cut -d: -f3 /proc/self/cgroup)/memory.max)" &&
    printed "node0 guest 1073741824" "node1 guest 1073741824"
'
test_expect_success 'Sessions, and spawn inside and as a job' '
    run -N2 "$mpi" sessions 2 && test -s out && test_must_be_empty err &&
    run -N2 -o pmix.spawn=inside "$mpi" spawn 4 NONE && grep -x done out &&
    run -N1 -o pmix.spawn=job "$mpi" spawn 2 NONE && grep -x done out
'
test_expect_success 'mpiexec, at the top and in an allocation' '
    run_bare "${as_guest[@]}" FLUX_URI="$(flux getattr local-uri)" flux-pmix mpiexec -n 4 --map-by ppr:2:node "$mpi" layout && printed "2 2 2 2" &&
    run_bare "${as_guest[@]}" flux alloc -N2 -t "${limit}s" flux pmix mpiexec --host node0:1,node1:2 "$mpi" layout && printed "1 2 2"
'
test_expect_success 'a deadlock is reported, and the commands answer the guest' '
    start_halo "${eager[@]}" -N2 "$mpi" && eventually said "deadlock: " && said "rank 1 \(node1\) +MPI_Recv from rank 0.* in await_halo" &&
    "${as_guest[@]}" flux pmix ps "$id" | grep -E "^0-1 +2 .* running$" &&
    "${as_guest[@]}" flux pmix stacks "$id" | grep "await_halo at halo.c" &&
    "${as_guest[@]}" flux pmix why "$id" | grep "^deadlock: "
'
test_expect_success 'the other guest gets no answer from them, and the owner does' '
    for command in ps stacks why release; do
        ! "${as_other[@]}" flux pmix $command "$id" >loot && test_must_be_empty loot || return 1
    done && "${as_flux[@]}" flux pmix stacks "$id" | grep await_halo
'
test_expect_success 'neither reaches the server or the files of the job' '
    tr "\0" "\n" <"/proc/$(pgrep -u guest -x mpi)/environ" >variables &&
    directories=$(sed -nE "s/^(PMIX_SERVER_TMPDIR|OMPI_MCA_btl_sm_backing_directory)=//p" variables) &&
    port=$(sed -n "s/^PMIX_SERVER_URI41=.*://p" variables) && "${as_guest[@]}" ls $directories &&
    for stranger in "${as_other[*]}" "${as_flux[*]}"; do
        timeout 30 $stranger bash -c "exec 3<>/dev/tcp/127.0.0.1/$port && cat <&3" >loot && test_must_be_empty loot || return 1
        for directory in $directories; do ! $stranger ls "$directory" || return 1; done
    done
'
test_expect_success 'nothing is left on either node after a cancel' '
    cancel_job && flux exec -r all sh -c "pgrep -a -u guest; find /tmp /dev/shm /run -user guest 2>/dev/null; true" >left &&
    test_must_be_empty left
'
test_expect_success 'a rank that the OOM killer takes is reported as that' '
    ends_with 137 -N2 "$mpi" out_of_memory && said "rank 1 on node1 was killed by .*the OOM killer"
'

test_done
