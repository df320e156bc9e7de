//! Generates the bindings to Flux for both plugins. Whatever loads them supplies the symbols.

use std::env;
use std::error::Error;
use std::path::{Path, PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    let package = env::var("CARGO_MANIFEST_DIR")?;
    let mut headers = Path::new(&package).ancestors().map(|dir| dir.join("include/flux_abi.h"));
    let header = headers.find(|header| header.exists()).ok_or("include/flux_abi.h is missing")?;
    bindgen::builder()
        .header(header.to_string_lossy())
        .allowlist_file(".*/flux_abi.h")
        .generate_comments(false)
        .layout_tests(false)
        .generate()?
        .write_to_file(PathBuf::from(env::var("OUT_DIR")?).join("flux.rs"))?;

    println!("cargo::rerun-if-changed={}", header.display());
    // Flux unloads plugins, but libpmix's threads and our exit handler may still run our code.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    Ok(())
}
