//! The `pmix.*` options that an mpirun command line sets. The others keep their defaults, or the site's.

use std::time::Duration;

use flux_pmix_core::job::Options;
use flux_pmix_core::job::options::{RemoteKeys, Universe};
use serde_json::{Value, json};

use super::invocation::Invocation;
use super::place::Placed;

pub struct PmixChoices {
    universe_size: u32,
    fault_tolerant: bool,
    hold: bool,
    spawn_timeout: Option<Duration>,
    stall_warning: Option<Duration>,
    ends_on_deadlock: Option<bool>,
    ends_on_stall: Option<bool>,
    needs_remote_keys: bool,
}

impl PmixChoices {
    pub fn new(Invocation { runtime, programs, .. }: &Invocation, placed: &Placed) -> Self {
        let slots = placed.candidates.iter().map(|node| node.slots).fold(0, u32::saturating_add);
        Self {
            universe_size: slots.max(1),
            fault_tolerant: runtime.fault_tolerant == Some(true),
            hold: runtime.holds == Some(true),
            spawn_timeout: runtime.spawn_timeout,
            stall_warning: runtime.stall_warning,
            ends_on_deadlock: runtime.ends_on_deadlock,
            ends_on_stall: runtime.ends_on_stall,
            // Open MPI finds the members of a process set by a key of every rank.
            needs_remote_keys: programs.iter().any(|line| line.pset.is_some()),
        }
    }

    /// For the local host.
    pub fn to_options(&self) -> Options {
        let usual = Options::default();
        Options {
            universe: Universe::Size(self.universe_size),
            fault_tolerant: self.fault_tolerant,
            hold: self.hold,
            spawn_timeout: self.spawn_timeout.unwrap_or(usual.spawn_timeout),
            stall_warning: self.stall_warning.unwrap_or(usual.stall_warning),
            ends_on_deadlock: self.ends_on_deadlock.unwrap_or(usual.ends_on_deadlock),
            ends_on_stall: self.ends_on_stall.unwrap_or(usual.ends_on_stall),
            remote_keys: if self.needs_remote_keys { RemoteKeys::All } else { usual.remote_keys },
            ..usual
        }
    }

    /// The value of the shell option `pmix`, for Flux.
    pub fn to_shell_option(&self) -> Value {
        let seconds = |time: Duration| {
            if time == Duration::MAX { json!("off") } else { json!(time.as_secs_f64()) }
        };
        let action = |ends| json!(if ends { "end" } else { "report" });
        let entries = [
            ("universe-size", Some(json!(self.universe_size))),
            ("fault-tolerant", self.fault_tolerant.then(|| json!(1))),
            ("hold", self.hold.then(|| json!(1))),
            ("spawn-timeout", self.spawn_timeout.map(seconds)),
            ("stall-warning", self.stall_warning.map(seconds)),
            ("on-deadlock", self.ends_on_deadlock.map(action)),
            ("on-stall", self.ends_on_stall.map(action)),
            ("remote-keys", self.needs_remote_keys.then(|| json!("all"))),
        ];
        entries.into_iter().filter_map(|(key, value)| Some((key, value?))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_hosts_get_the_same_options() {
        for (is_on, time) in
            [(false, None), (true, Some(Duration::from_millis(1500))), (true, Some(Duration::MAX))]
        {
            let choices = PmixChoices {
                universe_size: 7,
                fault_tolerant: is_on,
                hold: is_on,
                spawn_timeout: time,
                stall_warning: time,
                ends_on_deadlock: Some(is_on),
                ends_on_stall: Some(!is_on),
                needs_remote_keys: is_on,
            };
            assert_eq!(Options::parse(&choices.to_shell_option()).unwrap(), choices.to_options());
        }
    }
}
