#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='Choosing the library, failing to start, and teardown'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

test_expect_success OMPI5 'the library is that of the Open MPI on PATH, and debug output says so' '
    run_bare flux-pmix run -n1 -o verbose true &&
    said "serving with OpenPMIx [0-9.]+ from $(realpath "$TEST_LIBPMIX") \(used by .*ompi_info\)"
'
test_expect_success 'with no Open MPI on PATH it is that of the system' '
    PATH=$TEST_STAGE/bin:/usr/bin:/bin run_bare flux-pmix run -N2 -o verbose sh -c "$client exchange 10" &&
    grep "serving with OpenPMIx [0-9.]* from libpmix.so.2 " err
'
for library in "${libraries[@]}"; do
    test_expect_success "a program that links $library gets that, whatever is on PATH, and so does its child" '
        make -s -B -f "$top/t/src/Makefile" -o mpi client LIBPMIX="$library" &&
        run -N2 -o verbose env A=1 ./client groups &&
        used=$(sed -n "s|.*serving with .* from \(.*\) (used by $PWD/client)$|\1|p" err | sort -u) &&
        test "$used" -ef "$library" &&
        ln -sf "$client" other && run -n1 ./client beget ./other && printed done &&
        run_bare flux-pmix doctor ./client && grep "^ok *libpmix .*(used by $PWD/client)" out
    '
done
test_expect_success OMPI5 'an interpreter off PATH gets the libpmix that is installed with it' '
    mkdir -p env/bin && cp /bin/true env/bin/python && ln -s "$(command -v ompi_info)" env/bin/ &&
    run_bare flux-pmix run -n1 -o verbose env/bin/python && said "used by $PWD/env/bin/ompi_info"
'
test_expect_success 'links are followed through the directories of the system' '
    echo "int main () { }" | gcc -xc - -xnone -Wl,--no-as-needed -l:libmpi.so.40 -o distribution &&
    mkdir -p below && ln -s "$(realpath "$TEST_LIBPMIX")" below/libpmix.so.2 &&
    echo | gcc -xc - -xnone -shared -Wl,--no-as-needed "$TEST_LIBPMIX" -o below/libopen-pal.so.40 &&
    LD_LIBRARY_PATH=$PWD/below run_bare flux-pmix doctor ./distribution;
    grep "libpmix .*(used by $PWD/distribution)" out
'
test_expect_success 'what libpmix needs is found through the LD_LIBRARY_PATH of the job' '
    mkdir module && echo | gcc -xc - -xnone -shared -o module/libdeep.so -Wl,-soname,libdeep.so &&
    echo | gcc -xc - -xnone -shared -o module/libnear.so -Wl,-soname,libnear.so,--no-as-needed module/libdeep.so &&
    spy needy.so -Wl,--no-as-needed "\"$PWD/module/libnear.so\"" &&
    LD_LIBRARY_PATH=$PWD/module succeeds -N2 -o "pmix.library=$PWD/needy.so" "$client" barrier
'
test_expect_success 'the doctor refuses a program that does not exist' '
    test_expect_code 1 run_bare flux-pmix doctor ./no-such && said "no-such is neither an executable file"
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
    run -n1 -o "pmix.library=$PWD/order.so" "$client" barrier &&
    printf "%s\n" handler job finalize >expected && test_cmp expected order
'
test_expect_success OMPI5 'the order is the same when the program cannot be run' '
    rm order && cp "$mpi" broken && sed -i "s|/ld-|/no-|" broken &&
    test_expect_code 127 run -n1 -o "pmix.library=$PWD/order.so" ./broken &&
    printf "%s\n" handler finalize >expected && eventually test_cmp expected order
'
test_expect_success 'a finalize that hangs costs neither the job nor its status' '
    spy hang.so -DSPY_HANG &&
    test_expect_code 3 run -N2 -o "pmix.library=$PWD/hang.so" sh -c "$client barrier; exit 3" &&
    grep "libpmix did not stop" err
'
! under_flux || test_expect_success 'a signal during teardown does not keep the shell from cleaning up' '
    rm finalizing &&
    in_background -n1 -o "pmix.library=$PWD/hang.so" sh -c "echo \$PPID \$FLUX_JOB_TMPDIR >shell; $client barrier" &&
    eventually test -e finalizing && read -r shell tmpdir <shell && kill -TERM $shell &&
    finished && absent "$tmpdir"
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
