AC_INIT([flux-pmix], m4_esyscmd_s([sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml]))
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
    [take PMIx's headers from DIR, and its library for jobs with no Open MPI on PATH])])
AS_CASE([$with_pmix],
  [''|yes], [with_pmix=],
  [/*], [AS_IF([test -e "$with_pmix/lib/libpmix.so.2" || test -e "$with_pmix/lib64/libpmix.so.2"], [],
           [AC_MSG_ERROR([$with_pmix has no lib/libpmix.so.2])])],
  [AC_MSG_ERROR([--with-pmix needs an absolute directory])])
AC_SUBST([with_pmix])

AC_MSG_CHECKING([for PMIx's headers])
AS_IF([test -n "$with_pmix" && test -e "$with_pmix/include/pmix_server.h"],
    [AC_MSG_RESULT([$with_pmix/include])],
  [pkg-config --atleast-version=4.2 pmix 2>/dev/null],
    [AC_MSG_RESULT([$(pkg-config --modversion pmix), from pkg-config])],
  [AC_MSG_ERROR([pkg-config finds no pmix 4.2 or later (on Debian: libpmix-dev)])])

AC_CONFIG_FILES([Makefile])
AC_OUTPUT
