#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='Signals, descriptors, options and variables stay where they belong'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

test_expect_success 'PSM and UCX are kept off SIGSEGV by default' '
    show="echo \$IPATH_NO_BACKTRACE,\$HFI_NO_BACKTRACE,\$UCX_ERROR_SIGNALS" &&
    run -n1 -o pmix.signals=default sh -c "$show" && printed "1,1," &&
    run -n1 sh -c "$show" && printed "1,1,SIGILL,SIGBUS,SIGFPE" &&
    IPATH_NO_BACKTRACE= HFI_NO_BACKTRACE=0 UCX_ERROR_SIGNALS=SIGSEGV \
        run -n1 sh -c "$show" && printed ",0,SIGSEGV"
'
test_expect_success 'a runtime keeps its SIGSEGV handler across MPI_Init' '
    libmpi=$(ldd "$mpi" | awk "/libmpi\\.so/ { print \$3 }") &&
    UCX_HANDLE_ERRORS=bt run -N2 "$TEST_BUILD/safepoint" "$libmpi" &&
    printed ours ours
'

# without_us ARG...: what a rank would see with no plugin, or with no launcher.
without_us () {
    if under_flux; then run -n1 -o pmi=off "$@"; else run_bare "$@"; fi && mv out baseline
}

test_expect_success 'ranks start with the mask and dispositions that they would have had' '
    # The last seven digits leave out signals 32 and 33, which glibc keeps for its threads.
    show=(sed -nE "s/^Sig(Blk|Ign).*(.{7})$/\1 \2/p" /proc/self/status) &&
    without_us "${show[@]}" && run -n1 "${show[@]}" && test -s out && test_cmp baseline out
'
test_expect_success 'ranks inherit no descriptor but the standard three' '
    run -N1 -n2 -o pmi=pmix sh -c "$client barrier >/dev/null; exec ls -1 /proc/self/fd" && printed 0 1 2 3 0 1 2 3
'
# The thread that has admitted a client may end at any moment. Its status is then gone, or shows no
# threads and an empty mask, and just before that glibc blocks one of its own signals as well.
cat >masks <<'END'
cd "/proc/$1/task" || exit
for thread in *; do test "$thread" = "$1" || cat "$thread/status" 2>/dev/null; done |
    awk '/^Threads/ { is_alive = $2 > 0 } /^SigBlk/ && is_alive { print $2 }'
END
for library in "${libraries[@]}"; do
    test_expect_success "no other thread of the host can take a signal, with $library" '
        run -n1 -o "pmix.library=$library" sh -c "$client barrier >/dev/null; sh masks \$PPID" &&
        if under_flux; then
            test -s out && ! grep -v "^fffffffe.ffbfeff$" out
        else
            grep "^fffffffe.ffbfeff$" out
        fi
    '
done

test_expect_success 'an unknown key or a bad value fails the job at once' '
    test_must_fail run -N2 -o pmix.stall_warning=5 touch ran &&
    grep "unknown option pmix.stall_warning; did you mean pmix.stall-warning?" err &&
    test_must_fail run -N2 -o pmix.signals=%n touch ran &&
    grep "pmix.signals cannot be \"%n\"; use default or runtime" err &&
    absent ran
