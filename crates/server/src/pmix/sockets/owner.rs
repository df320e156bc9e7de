//! Asks the kernel which user owns the other end of a TCP connection on this machine.
#![forbid(unsafe_code)]

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd};

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{
    AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType, recv, send, socket,
};
use nix::unistd::geteuid;

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const ESTABLISHED: u8 = 1;

pub enum Owners {
    /// Answers in microseconds, and needs no descriptor at the moment of asking.
    Netlink(OwnedFd),
    /// For kernels without `tcp_diag`.
    Proc,
}

impl Owners {
    /// The first way of asking that recognises a connection of our own.
    pub fn open() -> Result<Self> {
        let listener =
            TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).context("cannot listen on loopback")?;
        let probe =
            TcpStream::connect(listener.local_addr()?).context("cannot connect on loopback")?;
        let (peer, us) = (probe.local_addr()?, listener.local_addr()?);
        let protocol = SockProtocol::NetlinkSockDiag;
        let netlink =
            socket(AddressFamily::Netlink, SockType::Datagram, SockFlag::SOCK_CLOEXEC, protocol);
        let mut ways = netlink.map(Self::Netlink).into_iter().chain([Self::Proc]);
        let works = |way: &Self| matches!(way.socket(peer, us), Ok(Some(end)) if end.is_ours());
        ways.find(works).context("neither sock_diag nor /proc/net/tcp names a socket's owner")
    }

    /// The socket at the `peer` end of a connection. `None` if no process on this machine holds it open, as
    /// a closed socket would seem to belong to root.
    pub fn socket(&self, peer: SocketAddr, us: SocketAddr) -> Result<Option<Socket>> {
        let found = match self {
            Self::Netlink(netlink) => ask_netlink(netlink, peer, us)?,
            Self::Proc => read_proc(peer, us)?,
        };
        Ok(found.filter(|socket| socket.state == ESTABLISHED && socket.inode != 0))
    }
}

pub struct Socket {
    state: u8,
    pub uid: u32,
    pub inode: u64,
}

impl Socket {
    pub fn is_ours(&self) -> bool {
        self.uid == geteuid().as_raw()
    }
}

fn octets(address: SocketAddr) -> Vec<u8> {
    match address.ip() {
        IpAddr::V4(ip) => ip.octets().to_vec(),
        IpAddr::V6(ip) => ip.octets().to_vec(),
    }
}

/// One `inet_diag_req_v2` for exactly this socket; see sock_diag(7).
fn ask_netlink(netlink: &OwnedFd, peer: SocketAddr, us: SocketAddr) -> Result<Option<Socket>> {
    let family = if peer.is_ipv4() { libc::AF_INET } else { libc::AF_INET6 };
    let mut request = [0u8; 72];
    let mut put = |at: usize, bytes: &[u8]| request[at..at + bytes.len()].copy_from_slice(bytes);
    put(0, &72u32.to_ne_bytes());
    put(4, &SOCK_DIAG_BY_FAMILY.to_ne_bytes());
    put(6, &(libc::NLM_F_REQUEST as u16).to_ne_bytes());
    put(16, &[family as u8, libc::IPPROTO_TCP as u8]);
    put(20, &[0xff; 4]); // in any state
    put(24, &peer.port().to_be_bytes());
    put(26, &us.port().to_be_bytes());
    put(28, &octets(peer));
    put(44, &octets(us));
    put(64, &[0xff; 8]); // with any cookie
    send(netlink.as_raw_fd(), &request, MsgFlags::empty())?;

    // The kernel answers within the send.
    let mut reply = [0u8; 1024];
    let length = recv(netlink.as_raw_fd(), &mut reply, MsgFlags::MSG_DONTWAIT)?;
    let word =
        |at: usize| u32::from_ne_bytes([reply[at], reply[at + 1], reply[at + 2], reply[at + 3]]);
    if reply[4..6] != SOCK_DIAG_BY_FAMILY.to_ne_bytes() {
        ensure!(word(16) as i32 == -libc::ENOENT, "sock_diag failed with {}", word(16) as i32);
        return Ok(None);
    }
    ensure!(length >= 88, "sock_diag's answer is cut short");
    Ok(Some(Socket { state: reply[17], uid: word(80), inode: word(84).into() }))
}

fn read_proc(peer: SocketAddr, us: SocketAddr) -> Result<Option<Socket>> {
    let spelled = |address: SocketAddr| {
        let octets = octets(address);
        let words =
            octets.as_chunks().0.iter().map(|&word| format!("{:08X}", u32::from_ne_bytes(word)));
        format!("{}:{:04X}", words.collect::<String>(), address.port())
    };
    let ends = [spelled(peer), spelled(us)];
    let table =
        std::fs::read_to_string(if peer.is_ipv4() { "/proc/net/tcp" } else { "/proc/net/tcp6" })?;
    let mut rows = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let Some(row) = rows.find(|row| row.len() > 9 && row[1..3] == ends) else { return Ok(None) };
    Ok(Some(Socket {
        state: u8::from_str_radix(row[3], 16)?,
        uid: row[7].parse()?,
        inode: row[9].parse()?,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_the_owner_of_an_open_connection_only() {
        for owners in [Owners::open().unwrap(), Owners::Proc] {
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
            let us = listener.local_addr().unwrap();
            let client = TcpStream::connect(us).unwrap();
            let (_accepted, peer) = listener.accept().unwrap();
            assert!(owners.socket(peer, us).unwrap().unwrap().is_ours());
            // The kernel offers a listener for a connection that it does not know.
            assert!(owners.socket(us, (Ipv4Addr::LOCALHOST, 1).into()).unwrap().is_none());
            drop(client);
            assert!(owners.socket(peer, us).unwrap().is_none());
        }
    }
}
