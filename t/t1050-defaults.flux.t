#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='Jobs as people type them, with no option of ours'

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

launcher=(flux run -t "${limit}s")
host='[^ ]+'

# at_site LUA COMMAND...: runs it with an rc file of the site's, which is read before ours.
at_site () { mkdir -p site && echo "$1" >site/site.lua && FLUX_SHELL_RC_PATH=$PWD/site:$FLUX_SHELL_RC_PATH "${@:2}"; }

# has_no_pmix ARG...
has_no_pmix () { run "$@" "${variables[@]}" && ! grep -E "^(PMIX|OMPI_COMM)_" out; }

test_expect_success 'Open MPI boots, also from a script, an interpreter and a batch instance' '
    run -N2 -n4 "$mpi" layout && printed "2 2 2 2" && test_must_be_empty err &&
    run -N2 -n4 sh -c "sleep 0.\$FLUX_TASK_RANK; $mpi layout" && printed "2 2 2 2" && test_must_be_empty err &&
    run -N2 "$TEST_PYTHON" -c "from mpi4py import MPI; print (MPI.COMM_WORLD.allreduce (1))" && printed 2 2 &&
    run_bare flux alloc -t 40s -N2 flux run -N2 -n4 env "$mpi" layout && printed "2 2 2 2"
'
test_expect_success 'a user opts out, or has one task' '
    has_no_pmix -n1 && for option in pmi=off pmi=simple mpi=openmpi@4 mpi=none; do
        has_no_pmix -N2 -o $option || return 1
    done
'
test_expect_success 'a default of the site for pmi does not opt out, and pmix-default does' '
    at_site "shell.options.pmi = shell.options.pmi or \"cray-pals,simple\"" succeeds -N2 "$client" barrier &&
    at_site "shell.options[\"pmix-default\"] = \"off\"" has_no_pmix -N2 &&
    at_site "shell.options[\"pmix-default\"] = \"off\"" succeeds -N2 -o pmi=pmix "$client" barrier
'
test_expect_success 'a job that never connects has no libpmix, thread, terminal or variable of mpirun' '
    run -N2 sh -c "! printenv OMPI_COMM_WORLD_SIZE && ! printenv OMPI_UNIVERSE_SIZE && ! test -t 1 &&
        ! grep libpmix /proc/\$PPID/maps && ls /proc/\$PPID/task | wc -l" && printed 1 1 &&
    run -N2 cmp "$mpi" "$mpi" && test_must_be_empty err
'
test_expect_success 'it ends with its own status, and nothing is said of it' '
    test_expect_code 139 run -N3 sh -c "case \$FLUX_TASK_RANK in 1) kill -9 \$\$ ;; 2) exit 139 ;; esac" && ! grep -i pmix err
