# For a build outside conda-forge, which sets these itself: RHEL 8's glibc.
c_stdlib: [sysroot]
c_stdlib_version: ["2.28"]
c_compiler: [gcc]
rust_compiler: [rust]
