//! The port at which ranks find their server, which is open before libpmix has been loaded.
//!
//! A client waits for the answer to its greeting without a limit, so the server may start as late as
//! the first connection. libpmix then takes the listening socket over.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::{fs, process};

use anyhow::{Context, Result, anyhow};
use flux_pmix_core::job::{JobSpec, Proc};
use nix::errno::Errno;
use nix::sys::socket::{Backlog, listen};
use nix::unistd::gethostname;

use super::descriptors::failure_to_accept;
use super::{components, keys, sockets};
use crate::rank::limits::without_file_size_limit;

/// The version that clients are told. They ask only whether their server is older than this, and none of
/// ours is.
const VERSION: &str = "4.2.0";

pub struct Port {
    pub(super) listener: TcpListener,
    uri: String,
    /// The file by which a tool finds the port, until libpmix writes its own.
    pub(super) rendezvous_file: PathBuf,
}

/// A connection of the job's owner that libpmix has yet to get.
pub struct Connection {
    pub(super) stream: TcpStream,
    /// The inode of the socket at the client's end.
    pub inode: u64,
}

impl Port {
    pub fn open(first_job: &JobSpec) -> Result<Self> {
        let listener =
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen on loopback")?;
        listener.set_nonblocking(true)?;
        // All of a node's ranks may come before the server has started.
        listen(&listener, Backlog::MAXCONN)?;
        let (server, node) = (keys::server_namespace(first_job), first_job.node.0);
        let uri = format!("{server}.{node};tcp4://{}", listener.local_addr()?);
        let (machine, pid) = (gethostname()?.to_string_lossy().into_owned(), process::id());
        let name = format!("{}.{pid}", tool_file_prefix(&machine));
        let rendezvous_file = first_job.tmpdir.join(name);
        if first_job.activation.is_on() {
            // An error is ignored here, as `job_dir::check_space` reports a directory that cannot be
            // written to.
            let _ = without_file_size_limit(|| {
                fs::write(&rendezvous_file, format!("{uri}\n{VERSION}\n{pid}\n"))
            });
        }
        Ok(Self { listener, uri, rendezvous_file })
    }

    pub fn uri(&self) -> &str {
        &self.uri
    }

    /// What `PMIx_server_setup_fork` would give a rank.
    pub fn contact_variables(&self, first_job: &JobSpec, proc: Proc) -> Vec<(String, String)> {
        let (job, rank) = (proc.job.to_string(), proc.rank.to_string());
        let tmpdir = first_job.tmpdir.to_string_lossy();
        let own = [
            ("PMIX_NAMESPACE", &*job),
            ("PMIX_RANK", &rank),
            ("PMIX_HOSTNAME", first_job.host()),
            ("PMIX_GDS_MODULE", components::GDS),
            ("PMIX_SECURITY_MODE", components::PSEC),
            ("PMIX_SERVER_TMPDIR", &tmpdir),
        ];
        // No client of PMIx 3 or later needs these, so a job that only stands by is spared them.
        let (customary, series): (&[_], &[_]) = match first_job.activation.is_on() {
            true => {
                (&[("PMIX_VERSION", VERSION), ("PMIX_SYSTEM_TMPDIR", &tmpdir)], &[2, 21, 3, 4, 41])
            }
            false => (&[], &[3, 4, 41]),
        };
        let all = own.into_iter().chain(customary.iter().copied());
        let all = all.chain(components::corrections(&first_job.variables));
        let uris =
            series.iter().map(|series| (format!("PMIX_SERVER_URI{series}"), self.uri.clone()));
        all.map(|(name, value)| (name.to_owned(), value.to_owned())).chain(uris).collect()
    }

    /// Accepts a connection before the server has started. Another user's is closed, and gives `None`.
    pub fn accept(&self) -> Result<Option<Connection>> {
        let stream = match self.listener.accept() {
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::ConnectionAborted) =>
            {
                return Ok(None);
            }
            accepted => accepted.map_err(|_| anyhow!(failure_to_accept(Errno::last())))?.0,
        };
        Ok(sockets::owners_socket(&stream)?.map(|inode| Connection { stream, inode }))
    }
}

/// The prefix of the file names that a tool on this machine looks for.
pub(super) fn tool_file_prefix(machine: &str) -> String {
    format!("pmix.{}.tool", machine.split('.').next().unwrap_or(machine))
}

impl AsFd for Port {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}
