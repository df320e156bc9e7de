//! Plain data about a job, its notations, and what its ranks may ask. No file is read here.
#![forbid(unsafe_code)]

mod activation;
mod allocation;
mod app;
mod collective;
pub mod command;
pub mod contribution;
mod event;
mod frame;
pub mod hang;
pub mod hostlist;
mod ids;
mod idset;
mod input;
mod layout;
mod map;
pub mod mapping;
pub mod options;
mod overlay;
mod packed;
mod process;
pub mod publish;
pub mod query;
pub mod report;
mod request;
pub mod spawn;
mod spec;
mod verdict;

pub use activation::Activation;
pub use allocation::Allocation;
pub use app::{App, Variables};
pub use collective::{Awaited, Collective, Kind, Members, Stage, Wait};
pub use command::{
    Command, Finding, Findings, LocalRank, RankGroup, RankState, RelatedJob, Relation,
    SAMPLING_LIMIT, StackOptions,
};
pub use event::{Event, Notification};
pub use frame::Frame;
pub use ids::{Address, BrokerRank, Endpoint, JobId, JobKey, Namespace, NodeIndex, Proc, Rank};
pub use idset::IdSet;
pub use input::{Input, Ticket, Time};
pub use layout::Layout;
pub use map::JobMap;
pub use mapping::{BindTo, HostSlots, MapBy, Mapping, Object, RankBy, SlotList};
pub use options::{Options, SpawnMode};
pub use overlay::Overlay;
pub use packed::Packed;
pub use process::{Ending, Failure, Level, Stream};
pub use publish::{Lookup, NameRequest, Persistence, Published, Scope};
pub use query::{ProcInfo, Query, QueryResults};
pub use request::{Answer, Client, Committed, Refusal, Reply, Request};
pub use spawn::{Child, ChildEvent, HostFile, Origin, OutputOwner, Spawn};
pub use spec::{Affinity, ExitTimeout, JobSpec, NodeSpec, Rules, Runner, TimeLimit, UserCommands};
