//! What a job is: its names, its programs, where its ranks run, its options, and how it ends.

mod activation;
mod allocation;
mod app;
mod ending;
mod ids;
mod layout;
mod map;
pub mod mapping;
pub mod options;
mod overlay;
pub mod spawn;
mod spec;

pub use activation::Activation;
pub use allocation::Allocation;
pub use app::{App, Variables};
pub use ending::{Ending, Failure, Level, Stream};
pub use ids::{Address, BrokerRank, Endpoint, JobId, JobKey, Namespace, NodeIndex, Proc, Rank};
pub use layout::Layout;
pub use map::JobMap;
pub use mapping::{BindTo, HostSlots, MapBy, Mapping, Object, RankBy, SlotList};
pub use options::{Options, SpawnMode};
pub use overlay::Overlay;
pub use spawn::{Child, ChildEvent, HostFile, Origin, OutputOwner, Spawn};
pub use spec::{Affinity, ExitTimeout, JobSpec, NodeSpec, Rules, Runner, TimeLimit, UserCommands};
