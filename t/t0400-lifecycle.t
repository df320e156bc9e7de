#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='Choosing the library, failing to start, and teardown'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

test_expect_success OMPI5 'the library is that of the Open MPI on PATH, and debug output says so' '
    run -n1 -o verbose true &&
    said "serving with OpenPMIx [0-9.]+ from $(realpath "$TEST_LIBPMIX") \(used by .*ompi_info\)"
'
test_expect_success 'with no Open MPI on PATH it is that of the system' '
    PATH=$TEST_STAGE/bin:$(dirname "$(command -v "${launcher[0]}")"):/usr/bin:/bin \
        run -N2 -o verbose "$client" exchange 10 &&
    grep "serving with OpenPMIx [0-9.]* from libpmix.so.2 " err
'
test_expect_success 'a library that is missing, or is no libpmix, fails the job before any rank runs' '
    test_must_fail run -N2 -o pmix.library=/no/such/lib%s.so touch ran &&
    grep "cannot use libpmix /no/such/lib%s.so (named by pmix.library)" err &&
    test_must_fail run -N2 -o pmix.library=libm.so.6 touch ran &&
    grep "not OpenPMIx" err &&
    absent ran
'
test_expect_success 'teardown deregisters handlers, then the job, then finalizes' '
    spy order.so "-DSPY_LOG=\\\"order\\\"" &&
    run -n1 -o "pmix.library=$PWD/order.so" hostname &&
    printf "%s\n" handler job finalize >expected && test_cmp expected order
'
test_expect_success 'the order is the same when the program cannot be run' '
    rm order &&
    test_expect_code 127 run -n1 -o "pmix.library=$PWD/order.so" /no/such/program &&
    eventually test_cmp expected order
'
test_expect_success 'a finalize that hangs costs neither the job nor its status' '
    spy hang.so -DSPY_HANG &&
    test_expect_code 3 run -N2 -o "pmix.library=$PWD/hang.so" sh -c "exit 3" &&
    grep "libpmix did not stop" err
'

short_job='printenv PMIX_SERVER_TMPDIR OMPI_MCA_btl_sm_backing_directory && exec "$0" barrier'
many_short_jobs () {
    if under_flux; then
        timeout 300 flux submit --cc=1-300 --watch --quiet -t 60s -o mpi=openmpi@5 -N2 -n2 \
            sh -c "$short_job" "$client"
    else
        for _ in $(seq 300); do
            timeout 60 flux-pmix run -N2 sh -c "$short_job" "$client" </dev/null || return
        done
    fi
}

test_expect_success '300 short jobs all end, and leave no file' '
    many_short_jobs >out &&
    test "$(grep -cx done out)" = 300 &&
    mapfile -t dirs < <(grep ^/ out) && test ${#dirs[@]} = 1200 && absent "${dirs[@]}"
'

test_done
