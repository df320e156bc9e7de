//! The names by which a command line, a host file or a rank file may call the nodes.

use std::net::{IpAddr, ToSocketAddrs};

use anyhow::{Result, ensure};
use flux_pmix_core::job::HostSlots;
use flux_pmix_core::placement::{Candidate, Directory, hostfile};
use flux_pmix_flux::formats::resource_request::Pool;
use nix::ifaddrs::getifaddrs;
use nix::unistd::gethostname;

use super::invocation::Invocation;

/// Gives the nodes the aliases by which the user may name them, such as `localhost` or an IP address.
/// With `--nolocal`, also removes this node, whose broker is `local`.
pub fn resolve_names(invocation: &mut Invocation, pool: &mut Pool, local: u32) -> Result<()> {
    for (index, node) in pool.nodes.iter_mut().enumerate() {
        node.aliases.push(format!("+n{index}"));
    }
    pool.alias(local, "localhost");
    let known = directory(pool);
    let of_programs =
        invocation.programs.iter().flat_map(|line| &line.mapping.hosts).map(|host| &host.name);
    let given = of_programs.chain(invocation.rank_file.iter().map(|line| &line.host));
    let (mut own_name, mut addresses) = (Some(gethostname()?.to_string_lossy().into_owned()), None);
    for name in given.filter(|name| known.places_of(name).is_empty()) {
        match name.parse::<IpAddr>() {
            Ok(address) if is_own(address)? => pool.alias(local, name),
            Ok(address) => {
                let addresses = addresses.get_or_insert_with(|| addresses_of(pool));
                addresses
                    .iter()
                    .filter(|&&(_, known)| known == address)
                    .for_each(|&(broker, _)| pool.alias(broker, name));
            }
            // Flux may be configured with another name for this node than the kernel's.
            Err(_) => own_name.take().iter().for_each(|name| pool.alias(local, name)),
        }
    }
    let known = directory(pool);
    for line in &mut invocation.programs {
        // Two names of one node add their slots up, as one name that comes twice does.
        let mut hosts = std::mem::take(&mut line.mapping.hosts);
        for HostSlots { name, .. } in &mut hosts {
            if let &[place] = known.places_of(name) {
                *name = format!("+n{place}");
            }
        }
        line.mapping.hosts = hostfile::merged(hosts);
    }
    if invocation.programs.iter().any(|line| line.mapping.no_local) {
        for hosts in invocation
            .programs
            .iter_mut()
            .map(|line| &mut line.mapping.hosts)
            .filter(|hosts| !hosts.is_empty())
        {
            hosts.retain(|host| !matches!(known.places_of(&host.name), &[place] if pool.nodes[place].broker == local));
            ensure!(!hosts.is_empty(), "--nolocal leaves none of the hosts named");
        }
        pool.nodes.retain(|node| node.broker != local);
        ensure!(!pool.nodes.is_empty(), "--nolocal leaves no node, as there is only this one");
    }
    Ok(())
}

fn directory(pool: &Pool) -> Directory {
    Directory::of(
        &pool.nodes.iter().map(|node| Candidate::counted(node.names(), 0)).collect::<Vec<_>>(),
    )
}

fn is_own(address: IpAddr) -> Result<bool> {
    let mut own = getifaddrs()?.filter_map(|interface| {
        let own = interface.address?;
        own.as_sockaddr_in()
            .map(|it| IpAddr::from(it.ip()))
            .or(own.as_sockaddr_in6().map(|it| it.ip().into()))
    });
    Ok(address.is_loopback() || own.any(|own| own == address))
}

/// Resolves each node's host name, and returns pairs of its broker's rank and an address.
fn addresses_of(pool: &Pool) -> Vec<(u32, IpAddr)> {
    let resolved = pool.nodes.iter().flat_map(|node| {
        let addresses = (node.resources.host.as_str(), 0).to_socket_addrs().into_iter().flatten();
        addresses.map(|address| (node.broker, address.ip()))
    });
    resolved.collect()
}
