# shellcheck shell=bash
# Sourced first by each test script. scripts/check sets the environment up:
#
#   TEST_HOST    flux or local: what launches the jobs
#   TEST_LEAN    if set, jobs get the keys that large ones do
#   TEST_BUILD   where the programs of t/src are built
#   TEST_STAGE   where the project is installed
#   TEST_LIBPMIX, TEST_LIBRARIES   the libpmix of Open MPI, and one of each series

: "${TEST_HOST:?run the tests with scripts/check}"
# shellcheck source=scripts/setup.sh
. "$(dirname "${BASH_SOURCE[0]}")/../scripts/setup.sh"

# glibc spoils freed memory, so that it shows when libpmix reads what we no longer lend it.
export MALLOC_PERTURB_=165

if [ "$TEST_HOST" = flux ] && [ -z "${TEST_IN_FLUX:-}" ]; then
    # Four brokers with one host name and, as far as Flux knows, all of this machine's cores each.
    TEST_IN_FLUX=1 exec flux start --test-size=4 --test-exit-timeout=600s -Slog-stderr-level=2 bash "$0" "$@"
fi

# shellcheck disable=SC1090
. "${SHARNESS:-/usr/share/sharness/sharness.sh}"

# shellcheck disable=SC2034
client=$TEST_BUILD/client mpi=$TEST_BUILD/mpi plugin=$TEST_STAGE/lib/flux/shell/plugins/pmix.so
[ "$(open_mpi_major)" -lt 5 ] || test_set_prereq OMPI5
[ -z "${TEST_INTEL_MPI:-}" ] || test_set_prereq INTEL_MPI

under_flux () { [ "$TEST_HOST" = flux ]; }

# Every launch has a time limit. Flux's own also frees the cores for the next test.
limit=${TEST_LIMIT:-40}
if under_flux; then
    launcher=(flux run -t "${limit}s" -o mpi=openmpi@5)
else
    launcher=(flux-pmix run)
fi
[ -z "${TEST_LEAN:-}" ] || launcher+=(-o pmix.remote-keys=none)

# run ARG...: as `flux run`, with standard output in the file `out` and errors in `err`.
run () {
    if under_flux; then run_bare "${launcher[@]}" -t "${limit}s" "$@"; else run_bare "${launcher[@]}" "$@"; fi
}

# run_bare COMMAND...: the same for any command.
run_bare () {
    local status=0
    timeout -k 5 $((limit + 10)) "$@" >out 2>err </dev/null || status=$?
    # Flux remarks on this when ranks do not divide evenly among nodes.
    sed -i "/WARN: .* adjusted cores from/d" err
    head -n 40 out err
    return $status
}

# succeeds ARG...: runs a case that ends by printing "done", and says nothing else.
succeeds () { run "$@" && printed "done" && test_must_be_empty err; }

# printed LINE...: the output was these lines, in any order.
printed () {
    printf '%s\n' "$@" | sort >expected
    sort out >actual
    test_cmp expected actual
}

# said PATTERN: exactly one line of the errors matches.
said () { test "$(grep -cE -- "$1" err)" = 1; }

# has_logged ID PATTERN: it is in the output of that Flux job, which is left in the file `note`.
# There is none until the job's first shell has started.
has_logged () { flux job eventlog -p output "$1" >note && grep -- "$2" note; }

# eventually COMMAND...: waits for something that another process is about to do, for 3/4 of a launch's limit.
eventually () {
    local pause=$((limit * 750 / 600))e-3
    for _ in $(seq 600); do
        "$@" && return
        sleep $pause
    done
    return 1
}

# gone PID...: none of them runs. A zombie may wait a while for init.
gone () {
    local pid
    for pid; do
        ! grep -qs '^State:.[^Z]' "/proc/$pid/status" || return 1
    done
}

# absent PATH...
absent () {
    local path
    for path; do
        test ! -e "$path" || return 1
    done
}

# write_examples PAGE LANGUAGE FIRST_LINE: writes each example of a page of docs/ that begins so to a file of
# its own: example1.LANGUAGE, and so on.
write_examples () {
    awk -v language="$2" -v first="$3" '/^```/ { file = "" } opens && index ($0, first) == 1 { file = "example" ++n "." language }
        file { print >file } { opens = $0 == "```" language }' "$top/docs/$1"
}

# spy FILE -DSETTING...: builds a libpmix that t/src/spy.c has tampered with.
spy () { make -s -C "$TEST_BUILD" -f "$top/t/src/Makefile" spy SPY="$PWD/$1" SETTINGS="${*:2}"; }

# Whether a job can be given an exit status, which Flux allows from 0.84.
exact_status () { ! under_flux || flux_is_at_least 0.84; }

# shellcheck disable=SC2034
IFS=: read -ra libraries <<<"$TEST_LIBRARIES"
[ "$(id -u)" != 0 ] || test_set_prereq ROOT

# ends_with STATUS ARG...: runs a job that the plugin has to end.
ends_with () {
    local status=0
    run "${@:2}" || status=$?
    if exact_status; then test $status = "$1"; else test $status != 0; fi
}

# in_background ARG...: starts a job. `finished` waits for it, and returns its status.
in_background () {
    # Emptied here, or a test that polls these files could read the last job's.
    : >out && : >err || return
    timeout -k 5 $((limit + 10)) "${launcher[@]}" "$@" >out 2>err </dev/null &
    job=$!
}

finished () {
    local status=0
    wait "$job" || status=$?
    head -n 40 out err
    return $status
}

# within MILLISECONDS FILE: no more than this has passed since the time in the file.
within () {
    local passed=$(($(date +%s%3N) - $(cat "$2")))
    echo "$passed ms after $2"
    test "$passed" -le "$1"
}

# A command that prints the variables of interest, and none that may be secret.
# shellcheck disable=SC2034
variables=(sh -c 'env | grep -E "^(PMIX|OMPI|UCX|FI|FLUX_PMIX)_|^PATH="')
