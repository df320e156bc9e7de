//! The faults and oddities of libpmix and Open MPI that we work around, in one table.
//!
//! The code of each workaround names its row. To support a new series of OpenPMIx, check each row's
//! `upstream` there, and end the versions of those that have been mended.

use std::ops::Range;

use flux_pmix_libpmix::{Version, version_text};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Quirk {
    BlocksOnGreeting,
    BelievesClaimedUser,
    FailsOnUnansweredGreeting,
    CompletesWithoutLostRank,
    ClosesBeforeDeletingEvents,
    DelaysAcknowledgement,
    KeepsTimerAfterUpcall,
    CrashesAtTimeOutOfGroup,
    TellsOneRankOfFailedFence,
    CallbacksNeedItsThread,
    RepeatsDirectModex,
    ReportsFirstCommitOnly,
    RepeatsGroupDestruct,
    GroupMessagesChanged,
    HidesGroupInfo,
    MisfilesDataOfSeveralJobs,
    ResolvesWithoutHost,
    CrashesOnRankWithoutHost,
    NeedsKeysOfLastRank,
    KeepsOtherServersPeersFromRanks,
    CrashesOnItsOwnHelp,
    FinalizeHangs,
    TreematchNeedsEveryNode,
    HanCrashesAfterDeath,
    IgnoresFenceErrors,
}

struct Row {
    quirk: Quirk,
    /// The versions of OpenPMIx that are affected. Open MPI's quirks, seen in 5.0, apply under all of them.
    versions: Range<Version>,
    upstream: &'static str,
    fault: &'static str,
    remedy: &'static str,
}

const OLDEST: Version = (4, 2, 0);

/// 6.1.0 is the newest that has been looked at.
const ALL: Range<Version> = OLDEST..(u32::MAX, 0, 0);

