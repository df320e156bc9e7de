//! `PMIx_Fence`, `PMIx_Connect`, `PMIx_Disconnect` and `PMIx_Group_construct`.

use std::ffi::{CStr, c_char, c_void};

use bytes::Bytes;
use flux_pmix_core::exchange::{Collective, Kind};
use flux_pmix_core::job::Level;
use flux_pmix_core::requests::{Answer, Client, Refusal, Reply, Request};
use flux_pmix_libpmix::sys::*;
use flux_pmix_libpmix::{serves_groups, version_text};

use super::group_info;
use super::request::{check_required, submit, unsupported};
use crate::pmix::completion::{Completion, status_of};
use crate::pmix::guard::catch_panic;
use crate::pmix::inbox::{Upcall, log, post};
use crate::pmix::library::Library;
use crate::pmix::sockets::{self, FenceWithHost};
use crate::pmix::values::infos::Infos;
use crate::pmix::values::view::{self, View};

const COLLECTIVE_DIRECTIVES: [&CStr; 4] =
    [PMIX_TIMEOUT, PMIX_COLLECT_DATA, PMIX_EMBED_BARRIER, PMIX_GROUP_ASSIGN_CONTEXT_ID];

pub unsafe extern "C" fn fence(
    procs: *const pmix_proc_t,
    proc_count: usize,
    infos: *const pmix_info_t,
    info_count: usize,
    bytes: *mut c_char,
    length: usize,
    callback: pmix_modex_cbfunc_t,
    callback_data: *mut c_void,
) -> pmix_status_t {
    catch_panic(SUCCESS, || {
        // SAFETY: these are libpmix's arguments, valid for this call, and we return success. The bytes
        // come from malloc and are the host's to free.
        let (procs, infos, data, done) = unsafe {
            let data = Bytes::copy_from_slice(view::slice(bytes.cast::<u8>(), length));
            libc::free(bytes.cast());
            let done = Completion::modex(callback, callback_data);
            (view::slice(procs, proc_count), View::new(infos, info_count), data, done)
        };
        let members = view::members(procs);
        let with_host = members.clone().map(FenceWithHost::new);
        let done = done.wrapped(move |answer, done| {
            let answer = expanded(answer);
            if let (Ok(fence), Err(refusal)) = (&with_host, &answer)
                && !fence.fail(status_of(&answer))
            {
                let cause = format!(
                    "a fence has failed ({refusal:?}), and libpmix would tell only one rank"
                );
                return end_job_instead(done, &cause);
            }
            done.answer(answer)
        });
        submit_collective(done, callback_data, infos, || {
            check_required("PMIx_Fence", infos, &COLLECTIVE_DIRECTIVES)?;
            let what = Collective { kind: Kind::Fence, members: members? };
            // Direct modex brings the data of several jobs instead; see `Quirk::MisfilesDataOfSeveralJobs`.
            let data = if what.members.jobs().count() == 1 { data } else { Bytes::new() };
            Ok((what, data))
        })
    })
}

fn expanded(answer: Answer) -> Answer {
    let Ok(Reply::Gathered { data, .. }) = answer else { return answer };
    data.expand().map(Reply::Data).map_err(|error| {
        // The other nodes take their data for delivered, so no later fence would bring it.
        post(Upcall::Broken(format!("cannot read the data of a fence: {error:#}")));
        Refusal::Unreachable
    })
}

/// Ends the job in place of answering a collective. This is for answers that are unsafe while the hook on
/// libpmix's sockets does not observe.
fn end_job_instead(done: Completion, cause: &str) {
    done.withhold();
    post(Upcall::Broken(format!("{cause}, as we cannot follow what ranks ask of it")));
}

/// Like [`submit`], but tells when libpmix has let the collective go ahead without a member.
fn submit_collective(
    done: Completion,
    tracker: *mut c_void,
    infos: View,
    read: impl FnOnce() -> Result<(Collective, Bytes), Refusal>,
) -> pmix_status_t {
    if !sockets::take_over_time_out(tracker)
        && !sockets::is_observing()
        && infos.timeout().is_some()
    {
        end_job_instead(
            done,
            "a collective has a PMIX_TIMEOUT, at which libpmix would answer it twice",
        );
        return SUCCESS;
    }
    let partial = infos.number(PMIX_LOCAL_COLLECTIVE_STATUS).is_some_and(|status| status != 0);
    let lacks_member = !sockets::is_observing() && (partial || sockets::some_rank_is_lost());
    submit(Client::Server, done, || {
        let (what, data) = read()?;
        Ok(Request::Collective { what, data, timeout: infos.timeout(), lacks_member })
    })
}

