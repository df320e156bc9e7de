//! The user's resource limits, which Flux sets on the shell too, though they are meant for the ranks.

use std::sync::OnceLock;

use nix::sys::resource::{Resource, getrlimit, setrlimit};

/// What a host holds for a rank at most: its streams, terminal, lifeline and connection.
const DESCRIPTORS_PER_RANK: u64 = 16;

/// For the host itself, libpmix and the helper that samples stacks.
const OTHER_DESCRIPTORS: u64 = 128;

/// The user's own soft limit on descriptors, once we have raised it.
static USERS_DESCRIPTORS: OnceLock<u64> = OnceLock::new();

/// Raises this process's soft limit to the hard one, unless it is enough for so many ranks.
pub fn make_room_for(ranks: u32) {
    let needed = u64::from(ranks) * DESCRIPTORS_PER_RANK + OTHER_DESCRIPTORS;
    // If that fails, whatever then runs out of descriptors names the limit.
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE)
        && soft < needed
        && setrlimit(Resource::RLIMIT_NOFILE, hard, hard).is_ok()
    {
        USERS_DESCRIPTORS.get_or_init(|| soft);
    }
}

/// Restores the user's limit on descriptors, in a rank between fork and exec. A limit that another plugin
/// has lowered meanwhile stays.
pub fn restore_for_rank() {
    if let (Some(&users), Ok((soft, hard))) =
        (USERS_DESCRIPTORS.get(), getrlimit(Resource::RLIMIT_NOFILE))
        && soft == hard
    {
        // Lowering a soft limit cannot fail.
        let _ = setrlimit(Resource::RLIMIT_NOFILE, users.min(hard), hard);
    }
}

/// Lifts the soft limit on file size while `work` writes files of our own. Past that limit, SIGXFSZ would
/// kill the host.
pub fn without_file_size_limit<T>(work: impl FnOnce() -> T) -> T {
    let limits = getrlimit(Resource::RLIMIT_FSIZE).ok().filter(|(soft, hard)| soft < hard);
    // A soft limit may always be moved up to the hard one, and back.
    limits.into_iter().for_each(|(_, hard)| _ = setrlimit(Resource::RLIMIT_FSIZE, hard, hard));
    let result = work();
    limits.into_iter().for_each(|(soft, hard)| _ = setrlimit(Resource::RLIMIT_FSIZE, soft, hard));
    result
}