const TABLE: &[Row] = &[
    Row {
        quirk: Quirk::BlocksOnGreeting,
        versions: ALL,
        upstream: "pmix_ptl_base_connection_handler",
        fault: "serves nobody while it waits for a greeting",
        remedy: "it gets a connection once the greeting is there",
    },
    Row {
        quirk: Quirk::BelievesClaimedUser,
        versions: ALL,
        upstream: "validate_cred of psec/native",
        fault: "believes a claimed user, and deadlocks on a wrong one",
        remedy: "the kernel names the user, and we rewrite the claim",
    },
    Row {
        quirk: Quirk::FailsOnUnansweredGreeting,
        versions: ALL,
        upstream: "pmix_ptl_base_connection_handler",
        fault: "corrupts its heap when it cannot answer a greeting",
        remedy: "a send to a dead rank seems to succeed",
    },
    Row {
        quirk: Quirk::CompletesWithoutLostRank,
        versions: ALL,
        upstream: "lost_connection",
        fault: "takes a rank whose connection ends out of collectives",
        remedy: "the end is hidden while that would matter",
    },
    Row {
        quirk: Quirk::ClosesBeforeDeletingEvents,
        versions: ALL,
        upstream: "PMIx_server_deregister_nspace",
        fault: "closes a socket that libevent still watches",
        remedy: "its events are deleted at the close",
    },
    Row {
        quirk: Quirk::DelaysAcknowledgement,
        versions: ALL,
        upstream: "PMIx_Deregister_event_handler",
        fault: "gets no reply, so the next request waits 40 ms for an ACK",
        remedy: "TCP_QUICKACK is set after such a request",
    },
    Row {
        quirk: Quirk::KeepsTimerAfterUpcall,
        versions: ALL,
        upstream: "pmix_server_connect, and 4.2's pmix_server_grpconstruct",
        fault: "arms a timer for each rank, and lets it run while the host or a late rank completes the collective",
        remedy: "the timer is armed once, waits for queued requests, and is stopped at the upcall",
    },
    Row {
        quirk: Quirk::CrashesAtTimeOutOfGroup,
        versions: OLDEST..(5, 0, 0),
        upstream: "grp_timeout",
        fault: "crashes if a group's PMIX_TIMEOUT expires before all local members have entered",
        remedy: "the time-out starts when they have, as in later versions",
    },
    Row {
        quirk: Quirk::TellsOneRankOfFailedFence,
        versions: ALL,
        upstream: "_mdxcbfunc",
        fault: "gives a fence's error to the first local rank, and success to the others",
        remedy: "the error is written into their replies",
    },
    Row {
        quirk: Quirk::CallbacksNeedItsThread,
        versions: OLDEST..(6, 1, 0),
        upstream: "the callbacks of pmix_server_module_t",
        fault: "some touch a send queue from the calling thread",
        remedy: "answers are given on its own thread",
    },
    Row {
        quirk: Quirk::RepeatsDirectModex,
        versions: ALL,
        upstream: "pmix_pending_nspace_requests",
        fault: "repeats an upcall, whose two answers free one tracker",
        remedy: "the repeat is not answered",
    },
    Row {
        quirk: Quirk::ReportsFirstCommitOnly,
        versions: ALL,
        upstream: "PMIx_server_dmodex_request",
        fault: "waits only for the first commit of a rank",
        remedy: "a missing key is read again every 50 ms",
    },
    Row {
        quirk: Quirk::RepeatsGroupDestruct,
        versions: ALL,
        upstream: "pmix_server_grpdestruct",
        fault: "may call twice when answered through the callback",
        remedy: "a destruct succeeds at once",
    },
    Row {
        quirk: Quirk::GroupMessagesChanged,
        versions: ALL,
        upstream: "PMIx_Group_construct",
        fault: "changed its messages in 4.2.4 and 6.0, unnegotiated",
        remedy: "ranks from across either change are refused",
    },
    Row {
        quirk: Quirk::HidesGroupInfo,
        versions: OLDEST..(6, 0, 0),
        upstream: "pmix_server_grpconstruct",
        fault: "mixes PMIX_GROUP_INFO into data that it misfiles among jobs",
        remedy: "a group shares none, and refuses it where it is required",
    },
    Row {
        quirk: Quirk::MisfilesDataOfSeveralJobs,
        versions: OLDEST..(6, 0, 0),
        upstream: "pmix_gds_base_store_modex",
        fault: "files the data of several jobs under the wrong ranks",
        remedy: "such a fence collects nothing",
    },
    Row {
        quirk: Quirk::ResolvesWithoutHost,
        versions: OLDEST..(5, 0, 7),
        upstream: "PMIx_Resolve_peers",
        fault: "never asks the host, and finds no ranks on an unknown node",
        remedy: "up to 1024 nodes are described in a large job",
    },
    Row {
        quirk: Quirk::CrashesOnRankWithoutHost,
        versions: ALL,
        upstream: "PMIx_Get",
        fault: "crashes on a node key of a rank with no host name",
        remedy: "rank 0, which MPICH asks about, always has one",
    },
    Row {
        quirk: Quirk::NeedsKeysOfLastRank,
        versions: ALL,
        upstream: "PMIx_Init",
        fault: "fails if the last rank has no keys",
        remedy: "that rank always has some",
    },
    Row {
        quirk: Quirk::KeepsOtherServersPeersFromRanks,
        versions: OLDEST..(6, 0, 0),
        upstream: "_cnct, with Open MPI 5's ompi_dpm_connect_accept",
        fault: "tells only the rank that spawns of another server's ranks on its node",
        remedy: "none is told, or they would disagree on their neighbours",
    },
    Row {
        quirk: Quirk::CrashesOnItsOwnHelp,
        versions: (6, 1, 0)..ALL.end,
        upstream: "pmix_show_help",
        fault: "writes its help texts to a stream that only a gateway has opened",
        remedy: "it is told to write no output itself",
    },
    Row {
        quirk: Quirk::FinalizeHangs,
        versions: OLDEST..(5, 0, 0),
        upstream: "PMIx_server_finalize",
        fault: "sometimes never returns after a cancelled job",
        remedy: "it gets 1.5 s on a thread of its own",
    },
    Row {
        quirk: Quirk::TreematchNeedsEveryNode,
        versions: ALL,
        upstream: "Open MPI's topo/treematch",
        fault: "hangs without the node of every rank",
        remedy: "it is off without remote keys",
    },
    Row {
        quirk: Quirk::HanCrashesAfterDeath,
        versions: ALL,
        upstream: "Open MPI's coll/han",
        fault: "crashes the survivors of a death",
        remedy: "it is off in a fault-tolerant job of several nodes",
    },
    Row {
        quirk: Quirk::IgnoresFenceErrors,
        versions: ALL,
        upstream: "Open MPI's MPI_Init",
        fault: "carries on after a fence has failed",
        remedy: "a hopeless fence gets no answer, and the job is ended",
    },
];

impl Quirk {
    pub fn affects(self, version: Version) -> bool {
        TABLE.iter().any(|row| row.quirk == self && row.versions.contains(&version))
    }
}

/// A line for each quirk that only some versions have, `version` among them.
pub fn workarounds_for(version: Version) -> impl Iterator<Item = String> {
    let rows =
        TABLE.iter().filter(move |row| row.versions != ALL && row.versions.contains(&version));
    rows.map(move |Row { upstream, fault, remedy, .. }| {
        format!("workaround for OpenPMIx {} ({upstream}: {fault}): {remedy}", version_text(version))
    })
}
