//! The only libpmix components that the server may use. Its ranks must be able to use them too.

use flux_pmix_core::job::Variables;

use crate::rank::environment::selects_component;

/// The data store. The shared-memory stores leave files behind and differ between releases.
pub const GDS: &str = "hash";

/// The security components. munge is left out as it is slow. `none` is there as container recipes export
/// `psec=none`. That loses nothing, as the kernel names the user of each connection.
pub const PSEC: &str = "native,none";

/// For each framework's variable, the components that the server runs, best first.
pub const OF_SERVER: [(&str, &str); 2] = [("PMIX_MCA_gds", GDS), ("PMIX_MCA_psec", PSEC)];

/// The variables to override for ranks, because the user's value selects no component that the server runs.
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
