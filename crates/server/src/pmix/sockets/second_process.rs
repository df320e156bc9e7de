//! One MPI process for each rank at a time.
//!
//! A program that a rank starts inherits its `PMIX_*` variables, and so connects as that rank. libpmix
//! takes it, and counts the fences of its `MPI_Init` for the rank, which hangs the job. It cannot be made a
//! job of its own, as a client takes its rank from its environment and not from the server. So it is refused.
#![forbid(unsafe_code)]

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};

use flux_pmix_core::job::{Namespace, Proc};
use flux_pmix_libpmix::sys::SUCCESS;

use super::owner::Owners;
use super::requests::HEADER_BYTES;
use crate::rank::client::ClientProcess;

/// A client's end of its connection.
#[derive(Clone, Copy)]
pub struct ClientSocket {
    pub address: SocketAddr,
    pub server: SocketAddr,
    pub inode: u64,
}

/// For each rank, the last client to connect as it that may use MPI.
#[derive(Default)]
pub struct RankClients(BTreeMap<Proc, ClientSocket>);

impl ClientSocket {
    /// A client closes its end when it finalizes.
    fn is_open(&self, owners: &Owners) -> bool {
        matches!(owners.socket(self.address, self.server), Ok(Some(end)) if end.inode == self.inode)
    }

    /// As under mpirun, a wrapper or a helper that only reads keys may connect beside the MPI process.
    fn may_use_mpi(&self) -> bool {
        ClientProcess::find(self.inode, std::iter::empty()).is_none_or(|it| it.may_use_mpi())
    }
}

impl RankClients {
    /// Returns whether the client may connect as this rank.
    pub fn admit(&mut self, owners: &Owners, rank: Proc, client: ClientSocket) -> bool {
        if self.0.get(&rank).is_some_and(|first| first.is_open(owners) && first.may_use_mpi()) {
            return !client.may_use_mpi();
        }
        self.0.insert(rank, client);
        true
    }

    pub fn socket_of(&self, rank: Proc) -> Option<u64> {
        Some(self.0.get(&rank)?.inode)
    }

    pub fn forget(&mut self, job: Namespace) {
        self.0.retain(|rank, _| rank.job != job);
    }
}

/// Makes the `PMIx_Init` of a client fail, and returns once the client has asked for its job's keys. Its
/// greeting, of `greeting_bytes` bytes, is still unread.
///
/// A client whose greeting is refused takes itself for a singleton, though with its inherited rank, and one
/// whose connection closes before its first request waits for ever. So the greeting is answered with success
/// and an index, and the connection is closed in place of the keys.
pub fn refuse(mut client: TcpStream, greeting_bytes: usize) -> io::Result<()> {
    client.read_exact(&mut vec![0; greeting_bytes])?;
    client.write_all(&[SUCCESS.to_be_bytes(), [0; 4]].concat())?;
    client.read_exact(&mut [0; HEADER_BYTES])
}
