# shellcheck shell=bash disable=SC2154
# Runs test scripts and counts their results. They work below the directory $scratch.

started=0 unstarted=0 fully_equipped=

# run_script HOST SCRIPT
run_script () {
    local dir=$scratch/$started status=0 good bad skips
    local log=$dir/log
    mkdir "$dir"
    (cd "$dir" && TEST_HOST=$1 TMPDIR=$dir HARNESS_ACTIVE=1 SHELL_PATH=/bin/bash \
        timeout -k 10 "${TEST_SCRIPT_LIMIT:-900}" bash "$2" --verbose --no-color </dev/null >"$log" 2>&1) || status=$?
    skips=$(grep -acE '^ok [0-9]+ # skip' "$log" || true)
    good=$(grep -acE '^ok [0-9]+ - ' "$log" || true)
    bad=$(grep -acE '^not ok [0-9]+' "$log" || true)
    if [ "$bad" = 0 ] && { [ $status != 0 ] || [ $((good + skips)) = 0 ]; }; then
        bad=1
    fi
    # With Flux, nothing may be skipped, unless it takes a conda client, x86-64, root or flux-security and we lack that.
    if [ "$1" = flux ] && [ -n "$fully_equipped" ]; then
        bad=$((bad + skips)) skips=0
    fi
    {
        printf '%-6s %-28s %3d ok, %d not ok, %d skipped, %d s\n' "$1" "${2##*/}${TEST_LEAN:+ (lean)}" "$good" "$bad" "$skips" $SECONDS
        grep -aE '^ok [0-9]+ # skip' "$log" || true
        # Shows each failed test with its output, or else how the script ended.
        [ "$bad" = 0 ] || awk '/^expecting success/ { text = "" } { text = text $0 "\n" }
            /^not ok/ { print text; shown = 1 } END { if (!shown) print text }' "$log"
    } >"$dir/report"
    flock "$scratch" cat "$dir/report"
    echo "$good $bad $skips" >>"$scratch/counts"
}

# start_script HOST SCRIPT: scripts spend much of their time waiting, so several run at once.
start_script () {
    while [ "$(jobs -pr | wc -l)" -ge "${TEST_JOBS:-$((EUID == 0 ? $(nproc) + 1 : 1))}" ]; do wait -n || true; done
    (SECONDS=0 && run_script "$@") &
    started=$((started + 1))
}

# Waits for the scripts, and fails if any test has.
summarize () {
    touch "$scratch/counts"
    wait
    # A script that has left no counts has failed.
    awk -v started=$started -v skipped=$unstarted '{ passed += $1; failed += $2; skipped += $3 }
        END { failed += started - NR; print passed + 0 " passed, " failed " failed, " skipped " skipped"; exit failed > 0 }' "$scratch/counts"
}
