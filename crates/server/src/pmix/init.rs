//! `PMIx_server_init`, with the settings that libpmix takes as attributes and as variables.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::{env, fs};

use anyhow::Result;
use flux_pmix_core::job::{JobSpec, NodeSpec};
use flux_pmix_libpmix::sys::*;
use flux_pmix_libpmix::{is_outer_contact, with_variables};
use nix::unistd::gethostname;

use super::library::Library;
use super::port::tool_file_prefix;
use super::topology::Topology;
use super::values::infos::Infos;
use super::{components, keys, upcalls};

pub fn init(library: &Library, job: &JobSpec, topology: Option<&Topology>) -> Result<()> {
    let tmpdir = job.tmpdir.as_os_str().as_bytes();
    let mut infos = Infos::default();
    infos
        .string(PMIX_SERVER_NSPACE, keys::server_namespace(job))
        .rank(PMIX_SERVER_RANK, job.node.0)
        .string(PMIX_HOSTNAME, job.host())
        .string(PMIX_SERVER_TMPDIR, tmpdir)
        .string(PMIX_SYSTEM_TMPDIR, tmpdir)
        .flag(PMIX_SERVER_TOOL_SUPPORT, true)
        // See `Quirk::CrashesOnItsOwnHelp`.
        .flag(PMIX_IOF_LOCAL_OUTPUT, false);
    if let Some(topology) = topology {
        infos.topology(PMIX_TOPOLOGY2, topology.handle);
    }
    let mut module = upcalls::module();
    let start = library.api.PMIx_server_init;
    // SAFETY: the module has room for any version's slots, and libpmix copies it and the attributes.
    let start = || unsafe { start((&raw mut module).cast(), infos.as_mut_ptr(), infos.len()) };
    // libpmix opens the directory to everyone when it writes the files by which tools find it.
    let permissions = fs::metadata(&job.tmpdir)?.permissions();
    library.check("PMIx_server_init", with_server_settings(library, start)?)?;
    fs::set_permissions(&job.tmpdir, permissions)?;
    alias_for_tools(job);
    Ok(())
}

/// A tool looks for a file that bears the machine's name, which may not be the name of this node.
/// Without the alias, a tool has to be given the file.
fn alias_for_tools(job: &JobSpec) {
    let (ours, theirs) = (
        tool_file_prefix(job.host()),
        tool_file_prefix(&gethostname().unwrap_or_default().to_string_lossy()),
    );
    if ours == theirs {
        return;
    }
    for file in fs::read_dir(&job.tmpdir).into_iter().flatten().flatten() {
        if let Some(rest) = file.file_name().to_string_lossy().strip_prefix(&ours) {
            let _ = fs::hard_link(file.path(), job.tmpdir.join(format!("{theirs}{rest}")));
        }
    }
}

/// libpmix takes these settings only from the environment, where it also obeys an outer launcher.
fn with_server_settings<T>(library: &Library, start: impl FnOnce() -> T) -> Result<T> {
    let names = env::vars_os().map(|(name, _)| name);
    let outer = names.filter(|name| name.to_str().is_some_and(is_outer_contact));
    // Fences within the node must reach us too; see `Quirk::CompletesWithoutLostRank`.
    let local_fences = ("PMIX_MCA_pmix_server_fence_localonly_opt".into(), Some("0".into()));
    let ours = components::OF_SERVER
        .map(|(name, value)| (OsString::from(name), Some(OsString::from(value))));
    // SAFETY: the host has no other thread that reads the environment, and libpmix's new threads
    // only wait until a rank is admitted, which comes later.
    unsafe {
        library.start_with(outer.map(|name| (name, None)).chain(ours).chain([local_fences]), start)
    }
}

/// Runs `work`, which loads or starts libpmix. libpmix and hwloc take directories of plugins and files to
/// write from variables, `HOME` among them. Another user has chosen the environment of a guest's host, so
/// there `work` sees only the `FLUX_*` variables.
pub fn with_trusted_environment<T>(node: &NodeSpec, work: impl FnOnce() -> T) -> T {
    let names = env::vars_os().map(|(name, _)| name);
    let hidden = names.filter(|name| node.is_guest && !name.as_bytes().starts_with(b"FLUX_"));
    // SAFETY: as in `with_server_settings`.
    unsafe { with_variables(hidden.map(|name| (name, None)), work) }
}
