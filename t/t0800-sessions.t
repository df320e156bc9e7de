#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='Sessions, groups, events, queries, tools, and other users of PMIx'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

test_expect_success OMPI5 'communicators from process sets, in a session that is opened three times' '
    run -N3 -n6 "$mpi" sessions 3 && printed "3 sets: 6 2 3"{,,} && test_must_be_empty err
'
test_expect_success OMPI5 'the same on one node' '
    run -N1 -n2 "$mpi" sessions 2 && printed "3 sets: 2 2 1"{,}
'
test_expect_success 'context ids agree within a group, and differ between groups and jobs' '
    run -N2 -n4 "$client" groups && cp out first && run -N2 -n4 "$client" groups &&
    sort first out | uniq -c | awk "{ print \$1, (\$2 > 0) }" >out.new && mv out.new out && printed "4 1"{,,,}
'
for library in "${libraries[@]}"; do
    test "$library" -ef "$TEST_LIBPMIX" ||
    test_expect_success OMPI5 "$library cannot serve the groups of Open MPI, and says what would" '
        test_must_fail run -N2 -o "pmix.library=$library" "$mpi" sessions 1 &&
        grep "MPI Sessions need PMIx groups, .* cannot serve .*-o pmix.library" err
    '
done

for library in "${libraries[@]}"; do
    test_expect_success "with $library, an event reaches the ranks in its range, once" '
        notify=(-N3 -n6 -o "pmix.library=$library" "$client" notify) &&
        run "${notify[@]}" namespace hi && printed {0,2,3,4,5}" heard hi from 1" done &&
        run "${notify[@]}" session hi && printed {0,2,3,4,5}" heard hi from 1" done &&
        run "${notify[@]}" local hi && printed "0 heard hi from 1" done &&
        run "${notify[@]}" 4 hi && printed "4 heard hi from 1" done
    '
done

# Runs the rest of its arguments after noting the process and its host.
noting=(sh -c 'echo $PMIX_RANK $$ sh >pid.$PMIX_RANK; echo $PPID >host.$PMIX_RANK; exec "$@"' -)

test_expect_success 'the process table of the job, and of a node' '
    run -N2 -n4 "${noting[@]}" "$client" table pmix.qry.ptable &&
    printed "$(cat pid.[0-3])" done &&
    run -N2 -n4 "${noting[@]}" "$client" table pmix.qry.lptable &&
    printed "$(cat pid.[23])" done
'
for library in "${libraries[@]}"; do
    test_expect_success "a tool attaches to a running job, with $library" '
        rm -f go ready.* && in_background -N2 -n4 -o "pmix.library=$library" "${noting[@]}" "$client" slow 0 &&
        eventually test -e ready.0 -a -e ready.1 -a -e ready.2 -a -e ready.3 &&
        timeout 20 "$client" tool "$(cat host.3)" >table && cat pid.[0-3] >expected && test_cmp expected table &&
        touch go && finished && printed done && test_must_be_empty err
    '
done

test_expect_success OMPI5 'OpenSHMEM boots' '
    OSHMEM_CC=gcc oshcc "$top/t/src/shmem.c" -o shmem &&
    UCX_TLS=self,sm,tcp UCX_NET_DEVICES=lo OMPI_MCA_spml_ucx_tls=any OMPI_MCA_scoll=^ucc \
        run -N2 -n3 ./shmem && printed "0 got 2" "1 got 0" "2 got 1"
'
test_expect_success INTEL_MPI 'Intel MPI boots, with and without remote keys' '
    intel=$TEST_INTEL_MPI &&
    gcc -I"$intel/include" "$top/examples/hello.c" "$intel/lib/libmpi.so.12" -Wl,-rpath,"$intel/lib" -o hello-intel &&
    for keys in all none; do
        I_MPI_ROOT=$intel I_MPI_PMI=pmix I_MPI_PMI_LIBRARY=$TEST_LIBPMIX FI_PROVIDER_PATH=$intel/lib \
            FI_PROVIDER=tcp FI_TCP_IFACE=lo LD_LIBRARY_PATH=$intel/lib \
            run -N3 -n6 -o pmi=pmix -o pmix.remote-keys=$keys ./hello-intel &&
        grep "rank 5 of 6" out && grep "add up to 15" out || return 1
    done
'
for library in "${libraries[@]}"; do
    test_expect_success "the Open MPI of the distribution boots with $library" '
        /usr/bin/mpicc.openmpi "$top/examples/hello.c" -o hello &&
        OMPI_MCA_btl=self,vader,tcp run -N2 -n4 -o pmi=pmix -o "pmix.library=$library" ./hello &&
        grep "rank 3 of 4" out && grep "add up to 6" out
    '
    test_expect_success "a client of the series of $library has its groups, names and fences served" '
        make -s -B -f "$top/t/src/Makefile" -o mpi client LIBPMIX="$library" &&
        run -N2 -n4 -o "pmix.library=$library" ./client groups && test "$(sort out | uniq -c | grep -c " 4 [1-9]")" = 2 &&
        succeeds -N2 -n4 -o "pmix.library=$library" ./client names &&
        succeeds -N2 -n4 -o "pmix.library=$library" ./client exchange 1000
    '
    test_expect_success "$library shares PMIX_GROUP_INFO from version 6 on, or says that it cannot" '
        run -N2 -n4 -o verbose -o "pmix.library=$library" ./client group_info
        if grep "serving with OpenPMIx [45]" err; then
            grep "pmix.grp.info" err && ! grep done out
        else
            printed done
        fi
    '
done

if under_flux; then
    test_expect_success 'under flux multi-prog, each program has its number' '
        printf "%s\n" "1,3 $mpi environment" "* $mpi environment # the rest" >conf &&
        run -N2 -n4 flux multi-prog conf && printed "0 1 4" "1 0 4" "2 1 4" "3 0 4"
    '
    test_expect_success 'also after --, with CR line ends and an apostrophe in a comment' '
        printf "%s\r" "1,3 $mpi environment#it'\''s first" "* $mpi environment" >conf &&
        run -N2 -n4 flux multi-prog -- conf && printed "0 1 4" "1 0 4" "2 1 4" "3 0 4"
    '
fi

test_done
