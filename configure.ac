AC_INIT([flux-pmix-rs], m4_esyscmd_s([sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml]))
AC_CONFIG_SRCDIR([src/lib.rs])

# Beside Flux if there is one, where its shell finds the plugin by itself.
AC_PREFIX_PROGRAM([flux])

# Flux under /usr keeps its initrc files in /etc.
AS_IF([test "$prefix" = /usr && test "$sysconfdir" = '${prefix}/etc'], [sysconfdir=/etc])

AC_ARG_VAR([CARGO], [Rust's build tool])
AC_PATH_PROG([CARGO], [cargo])
AS_IF([test -z "$CARGO"], [AC_MSG_ERROR([cargo was not found; see https://rustup.rs])])

AC_ARG_WITH([pmix],
  [AS_HELP_STRING([--with-pmix=DIR],
    [take libpmix from DIR for jobs with no Open MPI on PATH, and in a git checkout its headers])])
AS_CASE([$with_pmix],
  [''|yes], [with_pmix=],
  [/*], [AS_IF([test -e "$with_pmix/lib/libpmix.so.2" || test -e "$with_pmix/lib64/libpmix.so.2"], [],
           [AC_MSG_ERROR([$with_pmix has no lib/libpmix.so.2])])],
  [AC_MSG_ERROR([--with-pmix needs an absolute directory])])
AC_SUBST([with_pmix])

AC_ARG_ENABLE([vendored-pmix],
  [AS_HELP_STRING([--enable-vendored-pmix],
    [build and install a private OpenPMIx 5, for jobs with no Open MPI on PATH])])
AS_IF([test "$enable_vendored_pmix" = yes], [
  AS_IF([test -n "$with_pmix"], [AC_MSG_ERROR([give --with-pmix or --enable-vendored-pmix, not both])])
  for tool in automake libtoolize flex perl python3; do
    command -v $tool >/dev/null || AC_MSG_ERROR([building OpenPMIx needs $tool])
  done
  # OpenPMIx looks for lib and include below one directory, which Debian's layout does not have.
  for package in libevent hwloc; do
    pkg-config --exists $package || AC_MSG_ERROR([building OpenPMIx needs the headers of $package])
    mkdir -p vendored-deps/$package
    ln -sfn "$(pkg-config --variable=libdir $package)" vendored-deps/$package/lib
    ln -sfn "$(pkg-config --variable=includedir $package)" vendored-deps/$package/include
  done
  AC_SUBST([vendored], [yes])
], [test ! -d "$srcdir/crates/libpmix/bindings"], [
  AC_MSG_CHECKING([for PMIx's headers])
  AS_IF([test -n "$with_pmix" && test -e "$with_pmix/include/pmix_server.h"],
      [AC_MSG_RESULT([$with_pmix/include])],
    [pkg-config --atleast-version=4.2 pmix 2>/dev/null],
      [AC_MSG_RESULT([$(pkg-config --modversion pmix), from pkg-config])],
    [AC_MSG_ERROR([pkg-config finds no pmix 4.2 or later (on Debian: libpmix-dev); see also --enable-vendored-pmix])])
])

AC_CONFIG_FILES([Makefile])
AC_OUTPUT
