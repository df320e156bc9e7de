//! Tells a rank that the OOM killer has taken from one that got SIGKILL from elsewhere.
//!
//! The kernel does not tell a parent who has killed its child. But before it sends the signal, it counts the
//! kill in the victim's cgroup, which ranks share with their host.

use std::fs;

use flux_pmix_core::job::Ending;

pub struct OomKills {
    /// The cgroup's file that has the count, if it has a memory controller.
    file: Option<String>,
    /// The kills that came before the job, and those that a rank's death has explained.
    explained: u64,
}

impl OomKills {
    pub fn from_now_on() -> Self {
        let file = fs::read_to_string("/proc/self/cgroup").ok().and_then(|it| file_of_count(&it));
        Self { explained: file.as_deref().and_then(count_in).unwrap_or(0), file }
    }

    /// Statuses are compared, as a wrapper script reports its program's signal as an exit code.
    pub fn explain(&mut self, ending: Ending) -> Ending {
        let is_victim = ending.status() == Ending::OutOfMemory.status()
            && self.file.as_deref().and_then(count_in).is_some_and(|count| count > self.explained);
        self.explained += u64::from(is_victim);
        if is_victim { Ending::OutOfMemory } else { ending }
    }
}

/// Each line of `cgroups` is `ID:CONTROLLERS:PATH`. That of cgroup v2 is the last, and names no controller.
fn file_of_count(cgroups: &str) -> Option<String> {
    cgroups.lines().find_map(|line| match line.split_once(':')?.1.split_once(':')? {
        ("memory", path) => Some(format!("/sys/fs/cgroup/memory{path}/memory.oom_control")),
        ("", path) => Some(format!("/sys/fs/cgroup{path}/memory.events")),
        _ => None,
    })
}

fn count_in(file: &str) -> Option<u64> {
    let text = fs::read_to_string(file).ok()?;
    text.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_count_is_found_in_both_versions_of_cgroups() {
        let file = |cgroups| file_of_count(cgroups).unwrap();
        assert_eq!(file("0::/a/b:c.service\n"), "/sys/fs/cgroup/a/b:c.service/memory.events");
        assert_eq!(
            file("5:pids:/\n4:memory:/job_7\n0::/\n"),
            "/sys/fs/cgroup/memory/job_7/memory.oom_control"
        );
    }
}
