# For a build outside conda-forge, which sets these itself: RHEL 8's glibc, and the oldest Rust that is supported.
c_stdlib: [sysroot]
c_stdlib_version: ["2.28"]
c_compiler: [gcc]
rust_compiler: [rust]
rust_compiler_version: ["1.91"]
