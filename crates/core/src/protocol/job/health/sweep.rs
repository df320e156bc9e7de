//! Warns if a job's tasks may be a parameter sweep: independent programs with different arguments.
//!
//! If such tasks use MPI, they become one MPI job, in which a solver reads only rank 0's arguments. An
//! intended MPI job under a wrapper script looks the same, so the leader only warns, once.
//!
//! Each node sends the first command line that it hears of up the tree, as `Arguments`. The first node to
//! see another one sends `ArgumentsDiffer` to the leader. Of each rank, only the first connection counts.

use super::messages::HealthMessage;
use crate::job::{Level, Rank};
use crate::notation::IdSet;
use crate::protocol::engine::Context;

#[derive(Default)]
pub struct Sweep {
    /// A rank, and the digest of its command line.
    first: Option<(Rank, u64)>,
    local_ranks_seen: IdSet,
    has_told_leader: bool,
    has_told_user: bool,
}

impl Sweep {
    pub fn on_local_rank(&mut self, cx: &mut Context, rank: Rank, digest: u64) {
        if !self.local_ranks_seen.contains(rank) {
            self.local_ranks_seen.insert(rank);
            self.compare(cx, rank, digest);
        }
    }

    pub fn compare(&mut self, cx: &mut Context, rank: Rank, digest: u64) {
        match self.first {
            None => {
                self.first = Some((rank, digest));
                // The parent may have left, as its ranks never connected.
                let parent = cx.neighbours(&cx.job.nodes).parent;
                let parent =
                    parent.map(|it| if cx.tree_broken { cx.job.leading_endpoint() } else { it });
                cx.send_to_all(Vec::from_iter(parent), HealthMessage::Arguments { rank, digest });
            }
            Some((other, known)) if known != digest && !self.has_told_leader => {
                self.has_told_leader = true;
                cx.tell_leader(HealthMessage::ArgumentsDiffer {
                    ranks: (rank.min(other), rank.max(other)),
                });
            }
            Some(_) => {}
        }
    }

    /// At the leader: warns, once, that these two ranks have different arguments.
    pub fn tell_user(&mut self, cx: &mut Context, (one, other): (Rank, Rank)) {
        if !std::mem::replace(&mut self.has_told_user, true) {
            let text = format!(
                "ranks {one} and {other} have different arguments, yet all tasks form one MPI job; give \
                 -o pmi=off if they are independent, or -o mpi=openmpi@5 if this is intended"
            );
            cx.log(Level::Warning, text);
        }
    }
}
