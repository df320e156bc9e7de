//! `PMIx_Spawn`.

use std::env;
use std::ffi::{CStr, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result};
use flux_pmix_core::job::{App, HostFile, Level, Mapping, Spawn, Variables};
use flux_pmix_core::notation::IdSet;
use flux_pmix_core::placement::hostfile;
use flux_pmix_core::requests::{Refusal, Reply, Request};
use flux_pmix_libpmix::fixed;
use flux_pmix_libpmix::sys::*;

use super::request::{check_required, is_among, submit, unsupported};
use crate::pmix::completion::{Completion, status_of};
use crate::pmix::guard::catch_panic;
use crate::pmix::inbox::log;
use crate::pmix::values::view::{self, View};

const DIRECTIVES: [&CStr; 11] = [
    PMIX_HOST,
    PMIX_HOSTFILE,
    PMIX_ADD_HOST,
    PMIX_ADD_HOSTFILE,
    PMIX_MAPBY,
    PMIX_PPR,
    PMIX_RANKBY,
    PMIX_BINDTO,
    PMIX_WDIR,
    PMIX_SET_ENVAR,
    PMIX_NOTIFY_COMPLETION,
];

/// Directives that are refused even if they are not marked as required. A child that ran anywhere else
/// would be of no use to the tool that asks for them.
const COLOCATION: [&CStr; 5] = [
    PMIX_COLOCATE_PROCS,
    PMIX_COLOCATE_NPERPROC,
    PMIX_COLOCATE_NPERNODE,
    PMIX_DEBUG_DAEMONS_PER_PROC,
    PMIX_DEBUG_DAEMONS_PER_NODE,
];

/// libpmix and Open MPI add these by themselves, and they ask for nothing that is not done anyway.
const ROUTINE_KEYS: [&CStr; 10] = [
    PMIX_PERSONALITY,
    PMIX_USERID,
    PMIX_GRPID,
    PMIX_PARENT_ID,
    PMIX_SPAWNED,
    PMIX_REQUESTOR_IS_CLIENT,
    PMIX_REQUESTOR_IS_TOOL,
    PMIX_FWD_STDOUT,
    PMIX_FWD_STDERR,
    PMIX_FWD_STDDIAG,
];

pub unsafe extern "C" fn spawn(
    proc: *const pmix_proc_t,
    infos: *const pmix_info_t,
    info_count: usize,
    apps: *const pmix_app_t,
    app_count: usize,
    callback: pmix_spawn_cbfunc_t,
    data: *mut c_void,
) -> pmix_status_t {
    catch_panic(SUCCESS, || {
        // SAFETY: these are libpmix's arguments, valid for this call.
        let (parent, of_job, apps) = unsafe {
            (view::client(proc), View::new(infos, info_count), view::slice(apps, app_count))
        };
        let done = Completion::shifted(callback, data, |callback, data, answer| {
            let name = if let Ok(Reply::Spawned(name)) = &answer {
                name.to_string()
            } else {
                String::new()
            };
            let mut name: [c_char; size_of::<pmix_nspace_t>()] = fixed(name.as_bytes());
            // SAFETY: the callback is this upcall's, which returns success. It copies the name.
            unsafe { callback(status_of(&answer), name.as_mut_ptr(), data) }
        });
        submit(parent, done, || {
            // A tool has no job for a child to belong to.
            let parent = parent.rank()?;
            // SAFETY: each app is libpmix's own, valid for this call.
            let of_apps = apps.iter().map(|app| unsafe { View::new(app.info, app.ninfo) });
            for directives in of_apps.chain([of_job]) {
                check_required("PMIx_Spawn", directives, &DIRECTIVES)?;
                refuse_colocation(directives)?;
            }
            let mut spawn =
                Spawn { parent, apps: Vec::new(), host_files: Vec::new(), ignored: Vec::new() };
            // SAFETY: as above.
            let read = apps.iter().try_for_each(|app| unsafe { add_app(&mut spawn, app, of_job) });
            read.map(|()| Request::Spawn(spawn)).map_err(|error| {
                let rank = parent.rank;
                log(Level::Error, format!("cannot start what rank {rank} spawned: {error:#}"));
                Refusal::BadParameter
            })
        })
    })
}

fn refuse_colocation(directives: View) -> Result<(), Refusal> {
    let Some(key) = COLOCATION.into_iter().find(|key| directives.has(key)) else { return Ok(()) };
    unsupported(format!(
        "refused PMIx_Spawn: co-location ({}) is not supported; name the hosts with PMIX_HOST",
        key.to_string_lossy()
    ))
}

