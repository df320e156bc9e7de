# shellcheck shell=bash disable=SC2154
# What scripts/check-packages asks of an installation. $hello is the demo's program.

# runs_main_job LIBDIR [SYSCONFDIR]: without the latter, the environment leads Flux to the initrc.
runs_main_job () {
    local said
    mkdir -p jobtmp
    said=$(FLUX_JOB_TMPDIR=$PWD/jobtmp timeout 60 "$TEST_BUILD/fake_shell" \
        "$1/flux/shell/plugins/pmix.so" 2 "$TEST_BUILD/mpi" layout 2>/dev/null)
    [ "$said" = "2 2" ] || die "the plugin in $1 gave: $said"
    command -v flux >/dev/null || { say "there is no flux on PATH, so the initrc is SKIPPED"; return; }
    said=$(timeout 120 env ${2:+"FLUX_SHELL_RC_PATH=$2/flux/shell/lua.d"} flux start --test-size=4 \
        flux run -N4 --tasks-per-node=2 "$hello")
    [ "$(grep -c ' of 8 ' <<<"$said")" = 8 ] || die "under Flux, $1 gave: $said"
}

# runs_by_module PREFIX: the module file sets what `flux-pmix env` does, and that is enough.
runs_by_module () (
    paths () { printenv PATH FLUX_SHELL_RC_PATH FLUX_PMI_CLIENT_SEARCHPATH FLUX_EXEC_PATH_PREPEND; }
    wanted=$(eval "$("$1/bin/flux-pmix" env)" && paths)
    eval "$(MODULEPATH=$1/share/modulefiles modulecmd bash load flux-pmix-rs)"
    [ "$(paths)" = "$wanted" ] || die "the module file gave: $(paths)"
    runs_main_job "$1/lib"
)

