//! Generates the bindings to Flux for both plugins. Whatever loads them supplies the symbols.
//! What the command calls too is also made a table, `FluxCore`, to be filled at run time.

use std::env;
use std::error::Error;
use std::path::{Path, PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    let package = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?);
    // A release's tarball brings the bindings, so that it builds without libclang.
    let mut bindings = package.join("bindings");
    if !bindings.exists() {
        bindings = env::var("OUT_DIR")?.into();
        generate(&package.join("../../include/flux_abi.h"), &bindings)?;
    }
    println!("cargo::rustc-env=BINDINGS={}", bindings.display());
    Ok(())
}

fn generate(header: &Path, out: &Path) -> Result<(), Box<dyn Error>> {
    let builder = bindgen::builder()
        .header(header.to_string_lossy())
        .generate_comments(false)
        .layout_tests(false);
    builder
        .clone()
        .allowlist_file(".*/flux_abi.h")
        .generate()?
        .write_to_file(out.join("flux.rs"))?;
    builder
        .allowlist_function("flux_(open|get_rank|send|recv|(attr|request_encode|response_decode|respond|rpc|msg|future|job).*)")
        .allowlist_recursively(false)
        .dynamic_library_name("FluxCore")
        .dynamic_link_require_all(true)
        .wrap_unsafe_ops(true)
        .generate()?
        .write_to_file(out.join("flux_core.rs"))?;

    println!("cargo::rerun-if-changed={}", header.display());
    Ok(())
}
