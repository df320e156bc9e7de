#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='Booting Open MPI'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

test_expect_success 'one rank' '
    run -n1 "$mpi" layout && printed 1
'
test_expect_success 'eight ranks on four nodes are one job' '
    run -N4 -n8 "$mpi" layout && printed "2 2 2 2 2 2 2 2" && test_must_be_empty err
'
test_expect_success 'an uneven layout' '
    run -N3 -n4 "$mpi" layout && printed "2 2 1 1"
'
test_expect_success 'endpoints fetched on demand' '
    OMPI_MCA_pmix_base_async_modex=1 OMPI_MCA_pmix_base_collect_data=0 run -N4 -n6 "$mpi" layout &&
    printed "2 2 2 2 1 1"
'
for library in "${libraries[@]}"; do
    test_expect_success "with $library serving: with and without remote keys, and spawn" '
        run -N2 -n3 -o "pmix.library=$library" "$mpi" layout && printed "2 2 1" &&
        run -N3 -n5 -o "pmix.library=$library" -o pmix.remote-keys=none "$mpi" layout && printed "2 2 2 2 1" &&
        run -N2 -n2 -o "pmix.library=$library" "$mpi" spawn 1 NONE && grep -x done out
    '
done
test_expect_success 'ranks bound to cores share a socket but no thread' '
    run -N1 -n2 -o "cpu-affinity=map:0;1" "$mpi" neighbours && printed "2 1"
'
test_expect_success 'unbound ranks share no thread' '
    run -N1 -n2 -o cpu-affinity=off "$mpi" neighbours && grep -x "[0-2] [01]" out
'
test_expect_success OMPI5 'a graph may be reordered, with and without remote keys' '
    succeeds -N3 -n6 "$mpi" graph && succeeds -N3 -n6 -o pmix.remote-keys=none "$mpi" graph &&
    OMPI_MCA_topo=basic,treematch run -N2 -o pmix.remote-keys=none "$mpi" layout && said "add -o pmix.remote-keys=all"
'
test_expect_success OMPI5 'MPI_INFO_ENV and the attributes of the world' '
    run -N2 -n2 -o pmix.universe-size=2 "$mpi" environment command maxprocs wdir &&
    printed "0 0 2 $mpi 2 $PWD" "1 0 2 $mpi 2 $PWD"
'

if under_flux; then
    test_expect_success '--tasks-per-node' '
        run -N2 --tasks-per-node=3 "$mpi" layout && printed "3 3 3 3 3 3"
    '
    test_expect_success 'a cyclic taskmap' '
        run -N2 -n3 --taskmap=cyclic "$mpi" layout && printed "2 1 2"
    '
fi

test_done
