//! Opening a rank's memory, which the kernel allows on the same terms as tracing it.

use std::fs::{self, File};
use std::io::ErrorKind;

use anyhow::{Context, Result, anyhow, ensure};
use nix::unistd::geteuid;

use crate::processes::{Status, status_field};

pub const HAS_ENDED: &str = "it has just ended";

/// Why a process cannot be sampled at all. Unlike other errors, this one lasts, and the user can do
/// something about it.
#[derive(Debug)]
pub struct Obstacle(pub String);

impl std::fmt::Display for Obstacle {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

/// Opens the memory of a process of our own user. The owner is checked here, as the kernel would let root
/// open anyone's.
pub fn open(pid: i32) -> Result<File> {
    let (status, own) = (Status::of(pid).context(HAS_ENDED)?, geteuid().to_string());
    ensure!(
        status.field("Uid").is_some_and(|ids| ids.split_whitespace().all(|id| id == own)),
        "it is another user's process"
    );
    File::open(format!("/proc/{pid}/mem")).map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied => forbidden(pid),
        _ => anyhow!(HAS_ENDED),
    })
}

/// Why the kernel has denied us access to a process or a thread.
pub fn forbidden(pid: i32) -> anyhow::Error {
    // A process that is exiting has no memory left, and its files belong to root.
    if status_field(pid, "VmSize").is_none() {
        return anyhow!(HAS_ENDED);
    }
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    anyhow!(Obstacle(refusal(scope.trim()).into()))
}

fn refusal(yama_scope: &str) -> &'static str {
    match yama_scope {
        "2" => {
            "the kernel forbids tracing (Yama's ptrace_scope is 2); an administrator can \
            allow it with `sysctl kernel.yama.ptrace_scope=1`"
        }
        "3" => {
            "the kernel forbids tracing (Yama's ptrace_scope is 3); an administrator can \
            set kernel.yama.ptrace_scope=1 and reboot"
        }
        _ => {
            "the kernel forbids tracing it; the program must not be setuid or turn off \
             PR_SET_DUMPABLE, a container must allow ptrace (--cap-add=SYS_PTRACE), and SELinux \
             needs deny_ptrace off"
        }
    }
}

/// The state of a process as /proc shows it without tracing, as in `(sleeping in do_epoll_wait)`.
pub fn state_from_proc(pid: i32) -> Option<String> {
    let state = Status::of(pid)?.field("State")?.split(['(', ')']).nth(1)?.to_owned();
    let waits_in =
        fs::read_to_string(format!("/proc/{pid}/wchan")).ok().filter(|name| name.len() > 1);
    Some(waits_in.map_or(format!("({state})"), |name| format!("({state} in {name})")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_by_yama_gives_the_setting_that_cures_it() {
        assert!(refusal("2").contains("sysctl kernel.yama.ptrace_scope=1"));
        assert!(refusal("3").contains("reboot"));
        assert!(!refusal("1").contains("yama"));
    }
}
