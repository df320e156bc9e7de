#!/bin/bash
# shellcheck disable=SC2016,SC2034,SC2154

test_description='Open MPI over verbs, between two machines'

# shellcheck source=t/machines/lib.sh
. "$(dirname "$0")/lib.sh"

packets () { cat /sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts; }

# over_verbs ARG...: runs a job of both nodes, which sends through the device.
over_verbs () { local before && before=$(packets) && run -N2 "$@" && test "$(packets)" -gt "$before"; }

# as_under_mpirun ARG...: a case works under both, or fails under both. mpirun has one node, and the same device.
as_under_mpirun () {
    if run_bare "${as_guest[@]}" mpirun --host localhost:4 -n 2 "$mpi" "$@"; then
        over_verbs "$mpi" "$@"
    else
        grep "does not support MPI sessions" err && ! run -N2 "$mpi" "$@" && grep "does not support MPI sessions" err
    fi
}

export OMPI_MCA_btl=self UCX_TLS=self,rc_verbs,ud_verbs UCX_NET_DEVICES=rxe0:1
export OMPI_MCA_mtl=ofi OMPI_MCA_opal_common_ofi_provider_include=verbs
# libfabric sizes its completion queue for 1024 peers, which is too large for software RoCE.
export FI_UNIVERSE_SIZE=8
for pml in ucx cm; do
    export OMPI_MCA_pml=$pml
    test_expect_success "start-up over $pml" 'over_verbs -n4 "$mpi" layout && printed "2 2 2 2"'
    test_expect_success "Sessions over $pml" 'as_under_mpirun sessions 1'
    test_expect_success "spawn over $pml" 'as_under_mpirun spawn 2 NONE'
    test_expect_success "a hang over $pml is reported" '
        start_halo "${eager[@]}" -N2 "$mpi" && eventually said "rank 1 \(node1\) +MPI_Recv.* in await_halo" && cancel_job
    '
done

test_done
