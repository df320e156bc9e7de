#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='Jobs that are over before their launcher has heard of their start'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

# Flux removes a job's KVS namespace before its eventlog says so. This makes that moment last a second.
flux python -c 'import flux; flux.Flux().rpc("job-manager.set-batch-timeout", {"timeout": 1.0}).get()'

# The only rank of a job. It stops the launcher, and ends once the job's start is in the eventlog.
cat >outrun <<'END'
#!/bin/sh
kill -STOP "$1" && flux job wait-event -t 30 "$FLUX_JOB_ID" start >/dev/null &&
echo "$1 $FLUX_KVS_NAMESPACE" >new && mv new stopped && shift && exec "$@"
END
chmod +x outrun

is_removed () { flux kvs namespace list >namespaces && ! grep -w "$1" namespaces; }
resume_after_end () {
    eventually test -e stopped && read -r launcher_pid namespace <stopped && rm stopped || return
    eventually is_removed "$namespace"
    local status=$?
    kill -CONT "$launcher_pid" && return $status
}

test_expect_success 'a parent gets the output and the end of such a child' '
    in_background -n1 -o pmix.spawn=job sh -c "exec $client launch 1 1 ./outrun \$PPID echo hi" &&
    resume_after_end && finished && printed hi "ended 0"
'
test_expect_success 'mpiexec ends with the status of such a job' '
    { timeout -k 5 "$limit" sh -c "exec flux-pmix mpiexec -n 1 ./outrun \$\$ false" >out 2>err </dev/null & } && job=$! &&
    resume_after_end && test_expect_code 1 finished && said "rank 0 on .* exited with code 1"
'

test_done
