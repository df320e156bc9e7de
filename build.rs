//! Generates the bindings to PMIx and Flux. Neither library is linked: both are found at run time.

use std::env;
use std::error::Error;
use std::path::PathBuf;

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let includes = pmix_includes()?.into_iter().map(|dir| format!("-I{}", dir.display()));
    bindings()
        .header_contents("pmix_abi.h", "#include <pmix.h>\n#include <pmix_server.h>\n")
        .clang_args(includes)
        .allowlist_type("pmix_.*")
        .allowlist_var("PMIX_.*")
        .derive_default(true)
        .generate()?
        .write_to_file(out.join("pmix.rs"))?;
    bindings()
        .header("include/flux_abi.h")
        .allowlist_file("include/flux_abi.h")
        .generate()?
        .write_to_file(out.join("flux.rs"))?;

    println!("cargo::rerun-if-changed=include/flux_abi.h");
    // The shell unloads plugins, but libpmix's threads and our exit handler may still run our code.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    Ok(())
}

fn bindings() -> bindgen::Builder {
    bindgen::builder()
        .generate_cstr(true)
        .generate_comments(false)
        .layout_tests(false)
        .prepend_enum_name(false)
}

fn pmix_includes() -> Result<Vec<PathBuf>, Box<dyn Error>> {
    // From `configure --with-pmix`. Some installations come without headers.
    println!("cargo::rerun-if-env-changed=FLUX_PMIX_PREFIX");
    let configured = env::var_os("FLUX_PMIX_PREFIX").filter(|prefix| !prefix.is_empty());
    let configured = configured.map(|prefix| PathBuf::from(prefix).join("include"));
    if let Some(dir) = configured.filter(|dir| dir.join("pmix_server.h").exists()) {
        return Ok(vec![dir]);
    }
    let probe =
        pkg_config::Config::new().atleast_version("4.2").cargo_metadata(false).probe("pmix");
    let advice = "PMIx's headers, 4.2 or later, are needed (on Debian: libpmix-dev)";
    Ok(probe.map_err(|error| format!("{advice}: {error}"))?.include_paths)
}
