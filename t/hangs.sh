# shellcheck shell=bash
# Sourced after lib.sh by the scripts about jobs that hang, or only seem to.
# shellcheck disable=SC2154

# In seconds. An emulated machine needs more.
watch=${TEST_WATCH:-0.5}
eager=(-o "pmix.stall-warning=${watch}s" -o cpu-affinity=off)
export OMPI_MCA_pml_ucx_{tls,devices}=any UCX_TLS=self,sm,tcp UCX_NET_DEVICES=lo FI_TCP_IFACE=lo
! under_flux || test_set_prereq FLUX

# place CASE: the file and line that are marked for it.
place () { (cd "$top/t/src" && grep -rn "at:$1\b" . | sed -E 's|.*/([^/:]+:[0-9]+):.*|\1|'); }

# build_hangs FILE COMPILER FLAGS: the cases of t/src/mpi about hangs, for another MPI.
build_hangs () { make -s -f "$top/t/src/Makefile" hangs HANGS="$1" MPICC="$2" MPI_FLAGS="${3:-}"; }

deadlocks () {
    ends_with 1 "${eager[@]}" -o pmix.on-deadlock=end "$@" &&
    said "^flux-pmix: deadlock: no message has moved for $watch s" && said "pmix.on-deadlock is end"
}

stalls () {
    ends_with 1 "${eager[@]}" -o pmix.on-stall=end "$@" &&
    said "^flux-pmix: stalled: .* been in the same calls? for $watch s$" && said "pmix.on-stall is end"
}

# begins ARG...: starts a job whose ranks make `ready.RANK`. With -o verbose, it logs each round of the watch.
begins () {
    # A case that has failed may have left its job.
    ! under_flux || { flux cancel --all --quiet 2>/dev/null && flux queue idle --quiet; } || return
    rm -f go ready.* && in_background "${eager[@]}" -o verbose "$@" && eventually test -e ready.0 -a -e ready.1
}

rounds_with_samples () { grep -c "the watch has sampled" err; }
has_been_watched_since () { test "$(rounds_with_samples)" -ge $(($1 + 8)); }

# is_left_alone COMMAND...: the watch samples the job for more rounds than any report takes. The command then
# runs, and the job ends well.
is_left_alone () {
    eventually has_been_watched_since "$(rounds_with_samples)" &&
    "$@" && touch go && finished && ! grep -i deadlock err
}

reported_nothing () { ! grep -E "stalled: |busy outside|cannot watch" err; }

running_job () { flux jobs -no "{id}" -f running; }

# why_says PATTERN: under Flux, that is the verdict of `flux pmix why`.
why_says () { ! under_flux || { flux-pmix why "$(running_job)" | tee why | sed -n 2p | grep -E "$1"; } || ! cat why; }