# runs_on_glibc PREFIX DIRECTORY: that glibc has all that the binaries ask for, and runs the command.
runs_on_glibc () {
    local loader=("$2/ld-linux-x86-64.so.2" --inhibit-cache --library-path "$2:$deps/oldest/lib") file
    for file in "$1/bin/flux-pmix" "$1"/lib/flux/*/plugins/pmix.so; do
        LD_TRACE_LOADED_OBJECTS=1 LD_WARN=1 LD_BIND_NOW=1 "${loader[@]}" "$file" >said 2>&1
        grep -qF "$2/libc.so.6" said || die "$file was given another glibc: $(cat said)"
        # The plugins get the functions of flux_abi.h from the process that loads them.
        ! grep -E 'not found|undefined symbol' said | grep -vwFf <(grep -oP '\w+(?= \()' "$top/include/flux_abi.h" | sed 's/^/symbol: /') ||
            die "$file needs a newer glibc"
    done
    "${loader[@]}" "$1/bin/flux-pmix" --version >/dev/null
}

# The private library serves a job that leads to no other, by its program or its PATH, Sessions included.
serves_sessions () {
    local job=(sessions 1)
    [ "$(open_mpi_major)" -ge 5 ] || job=(layout)
    printf '#!/bin/sh\nexec "%s" "$@"\n' "$TEST_BUILD/mpi" >wrapper && chmod +x wrapper
    timeout 60 env PATH=/usr/local/no-mpi "$1/bin/flux-pmix" run -N2 -o verbose ./wrapper "${job[@]}" >said 2>&1 ||
        die "the vendored library failed: $(cat said)"
    grep -q "OpenPMIx 5.* from $1/lib/flux-pmix/" said || die "another library served: $(cat said)"
}

advises_on_plugin () {
    [ "$(timeout 60 "$1/bin/flux-pmix" run -N2 "$TEST_BUILD/mpi" layout)" = "1 1" ] || die "$1 cannot run a job"
    "$1/bin/flux-pmix" doctor >said || true
    grep -qE "make install|finds a plugin" said || die "the doctor said: $(cat said)"
}

# try_system_package deb|rpm FILE: in a private view of the system, so that nothing stays installed.
try_system_package () {
    [ "$(id -u)" = 0 ] || { say "installing the $1 takes root, and is SKIPPED"; return; }
    # shellcheck disable=SC2016
    unshare --mount bash -euo pipefail -c '. "$0/scripts/setup.sh" && . "$0/scripts/installations.sh" && in_private_system "$@"' \
        "$top" "$@"
}

in_private_system () {
    local dir
    for dir in usr etc var; do
        mkdir -p "overlay-$1/$dir/"{upper,work}
        mount -t overlay overlay -o "lowerdir=/$dir,upperdir=overlay-$1/$dir/upper,workdir=overlay-$1/$dir/work" "/$dir"
    done
    "try_$1" "$2"
    [ -z "$(find /etc/flux /usr/{bin,lib,lib64,libexec}/flux* ! -type d -name '*pmix*' 2>/dev/null)" ] || die "the $1 has left files"
}

# harms_no_job UPGRADE REMOVAL: a job that waits through these two commands then starts MPI, and reports its hang.
harms_no_job () {
    local launcher=(flux-pmix run) job
    ! command -v flux >/dev/null || launcher=(env FLUX_SHELL_RC_PATH=/etc/flux/shell/lua.d flux start flux run)
    rm -f ready go && mkfifo ready
    # shellcheck disable=SC2016
    timeout 120 "${launcher[@]}" -n2 -o pmix.stall-warning=500ms -o pmix.on-deadlock=end sh -c \
        'test $PMIX_RANK = 1 || echo >ready; until test -e go; do sleep 0.05; done; exec "$@"' - "$TEST_BUILD/mpi" halo 2>said &
    job=$!
    timeout 60 cat ready >/dev/null
    eval "$1" >/dev/null && eval "$2" >/dev/null && touch go
    wait $job || true
    grep -qE 'halo.c:[0-9]+ in await_halo' said || die "after an upgrade and a removal, the job said: $(cat said)"
}

# In these two, an empty package with the C plugin's name and path stands for that.
try_deb () {
    mkdir -p other/{DEBIAN,usr/lib/flux/shell/plugins} && touch other/usr/lib/flux/shell/plugins/pmix.so
    printf '%s\n' 'Package: flux-pmix' 'Version: 0.7.0' 'Architecture: all' 'Maintainer: none' 'Description: none' >other/DEBIAN/control
    dpkg-deb --build other other.deb >/dev/null && dpkg -i other.deb >/dev/null
    dpkg -i "$1" >/dev/null
    ! dpkg-query -W -f '${Status}' flux-pmix 2>/dev/null | grep -q 'ok installed' || die "the deb has not replaced flux-pmix"
    runs_main_job /usr/lib /etc
    harms_no_job "dpkg -i $1" "dpkg -r flux-pmix-rs"
}

try_rpm () {
    # This machine's libraries and its Flux are no RPMs, so a package that provides them stands for those.
    local rpm="rpm --dbpath $PWD/rpmdb" name
    for name in system flux-pmix; do
        {
            printf '%s\n' "Name: $name" 'Version: 0.7.0' 'Release: 1' 'Summary: none' 'License: none' 'BuildArch: noarch'
            [ $name != system ] || rpm -qp --requires "$1" | sed '/^rpmlib\|^config/d; s/>=/=/; s/^/Provides: /'
            printf '%s\n' %description none %files
        } >other.spec
        rpmbuild --quiet -bb --define "_topdir $PWD/other-rpms" other.spec
    done
    $rpm -i other-rpms/RPMS/noarch/*.rpm 2>/dev/null
    $rpm -i "$1" 2>said && die "the rpm was installed beside flux-pmix"
    grep -q 'flux-pmix conflicts with' said || die "beside flux-pmix, rpm said: $(cat said)"
    $rpm -e flux-pmix && $rpm -i "$1" 2>/dev/null
    runs_main_job "$(rpm --eval '%{_libdir}')" /etc
    harms_no_job "$rpm -U --replacepkgs $1" "$rpm -e flux-pmix-rs"
}
