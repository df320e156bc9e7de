//! The libpmix components that the server is held to, which its ranks must be able to use too.

use crate::model::Variables;
use crate::process::environment::selects_component;

/// For each framework's variable, the components that the server runs, best first.
#[derive(Clone, Copy)]
pub struct Components([(&'static str, &'static str); 2]);

impl Components {
    /// The shared-memory stores leave files behind and differ between releases, and munge is slow.
    /// Container recipes export `psec=none`, which loses nothing while the kernel vouches for each
    /// connection, that is, while connections are `guarded`.
    pub fn new(guarded: bool) -> Self {
        let psec = if guarded { "native,none" } else { "native" };
        Self([("PMIX_MCA_gds", "hash"), ("PMIX_MCA_psec", psec)])
    }

    pub fn of_server(self) -> [(&'static str, &'static str); 2] {
        self.0
    }

    /// What replaces the user's choices that leave a rank nothing in common with the server.
    pub fn corrections(self, users: &Variables) -> Vec<(&'static str, &'static str)> {
        let conflicts = |&(name, offered): &(&str, &str)| {
            let usable = |list: &str| offered.split(',').any(|one| is_usable(list, one));
            users.get(name).is_some_and(|list| !usable(list))
        };
        self.0.into_iter().filter(conflicts).collect()
    }
}

/// libpmix's `none` runs only where it is asked for by name.
fn is_usable(list: &str, component: &str) -> bool {
    selects_component(list, component) && (component != "none" || !list.starts_with('^'))
}