/// Connects, or else disconnects. Both are barriers here, and direct modex brings the addresses.
pub unsafe extern "C" fn connect<const CONNECT: bool>(
    procs: *const pmix_proc_t,
    proc_count: usize,
    infos: *const pmix_info_t,
    info_count: usize,
    callback: pmix_op_cbfunc_t,
    data: *mut c_void,
) -> pmix_status_t {
    catch_panic(SUCCESS, || {
        // SAFETY: these are libpmix's arguments, valid for this call, and we return success.
        let (procs, infos, done) = unsafe {
            let done = Completion::status(callback, data);
            (view::slice(procs, proc_count), View::new(infos, info_count), done)
        };
        submit_collective(done, data, infos, || {
            barrier(if CONNECT { Kind::Connect } else { Kind::Disconnect }, procs, infos)
        })
    })
}

fn barrier(kind: Kind, procs: &[pmix_proc_t], infos: View) -> Result<(Collective, Bytes), Refusal> {
    check_required(&kind.to_string(), infos, &COLLECTIVE_DIRECTIVES)?;
    let what = Collective { kind, members: view::members(procs)? };
    Ok((what, Bytes::new()))
}

pub unsafe extern "C" fn group(
    operation: pmix_group_operation_t,
    name: *mut c_char,
    procs: *const pmix_proc_t,
    proc_count: usize,
    infos: *const pmix_info_t,
    info_count: usize,
    callback: pmix_info_cbfunc_t,
    data: *mut c_void,
) -> pmix_status_t {
    catch_panic(SUCCESS, || {
        // We keep nothing of a group, and answer at once; see `Quirk::RepeatsGroupDestruct`.
        if operation != PMIX_GROUP_CONSTRUCT {
            return PMIX_OPERATION_SUCCEEDED;
        }
        // SAFETY: these are libpmix's arguments, valid for this call.
        let (name, procs, infos) = unsafe {
            (view::string(name), view::slice(procs, proc_count), View::new(infos, info_count))
        };
        let mut members = procs.to_vec();
        members.sort_by_key(|member| (member.nspace, member.rank));
        let describe = move |reply, results: &mut Infos| {
            if let Reply::Gathered { context, data } = reply {
                results
                    .size(PMIX_GROUP_CONTEXT_ID, context as usize)
                    .procs(PMIX_GROUP_MEMBERSHIP, members);
                data.expand()
                    .and_then(|data| group_info::unpack(&data, results))
                    .unwrap_or_else(log_lost_group_info);
            }
        };
        // SAFETY: the callback is this upcall's, and we return success.
        let done = unsafe { Completion::infos(callback, data, describe) };
        submit_collective(done, data, infos, || {
            check_group_format()?;
            let kind = Kind::Group(name.unwrap_or_default());
            if !group_info::is_served() {
                return barrier(kind, procs, infos);
            }
            let known = [&COLLECTIVE_DIRECTIVES[..], &[PMIX_GROUP_INFO]].concat();
            check_required(&kind.to_string(), infos, &known)?;
            let data = group_info::pack(infos).map_err(log_lost_group_info);
            let data = data.map_err(|()| Refusal::BadParameter)?;
            Ok((Collective { kind, members: view::members(procs)? }, data))
        })
    })
}

fn log_lost_group_info(error: anyhow::Error) {
    log(Level::Error, format!("cannot pass PMIX_GROUP_INFO on: {error:#}"));
}

/// A client that misreads the answer would hang, or give all its communicators one id; see
/// `Quirk::GroupMessagesChanged`.
fn check_group_format() -> Result<(), Refusal> {
    let server = Library::loaded().ok_or(Refusal::NotSupported)?.version;
    let clients = sockets::client_versions();
    let Some(client) = clients.into_iter().find(|&client| !serves_groups(server, client)) else {
        return Ok(());
    };
    let (server, client) = (version_text(server), version_text(client));
    unsupported(format!(
        "MPI Sessions need PMIx groups, which this job's OpenPMIx {server} cannot serve to ranks that use {client}; \
         name the ranks' own libpmix with -o pmix.library=PATH"
    ))
}
