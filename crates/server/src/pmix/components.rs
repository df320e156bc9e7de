//! The libpmix components that the server is held to, which its ranks must be able to use too.

use flux_pmix_core::job::Variables;

use crate::rank::environment::selects_component;

/// The shared-memory stores leave files behind and differ between releases.
pub const GDS: &str = "hash";

/// munge is slow. Container recipes export `psec=none`, which loses nothing, as the kernel vouches for
/// each connection.
pub const PSEC: &str = "native,none";

/// For each framework's variable, the components that the server runs, best first.
pub const OF_SERVER: [(&str, &str); 2] = [("PMIX_MCA_gds", GDS), ("PMIX_MCA_psec", PSEC)];

/// What replaces the user's choices that leave a rank nothing in common with the server.
pub fn corrections(users: &Variables) -> impl Iterator<Item = (&str, &str)> {
    OF_SERVER.into_iter().filter(|&(name, offered)| {
        let usable = |list: &str| offered.split(',').any(|one| is_usable(list, one));
        users.get(name).is_some_and(|list| !usable(list))
    })
}

/// libpmix's `none` runs only where it is asked for by name.
fn is_usable(list: &str, component: &str) -> bool {
    selects_component(list, component) && (component != "none" || !list.starts_with('^'))
}
