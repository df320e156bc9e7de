//! Generates PMIx's types and constants. The library is not linked, but found at run time.

use std::env;
use std::error::Error;
use std::path::{Path, PathBuf};

fn main() -> Result<(), Box<dyn Error>> {
    // A release's tarball brings the bindings, so that it builds without libclang and PMIx's headers.
    let mut bindings = Path::new(&env::var("CARGO_MANIFEST_DIR")?).join("bindings");
    if !bindings.exists() {
        bindings = env::var("OUT_DIR")?.into();
        generate(&bindings)?;
    }
    println!("cargo::rustc-env=BINDINGS={}", bindings.display());
    Ok(())
}

fn generate(out: &Path) -> Result<(), Box<dyn Error>> {
    let includes = pmix_includes()?.into_iter().map(|dir| format!("-I{}", dir.display()));
    bindgen::builder()
        .header_contents("pmix_abi.h", "#include <pmix.h>\n#include <pmix_server.h>\n")
        .clang_args(includes)
        .allowlist_type("pmix_.*")
        .allowlist_var("PMIX_.*")
        .derive_default(true)
        .generate_cstr(true)
        .generate_comments(false)
        .layout_tests(false)
        .prepend_enum_name(false)
        .generate()?
        .write_to_file(out.join("pmix.rs"))?;
    Ok(())
}

fn pmix_includes() -> Result<Vec<PathBuf>, Box<dyn Error>> {
    if let Some(vendored) = env::var_os("DEP_PMIX_ROOT") {
        return Ok(vec![PathBuf::from(vendored).join("include")]);
    }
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
