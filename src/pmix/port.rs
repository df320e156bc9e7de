//! The port at which ranks find their server, which is open before libpmix has been loaded.
//!
//! A client waits for the answer to its greeting without a limit, so the server may start as late as
//! the first connection. libpmix then takes the listening socket over.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result, anyhow};
use nix::errno::Errno;
use nix::sys::socket::{Backlog, listen};

use super::descriptors::failure_to_accept;
use super::{components, keys, sockets};
use crate::model::{JobSpec, Proc};

/// Clients ask only whether their server is older than this, and none of ours is.
const VERSION: &str = "4.2.0";

pub struct Port {
    pub(super) listener: TcpListener,
    uri: String,
}

/// A connection of the job's owner that libpmix has yet to get.
pub struct Connection {
    pub(super) stream: TcpStream,
    /// That of the client's socket.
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
        Ok(Self { uri: format!("{server}.{node};tcp4://{}", listener.local_addr()?), listener })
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
            ("PMIX_VERSION", VERSION),
            ("PMIX_GDS_MODULE", components::GDS),
            ("PMIX_SECURITY_MODE", components::PSEC),
            ("PMIX_SERVER_TMPDIR", &tmpdir),
            ("PMIX_SYSTEM_TMPDIR", &tmpdir),
        ];
        let all = own.into_iter().chain(components::corrections(&first_job.variables));
        let uris =
            [2, 21, 3, 4, 41].map(|series| (format!("PMIX_SERVER_URI{series}"), self.uri.clone()));
        all.map(|(name, value)| (name.to_owned(), value.to_owned())).chain(uris).collect()
    }

    /// For the time before the server starts. Another user's connection is closed, and gives `None`.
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

impl AsFd for Port {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}