'
test_expect_success 'the variables of users arrive unchanged, and no option becomes one' '
    mine=(UCX_TLS=a FI_PROVIDER=b "OMPI_MCA_x=c %s" PMIX_MCA_gds=^d PMIX_MCA_psec=e,native OMPI_MCA_pmix=f
          OMPI_MCA_btl_sm_backing_directory=g OMPI_MCA_orte_precondition_transports=h) &&
    (export "${mine[@]}" && run -n1 -o pmix.stall-warning=77m "${variables[@]}") &&
    test "$(printf "%s\n" "${mine[@]}" | grep -cFxf - out)" = ${#mine[@]} &&
    ! grep -E "=77m|^[^=]*STALL" out
'
for library in "${libraries[@]}"; do
    test_expect_success "PMIX_MCA_psec=none works with $library, also when a container sets it" '
        PMIX_MCA_psec=none succeeds -N2 -o "pmix.library=$library" "$client" exchange 10 &&
        succeeds -N2 -o "pmix.library=$library" env PMIX_MCA_psec=none "$client" exchange 10
    '
done
test_expect_success 'a choice of components that the server cannot match is replaced, and named' '
    for choice in PMIX_MCA_psec={munge,^native} PMIX_MCA_gds={^hash,shmem2}; do
        (export "$choice" && run -N2 "$client" exchange 10) && printed done && said "${choice%=*} rules out" || return 1
    done
'
test_expect_success 'the settings for the Flux support of Open MPI 4 are dropped' '
    OMPI_MCA_pmix=flux OMPI_MCA_schizo=flux run -N2 "$mpi" layout && printed "1 1"
'
test_expect_success 'a job started inside another gets its own directory for shared memory' '
    run -n1 sh -c "printenv OMPI_MCA_btl_sm_backing_directory &&
        flux-pmix run printenv OMPI_MCA_btl_sm_backing_directory" &&
    test "$(sort -u out | wc -l)" = 2
'
# The copy calls writeV instead, which it gets from a stand-in for one of the libraries that it needs.
test_expect_success 'a libpmix that does not import writev is served, with a warning' '
    mkdir -p odd && threads=$(readelf -d "${libraries[0]}" | grep -o "libevent_pthreads[^]]*") &&
    LC_ALL=C sed "s/\x00writev\x00/\x00writeV\x00/; s/libevent_pthreads/libevent_pthreadS/" "${libraries[0]}" >odd/libpmix.so.2 &&
    echo "long writev (int, void *, int); long writeV (int a, void *b, int c) { return writev (a, b, c); }" |
        gcc -shared -fPIC -x c - -Wl,--no-as-needed,-soname,"${threads/pthreads/pthreadS}" "-l:$threads" -o "odd/${threads/pthreads/pthreadS}" &&
    LD_LIBRARY_PATH=$PWD/odd run -N2 -n4 -o "pmix.library=$PWD/odd/libpmix.so.2" \
        env -u LD_LIBRARY_PATH "$client" exchange 1000 &&
    printed done && grep "cannot follow what ranks ask of libpmix.*does not import .writev" err
'

if under_flux; then
    test_expect_success 'the shell catches the same signals as one without the plugin, but for the two of glibc' '
        caught="mask=\$(awk \"/^SigCgt/ { print \\\$2 }\" /proc/\$PPID/status); echo \$((0x\$mask & ~0x180000000))" &&
        FLUX_SHELL_RC_PATH= run_bare flux run -t 30s -n1 sh -c "! grep pmix.so /proc/\$PPID/maps && { $caught; }" &&
        mv out baseline && run -n1 sh -c "$client barrier >/dev/null && { $caught; }" && test_cmp baseline out
    '
    test_expect_success 'with pmi=simple,pmix, MPICH works' '
        mpicc.mpich "$top/examples/hello.c" -o hello-mpich &&
        UCX_TLS=self,sm,tcp UCX_NET_DEVICES=lo run_bare flux run -t 30s -N2 -o pmi=simple,pmix ./hello-mpich &&
        grep "rank 1 of 2" out
    '
    test_expect_success 'and so does a nested Flux, with Open MPI inside it' '
        run_bare flux run -t 30s -N2 -o pmi=simple,pmix \
            flux start -Stbon.interface-hint=lo flux run -N2 -o pmi=simple,pmix "$mpi" layout &&
        printed "1 1"
    '
    test_expect_success 'malformed messages are refused, and the job goes on' '
        rm -f go ready.* && in_background -N2 "$client" slow 1 && eventually test -e ready.0 -a -e ready.1 &&
        id=$(flux job last) &&
        flux python -c "if True:
            import flux, sys
            for junk in b\"\", b\"\\x04\" + b\"\\xff\" * 64, b\"\\x09hello\":
                flux.Flux().rpc(sys.argv[1], junk or None, int(sys.argv[2]), flux.constants.FLUX_RPC_NORESPONSE)
            " "$(id -u)-shell-$(flux job id --to=f58plain $id).pmix" \
            "$(flux jobs -no {ranks} $id | grep -oE "[0-9]+" | head -n 1)" &&
        eventually grep -q "refused a message: its format is 9" err &&
        touch go && finished && printed done && grep "refused a message: it is malformed" err
    '
fi

test_done
