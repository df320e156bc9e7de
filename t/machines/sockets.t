#!/bin/bash
# shellcheck disable=SC2016,SC2034,SC2154

test_description='The CPUs and the memory that ranks get on two sockets, beside mpirun'

# shellcheck source=t/machines/lib.sh
. "$(dirname "$0")/lib.sh"

# Prints a rank's CPUs, its policy for memory, and the NUMA domains that it may use.
cat >binding <<'END'
#!/bin/sh
echo "$OMPI_COMM_WORLD_RANK" $(awk '/_allowed_list/ { print $2 }' /proc/self/status) $(awk '/stack/ { print $2 }' /proc/self/numa_maps)
END
chmod +x binding

# binds_as_mpirun FLAG...: without Flux, and in an allocation. Outside one, the scheduler would choose the cores.
binds_as_mpirun () {
    local line=(--host localhost:4 "$@" ./binding)
    run_bare "${as_guest[@]}" mpirun "${line[@]}" && mapfile -t wanted <out &&
    run_bare "${as_guest[@]}" flux-pmix mpiexec "${line[@]}" && printed "${wanted[@]}" &&
    run_bare "${as_guest[@]}" flux proxy "$allocation" flux-pmix mpiexec "${line[@]}" && printed "${wanted[@]}"
}

# Flux would otherwise reach the allocation by ssh.
export FLUX_URI_RESOLVE_LOCAL=t
test_expect_success 'a guest allocates this node' '
    allocation=$("${as_guest[@]}" flux alloc --bg -N1 -t 1h --requires=host:node0)
'
while read -r flags; do
    test_expect_success "mpiexec $flags" 'binds_as_mpirun $flags'
done <<'END'
-n 4
-n 4 --map-by package --bind-to core
-n 2 --map-by numa --bind-to numa
-n 2 --map-by ppr:1:package:PE=2
-n 3 --bind-to none
-n 4 --map-by package --prtemca hwloc_default_mem_alloc_policy local_only
END
flux cancel "$allocation"

test_expect_success 'Open MPI knows which ranks of flux run share a socket' '
    run -N2 -n8 -o cpu-affinity=per-task "$mpi" neighbours && mapfile -t ours <out &&
    run_bare "${as_guest[@]}" mpirun --host localhost:4 -n 4 "$mpi" neighbours && printed "${ours[@]}" && grep "^2 " out
'

test_done
