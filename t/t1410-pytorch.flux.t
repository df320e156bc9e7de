#!/bin/bash
# shellcheck disable=SC2016,SC2034

test_description='The scripts for PyTorch in docs/running.md, on separate hosts'

if [ -z "${TEST_IN_FLUX:-}" ] && unshare --net --pid --fork --mount-proc true 2>/dev/null; then
    TEST_IN_FLUX=hosts exec "$(dirname "$0")/hosts.sh" bash "$0" "$@"
fi

# shellcheck source=t/lib.sh
. "$(dirname "$0")/lib.sh"

[ "$TEST_IN_FLUX" != hosts ] || [ -z "${TEST_PYTORCH:-}" ] || test_set_prereq PYTORCH
export PATH=${TEST_PYTORCH:-}/bin:$PATH GLOO_SOCKET_IFNAME=eth0
unset MPI4PY_LIBMPI
limit=240
cp "$top"/t/src/train{,_lightning}.py .
write_examples running.md sh '#!/bin/bash'

# batch SCRIPT: its output is left in the file `out`.
batch () {
    timeout $limit flux job status "$(flux batch --output=out --conf=resource.noverify=true "$1")" || { cat out; false; }
}

test_expect_success PYTORCH 'torchrun' '
    batch example6.sh && grep -x "workers 4 6" out
'
test_expect_success PYTORCH 'Lightning starts its own workers, though mpi4py is installed' '
    batch example7.sh && grep -x "workers 4" out
'
test_expect_success PYTORCH 'Lightning takes the tasks of a job for its workers' '
    run_bare flux run -t ${limit}s -N2 --tasks-per-node=2 python train_lightning.py && grep -x "workers 4" out
'

test_done
