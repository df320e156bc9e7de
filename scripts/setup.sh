# shellcheck shell=bash
# Shared by the scripts here: installs what is missing, builds, and sets the environment up.

top=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
deps=${FLUX_PMIX_DEPS:-$top/.deps}
stage=$top/target/stage

say () { printf '%s: %s\n' "${0##*/}" "$*" >&2; }
die () { say "$@"; exit 1; }

# need_packages DEBIAN_PACKAGE...
need_packages () {
    local package missing=() as_root=()
    if ! command -v dpkg-query >/dev/null; then
        say "this is not Debian, so make sure that you have what it calls: $*"
        return
    fi
    for package; do
        dpkg-query -W -f '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' ||
            missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    say "installing ${missing[*]}"
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

conda_client () { type -P micromamba || type -P mamba || type -P conda || true; }

# conda_prefix NAME PACKAGE...: makes $deps/NAME from conda-forge. Fails with no conda client.
conda_prefix () {
    local prefix=$deps/$1 client
    shift
    [ ! -e "$prefix/.complete" ] || return 0
    client=$(conda_client)
    [ -n "$client" ] || return 1
    say "installing $* from conda-forge into $prefix"
    rm -rf "$prefix"
    mkdir -p "$deps"
    "$client" create -q -y -p "$prefix" --override-channels -c conda-forge "$@" >/dev/null ||
        die "$client could not install $*"
    touch "$prefix/.complete"
}

# flux_is_at_least VERSION
flux_is_at_least () { { echo "$1" && flux version | awk '/^commands/ { print $2 }'; } | sort -CV; }

open_mpi_major () { ompi_info --version 2>/dev/null | sed -n 's/^Open MPI v\([0-9]*\).*/\1/p'; }

# Puts an Open MPI on PATH, version 5 or later if it can be had.
need_open_mpi () {
    local major
    major=$(open_mpi_major || true)
    export OMPI_CC=${OMPI_CC:-gcc}
    if [ "${major:-0}" -ge 5 ]; then
        return
    elif conda_prefix openmpi 'openmpi=5'; then
        export PATH=$deps/openmpi/bin:$PATH
    else
        need_packages openmpi-bin libopenmpi-dev
        [ "$(open_mpi_major)" -ge 5 ] ||
            say "with no conda client, this uses the distribution's Open MPI 4:" \
                "Open MPI 5, MPI Sessions, fault tolerance and newer libpmix are left out"
    fi
}

# Installs the project into $stage as a user would, and has Flux and PATH find it there.
build_and_stage () {
    command -v cargo >/dev/null || die "cargo was not found; install Rust from https://rustup.rs"
    need_packages autoconf gcc libc6-dev libclang-dev libpmix-dev make pkg-config
    mkdir -p "$top/target/make"
    "$top/autogen.sh"
    (cd "$top/target/make" && "$top/configure" --quiet --prefix="$stage" && make -s all install)
    export PATH=$stage/bin:$PATH FLUX_SHELL_RC_PATH=$stage/etc/flux/shell/lua.d
}

# Has MPI use shared memory and loopback only, and share the CPUs.
keep_mpi_local () {
    local shared_memory=sm
    [ "$(open_mpi_major)" -ge 5 ] || shared_memory=vader
    export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,$shared_memory,tcp OMPI_MCA_btl_tcp_if_include=lo
    export OMPI_MCA_osc=^ucx OMPI_MCA_coll=^ucc,hcoll OMPI_MCA_mpi_yield_when_idle=1
    # The TCP transport of Open MPI 6 refuses another node at an address of this one. UCX does not.
    if [ "$(open_mpi_major)" -ge 6 ]; then
        export OMPI_MCA_pml=ucx OMPI_MCA_pml_ucx_{tls,devices}=any UCX_TLS=self,sm,tcp UCX_NET_DEVICES=lo
    fi
}

# Builds the programs of t/src against the Open MPI on PATH, into $TEST_BUILD.
build_test_programs () {
    TEST_BUILD=${test_builds:-$top/target/t}/$(realpath "$(command -v mpicc)" | cksum | cut -d' ' -f1)
    mkdir -p "$TEST_BUILD"
    make -s -j2 -C "$TEST_BUILD" -f "$top/t/src/Makefile"
    TEST_LIBPMIX=$(ldd "$TEST_BUILD/client" | awk '/libpmix/ { print $3 }')
    export TEST_BUILD TEST_LIBPMIX TEST_STAGE=$stage
}

# Lists in $TEST_LIBRARIES the libpmix of each series that can be had here, separated by colons.
need_libraries () {
    TEST_LIBRARIES=$(realpath "$(pkg-config --variable=libdir pmix)/libpmix.so")
    [ "$(realpath "$TEST_LIBPMIX")" = "$TEST_LIBRARIES" ] || TEST_LIBRARIES+=:$TEST_LIBPMIX
    if conda_prefix pmix6 'libpmix=6.1'; then
        TEST_LIBRARIES+=:$deps/pmix6/lib/libpmix.so.2
    fi
    export TEST_LIBRARIES
}

# Installs mpi4py, and unpacks its source for its tests. $TEST_PYTHON then runs it on our Open MPI.
need_mpi4py () {
    local home=$deps/mpi4py version=4.1.2
    if [ ! -e "$home/.complete" ]; then
        say "installing mpi4py $version from PyPI into $home"
        need_packages python3-dev python3-venv
        rm -rf "$home"
        python3 -m venv "$home"
        "$home/bin/pip" -q --disable-pip-version-check install "mpi4py==$version" numpy
        "$home/bin/pip" -q --disable-pip-version-check download --no-deps --no-binary mpi4py \
            --dest "$home" "mpi4py==$version"
        tar -C "$home" --strip-components=1 -xf "$home/mpi4py-$version.tar.gz" "mpi4py-$version/test"
        touch "$home/.complete"
    fi
    MPI4PY_LIBMPI=$(ldd "$TEST_BUILD/mpi" | awk '/libmpi\.so/ { print $3 }')
    export MPI4PY_LIBMPI TEST_PYTHON=$home/bin/python
}

# Installs Intel MPI, which exists for x86-64 alone, and sets $TEST_INTEL_MPI to its directory.
need_intel_mpi () {
    local home=$deps/intel-mpi
    [ "$(uname -m)" = x86_64 ] || return 0
    if [ ! -e "$home/.complete" ]; then
        say "installing Intel MPI from PyPI into $home"
        need_packages python3-venv
        rm -rf "$home"
        python3 -m venv "$home"
        "$home/bin/pip" -q --disable-pip-version-check install 'impi-devel==2021.*'
        touch "$home/.complete"
    fi
    export TEST_INTEL_MPI=$home
}

# Installs what users run beside Open MPI 5, if there is a conda client, and names each prefix: Open MPI 4
# with a PMIx 3 of its own, an MPICH that knows of PMIx's variables, and PyTorch with Lightning and mpi4py.
need_other_frameworks () {
    conda_prefix openmpi4 'openmpi=4.1.6' || return 0
    conda_prefix mpich 'mpich=4.3'
    conda_prefix pytorch pytorch-cpu lightning mpi4py 'openmpi=5' 'python=3.12'
    export TEST_OPEN_MPI_4=$deps/openmpi4 TEST_MPICH=$deps/mpich TEST_PYTORCH=$deps/pytorch
}
