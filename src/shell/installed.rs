//! The other parts of the installation, given that this code is in `flux/shell/plugins/pmix.so`.

use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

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

/// `bin/flux-pmix`. Two prefixes are tried, as Debian has a multiarch directory within `lib`.
static COMMAND: LazyLock<Option<File>> = LazyLock::new(|| {
    let mut prefixes = flux_libdir()?.ancestors().skip(2).take(2);
    let mut as_path = File::options();
    as_path.read(true).custom_flags(libc::O_PATH);
    prefixes.find_map(|prefix| as_path.open(prefix.join("bin/flux-pmix")).ok())
});

/// Keeps the command that belongs to this plugin, as the package may be upgraded or removed under the job.
pub fn hold_command() {
    LazyLock::force(&COMMAND);
}

/// A path by which this process can run the command that it holds.
pub fn command() -> Result<PathBuf> {
    let command = COMMAND.as_ref().context("the plugin's installation has no bin/flux-pmix")?;
    Ok(format!("/proc/self/fd/{}", command.as_raw_fd()).into())
}