'
test_expect_success 'its shells do not wait for each other, and leave its daemons running' '
    rm -f pids && run -N2 bash -c "if test \$FLUX_TASK_RANK = 1; then
            sleep 30 >/dev/null 2>&1 {PMI_FD}>&- & echo \$PPID \$! >new && mv new pids
        else
            for i in \$(seq 600); do test -e pids && ! kill -0 \$(cut -d\" \" -f1 pids) 2>/dev/null && exit; sleep 0.05; done; false
        fi" && read -r _ daemon <pids && ! gone "$daemon" && kill "$daemon"
'
test_expect_success 'a failure of ours ends only a job that connects' '
    for setting in "library = \"/no/such\"" "no_such = 1"; do
        at_site "shell.options.pmix = { $setting }" run -N2 echo fine && printed fine fine && test_must_be_empty err &&
        ! at_site "shell.options.pmix = { $setting }" run -N2 "$client" barrier && grep "no.such" err || return 1
    done
'
test_expect_success 'a rank whose node has left before anyone connected is named' '
    for rank in 0 1; do
        rm -f left && ends_with 3 -N3 sh -c "test \$FLUX_TASK_RANK != $rank || { touch left; exit 3; }
            until test -e left; do sleep 0.05; done; sleep 0.5; exec $client barrier" &&
        said "rank $rank on $host exited with code 3 before PMIx_Init" || return 1
    done
'
test_expect_success 'a node that no fence needs may leave' '
    succeeds -N3 -n3 env OMPI_COMM_WORLD_SIZE=3 "$client" without_last
'
test_expect_success 'a job inside a task does not get the server of that' '
    run -N2 -n2 sh -c "test \$FLUX_TASK_RANK = 1 || flux run -t 30s -n1 printenv" && grep FLUX_JOB_ID out >/dev/null &&
    ! grep -E "^PMIX_|flux-pmix-[0-9]" out
'
test_expect_success 'a nested Flux and a nested mpirun start as they did' '
    run -N2 flux start -Stbon.interface-hint=lo sh -c "flux getattr size; ! printenv PMIX_RANK" && printed 2 &&
    run -N2 -n2 mpirun --allow-run-as-root --oversubscribe --host localhost:2 -n 2 "$mpi" layout && printed "2 2" "2 2"
'
test_expect_success 'MPICH and Open MPI 4 find all their ranks' '
    for kind in mpich openmpi; do
        mpicc.$kind "$top/examples/hello.c" -o hello &&
        OMPI_MCA_btl=self,tcp UCX_TLS=self,sm,tcp UCX_NET_DEVICES=lo run -N2 ./hello && grep "rank 1 of 2" out || return 1
    done
'
test_expect_success INTEL_MPI 'so does Intel MPI' '
    intel=$TEST_INTEL_MPI &&
    gcc -I"$intel/include" "$top/examples/hello.c" "$intel/lib/libmpi.so.12" -Wl,-rpath,"$intel/lib" -o hello &&
    I_MPI_ROOT=$intel FI_PROVIDER_PATH=$intel/lib FI_PROVIDER=tcp FI_TCP_IFACE=lo LD_LIBRARY_PATH=$intel/lib \
        run -N2 ./hello && grep "rank 1 of 2" out
'
for library in "${libraries[@]}"; do
    test_expect_success "the server is the $library that a rank has loaded, whatever hides it" '
        make -s -B -f "$top/t/src/Makefile" -o mpi client LIBPMIX="$library" &&
        run -N2 -o verbose sh -c "./client groups; true" &&
        test "$(sed -n "s|.*serving with .* from \(.*\) (used by $PWD/client)$|\1|p" err | sort -u)" -ef "$library"
    '
done
test_expect_success 'a rank is told the CPUs that a later plugin has given it' '
    cat >bind.lua <<-\END &&
	shell.options["cpu-affinity"] = "off"
	plugin.register { name = "bind", handlers = { { topic = "task.exec", fn = function ()
	    os.execute ("taskset -pc " .. 1 - task.info.localid .. " $PPID >/dev/null")
	end } } }
	END
    run -N1 -n2 -o "userrc=$PWD/bind.lua" "$client" get self pmix.cpuset && printed "0 1" "1 0"
'
test_expect_success OMPI5 'last words arrive unchanged, with no process between' '
    printf "caf\351\r\n" >words && ! run -N1 -n2 "$mpi" last_words && cat words words | cmp - out && grep -x apart err &&
    run -n1 -o pmi=pmix sh -c "test -t 1 && ! test -t 2 && pgrep -c -P \$PPID" && printed 1
'
test_expect_success 'the pmix options of an instance reach its jobs, which may override them' '
    show=(printenv OMPI_UNIVERSE_SIZE) &&
    run_bare flux alloc -t 40s -N1 -o pmix.universe-size=7 sh -c "flux run -o pmi=pmix ${show[*]} &&
        flux run -o pmix.hold=0 ${show[*]} && flux run -o pmix.universe-size=9 ${show[*]} && ! flux run ${show[*]}" &&
    printed 7 7 9 && ! run_bare flux alloc -t 40s -N1 -o pmix.no-such true && grep "unknown option pmix.no-such" err
'
test_expect_success 'a shared window can be made after the owner has logged out' '
    succeeds -N1 -n2 "$mpi" logout && succeeds -N1 -n2 env "$mpi" logout
'

test_expect_success 'the rc files of docs/site.md do what it says' '
    write_examples site.md lua "" && for n in 1 2 3 4; do mkdir site$n && mv example$n.lua site$n || return 1; done &&
    in_site () { FLUX_SHELL_RC_PATH=$PWD/site$1:$FLUX_SHELL_RC_PATH "${@:2}"; } &&
    in_site 1 run -N2 sh -c "echo \${UCX_ERROR_SIGNALS:-none}" && printed none none &&
    in_site 1 run -N2 -o pmix.signals=runtime printenv UCX_ERROR_SIGNALS && grep SIGBUS out &&
    in_site 2 has_no_pmix -N2 && in_site 2 succeeds -N2 -o mpi=openmpi@5 "$client" barrier &&
    in_site 3 has_no_pmix -N2 && in_site 3 succeeds -N2 --setattr=system.project=pilot "$client" barrier &&
    for option in pmi=off pmi=pmix; do
        id=$(in_site 4 flux submit -t 40s -N2 -o $option sleep 40) && flux job wait-event -t 30 -p exec "$id" shell.start &&
        run_bare flux-pmix stacks "$id"; flux cancel "$id" && grep "pmix.tracing is off" out && ! grep -i nanosleep out || return 1
    done
'

# Each script of the guide runs in an instance of two nodes with eight cores and two GPUs.
test_expect_success OMPI5 'the batch scripts of docs/running.md work' '
    write_examples running.md sh "#!/bin/bash" &&
    mpicc "$top/examples/hello.c" -o app && cp "$top/t/src/pool.py" . &&
    echo "from mpi4py import MPI; print (\"size\", MPI.COMM_WORLD.size)" >app.py &&
    cat >big.toml <<-END &&
	resource = { noverify = true, config = [ { hosts = "a,b", cores = "0-7", gpus = "0-1" } ] }
	END
    PATH=$(dirname "$TEST_PYTHON"):$PATH limit=200 run_bare flux start --test-size=2 --test-hosts=a,b --config-path=big.toml sh -c "
        for n in 1 2 3 4 5; do flux job status \$(flux batch --output=job\$n.out --conf=resource.noverify=true example\$n.sh) || { cat job\$n.out; exit 1; }; done" &&
    grep "rank 15 of 16" job1.out && grep "rank 3 of 4" job2.out && grep "size 4" job3.out && grep -x "7 55" job3.out &&
    test "$(grep -c "rank 0 of 1" job4.out)" = 16 && grep -x "15 55" job5.out
'

test_done
