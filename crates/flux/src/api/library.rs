//! The functions of libflux-core that the shell and the command share. They are looked up by name, as
//! the command has to run where there is no Flux.

use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use flux_pmix_libpmix::{Handle, locate};

use super::sys::FluxCore;

static FLUX_CORE: OnceLock<FluxCore> = OnceLock::new();

/// For the plugin: finds the functions in the shell's process, which links libflux-core.
pub fn find_in_process() -> Result<()> {
    find_in(Handle::this())
}

/// For the command: the library of the `flux` on PATH.
pub fn load() -> Result<()> {
    let variables = locate::own_variables();
    let command = locate::executable("flux", Path::new("."), &variables)
        .context("there is no flux on PATH")?;
    let path = locate::linked_by(&command, "libflux-core.so", &variables)
        .unwrap_or("libflux-core.so.2".into());
    // SAFETY: this runs the initializers of Flux's own library. Its connectors need its symbols.
    find_in(unsafe { Handle::open(Some(&path), libc::RTLD_NOW | libc::RTLD_GLOBAL) }?)
}

fn find_in(library: Handle) -> Result<()> {
    // SAFETY: the types are those of include/flux_abi.h, which a test holds to Flux's own headers.
    let functions =
        unsafe { FluxCore::from_library(library) }.context("libflux-core is too old")?;
    FLUX_CORE.get_or_init(|| functions);
    Ok(())
}

#[expect(
    clippy::expect_used,
    reason = "a Shell or a Broker is made only once they have been found"
)]
pub fn flux() -> &'static FluxCore {
    FLUX_CORE.get().expect("libflux-core has not been loaded")
}
