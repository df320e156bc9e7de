//! The other parts of the installation, given that this code is in `flux/shell/plugins/pmix.so`.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// `PREFIX/lib/flux`, or the like.
fn flux_libdir() -> Option<&'static Path> {
    // SAFETY: all zeros is a valid Dl_info, and on success its name is the loader's C string, which
    // lasts, as this library is never unloaded.
    let own = unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(flux_libdir as *const _, &mut info) != 0)
            .then(|| CStr::from_ptr(info.dli_fname))?
    };
    Path::new(OsStr::from_bytes(own.to_bytes())).ancestors().nth(3)
}

pub fn client_plugin_dir() -> Option<PathBuf> {
    let dir = flux_libdir()?.join("upmi/plugins");
    dir.join("pmix.so").is_file().then_some(dir)
}

/// The path of `bin/flux-pmix`. Two prefixes are tried, as Debian has a multiarch directory within `lib`.
pub fn command() -> Result<PathBuf> {
    let prefixes = flux_libdir().into_iter().flat_map(|dir| dir.ancestors().skip(2).take(2));
    let found = prefixes.map(|prefix| prefix.join("bin/flux-pmix")).find(|path| path.is_file());
    found.context("the plugin's installation has no bin/flux-pmix")
}
