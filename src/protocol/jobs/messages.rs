//! The messages about spawned jobs and other remote ones.

use crate::job::{Address, Namespace};
use crate::protocol::engine::context::JobState;
use crate::protocol::engine::io::Ticket;
use crate::protocol::engine::wire::messages;

messages! {
    JobsMessage of Jobs {
        /// To a leader: send this job's `State`, now and whenever that changes.
        1 => Subscribe { job: Namespace },
        /// To the home of a spawned job: send its `State` once.
        2 => Locate { job: Namespace },
        /// `None` if there is no such job.
        3 => State { job: Namespace, state: Option<JobState> },

        /// From the spawning node to its home, and back. `None` when the names have run out.
        4 => ReserveName { ticket: Ticket, port: Option<String> },
        5 => NameReserved { ticket: Ticket, name: Option<Namespace> },
        /// From a child's leader to the home, once all its ranks have been started.
        6 => ChildLaunched { state: JobState, spawner: Address },
        /// From the home to the spawning node.
        7 => ChildStarted { name: Namespace, size: u32 },
        /// From the spawning node to the home.
        8 => ChildEnded { name: Namespace },
    }
}