/// # Safety
/// libpmix made `app`.
unsafe fn add_app(spawn: &mut Spawn, app: &pmix_app_t, of_job: View) -> Result<()> {
    // SAFETY: the caller's promise.
    let (command, mut argv, mut variables, cwd, of_app) = unsafe {
        (
            view::c_string(app.cmd),
            view::c_strings(app.argv),
            view::c_strings(app.env),
            view::c_string(app.cwd),
            View::new(app.info, app.ninfo),
        )
    };
    if let Some(command) = command {
        argv.splice(..argv.len().min(1), [command]);
    }
    let argv = argv.into_iter().map(text).collect::<Result<Vec<_>>>()?;
    let first = spawn.apps.last().and_then(|app| app.ranks.last()).map_or(0, |last| last + 1);
    let count =
        u32::try_from(app.maxprocs).ok().filter(|&count| count > 0 && count <= IdSet::MAX - first);
    let (Some(count), false) = (count, argv.is_empty()) else {
        anyhow::bail!("it asks for {} processes of {argv:?}", app.maxprocs)
    };

    let hint = |key| of_app.c_string(key).or_else(|| of_job.c_string(key));
    variables.retain(|entry| entry.to_str().is_ok() || !is_inherited(entry));
    let mut environment = Variables::new();
    for entry in variables {
        environment
            .extend(text(entry)?.split_once('=').map(|(name, value)| (name.into(), value.into())));
    }
    for (_, info) in of_job.each().chain(of_app.each()) {
        if let Some((name, value)) = info.variable(PMIX_SET_ENVAR) {
            environment.insert(text(name)?, text(value)?);
        }
    }
    let mapping = read_hints(spawn, of_app, of_job)?;
    spawn.apps.push(App {
        ranks: IdSet::span(first, count),
        argv,
        cwd: text(hint(PMIX_WDIR).or(cwd).unwrap_or_default())?,
        variables: environment,
        mapping,
        pset: None,
    });
    Ok(())
}

/// Reads where a program's ranks are to run. Its own hint overrides that of the whole spawn.
fn read_hints(spawn: &mut Spawn, of_app: View, of_job: View) -> Result<Mapping> {
    let hint = |key| of_app.c_string(key).or_else(|| of_job.c_string(key)).map(text).transpose();
    let (mut mapping, program) = (Mapping::default(), spawn.apps.len());
    for (key, list) in [(PMIX_HOST, &mut mapping.hosts), (PMIX_ADD_HOST, &mut mapping.added_hosts)]
    {
        *list = hostfile::read_list(&hint(key)?.unwrap_or_default(), None)?;
    }
    for (key, adds) in [(PMIX_HOSTFILE, false), (PMIX_ADD_HOSTFILE, true)] {
        spawn.host_files.extend(hint(key)?.map(|path| HostFile { program, path, adds }));
    }
    type Reader = fn(&mut Mapping, &str) -> Result<()>;
    let readers: [(_, _, Reader); 4] = [
        ("ppr", PMIX_PPR, Mapping::read_map_by),
        ("map_by", PMIX_MAPBY, Mapping::read_map_by),
        ("rank_by", PMIX_RANKBY, Mapping::read_rank_by),
        ("bind_to", PMIX_BINDTO, Mapping::read_bind_to),
    ];
    for (name, key, read) in readers {
        let Some(value) = hint(key)? else { continue };
        read(&mut mapping, &value).with_context(|| format!("{name}={value}"))?;
    }
    spawn.ignored.extend(mapping.keep_to_spawn_hints().into_iter().map(str::to_owned));
    let is_known = |key: &str| is_among(key, &DIRECTIVES) || is_among(key, &ROUTINE_KEYS);
    let keys = of_app.each().chain(of_job.each()).map(|(key, _)| key);
    spawn.ignored.extend(keys.filter(|key| !key.is_empty() && !is_known(key)));
    Ok(mapping)
}

/// Fails unless the bytes are UTF-8, as a jobspec is JSON, which cannot hold others.
fn text(bytes: &CStr) -> Result<String> {
    Ok(bytes.to_str().ok().with_context(|| format!("{bytes:?} is not UTF-8"))?.to_owned())
}

/// Whether a `NAME=VALUE` is one of this process's own, which a child gets without being told.
fn is_inherited(entry: &CStr) -> bool {
    let mut parts = entry.to_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
    parts.next().and_then(env::var_os).as_deref() == parts.next()
}
