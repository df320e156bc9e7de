//! A job in another user's instance, such as a system instance.
//!
//! The instance's owner controls the brokers. So all that they send may be forged, and so may the
//! shell's own environment. None of that may choose a program, a library or a file to write, unless the
//! job's owner has signed it. docs/security.md lists what each source can still decide.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use flux_pmix_flux::api::security::Security;
use nix::sys::signal::kill;
use nix::unistd::{getppid, getuid};
use serde_json::Value;

/// `info` is what the shell says of its job. The instance's owner in there comes from the broker, and
/// may be forged. So the parent is checked too: a guest's shell is a child of flux-imp, which runs as
/// root, so that we may not signal it.
pub fn is_guest(info: &Value) -> bool {
    let has_other_owner =
        info["instance_owner"].as_u64().is_some_and(|owner| owner != u64::from(getuid().as_raw()));
    // The id of a parent in another PID namespace is 0.
    let has_own_parent = getppid().as_raw() > 0 && kill(getppid(), None).is_ok();
    has_other_owner || !has_own_parent
}

pub fn sign(payload: &[u8]) -> Result<String> {
    Security::open()?.sign(payload)
}

/// Succeeds only if the job's owner has signed exactly this payload.
pub fn verify(payload: &[u8], signature: &str) -> Result<()> {
    ensure!(!signature.is_empty(), "it has no signature");
    let (user, signed) = Security::open()?.verify(signature)?;
    ensure!(user == i64::from(getuid().as_raw()), "user {user} has signed it");
    ensure!(signed == payload, "its signature is that of another request");
    Ok(())
}

/// The real path of a directory, unless another user could put something else in its place. Flux makes
/// a job's directory wherever the broker says.
pub fn private_directory(path: &Path) -> Option<PathBuf> {
    const WRITABLE_BY_OTHERS: u32 = 0o022;
    let path = path.canonicalize().ok()?;
    let is_safe = |dir: &Path| {
        dir.symlink_metadata().is_ok_and(|data| {
            let keeps_entries = data.mode() & libc::S_ISVTX != 0 && dir != path;
            [0, getuid().as_raw()].contains(&data.uid())
                && data.is_dir()
                && (data.mode() & WRITABLE_BY_OTHERS == 0 || keeps_entries)
        })
    };
    // From the root down, as each safe directory fixes what the next name leads to.
    let is_private = path.ancestors().collect::<Vec<_>>().into_iter().rev().all(is_safe);
    is_private.then_some(path)
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn a_directory_is_private_unless_others_can_replace_it() {
        let parent = tempfile::tempdir_in("/tmp").unwrap();
        let dir = parent.path().join("job");
        fs::create_dir(&dir).unwrap();
        fs::set_permissions(&dir, Permissions::from_mode(0o700)).unwrap();
        for (mode, is_private) in [(0o755, true), (0o777, false), (0o1777, true)] {
            fs::set_permissions(parent.path(), Permissions::from_mode(mode)).unwrap();
            assert_eq!(private_directory(&dir).is_some(), is_private, "{mode:o}");
        }
    }
}
