//! Hosts with their slots, as mpirun takes them after `--host` and in a host file.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

use crate::job::HostSlots;
use crate::notation::hostlist;

/// More hosts than any cluster has, and few enough to go through without holding up a server.
pub const MAX_HOSTS: usize = 1 << 16;

/// Reads `a,b:2,n[0-3]`. A name without a number gets `default_slots`.
pub fn read_list(list: &str, default_slots: Option<u32>) -> Result<Vec<HostSlots>> {
    let entries = hostlist::expand_at_most(list, MAX_HOSTS)?;
    Ok(merged(entries.iter().map(|entry| entry_of(entry, default_slots)).collect::<Result<_>>()?))
}

/// Reads lines such as `node1 slots=4  # comment`.
pub fn read_file(text: &str) -> Result<Vec<HostSlots>> {
    let mut hosts = Vec::new();
    for (number, line) in lines(text) {
        hosts.extend(read_line(&line).with_context(|| format!("line {number}"))?);
        ensure!(hosts.len() <= MAX_HOSTS, "it names more than {MAX_HOSTS} hosts");
    }
    ensure!(!hosts.is_empty(), "it names no host");
    Ok(merged(hosts))
}

/// The non-empty lines of a host or rank file, with their numbers, and without comments or spaces around
/// `=`.
pub fn lines(text: &str) -> impl Iterator<Item = (u32, String)> {
    let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines());
    let parts = lines.flat_map(|(number, line)| line.split('\r').map(move |part| (number, part)));
    parts.filter_map(|(number, line)| {
        let line = line.split('#').next()?.split("//").next()?;
        let line = line.split('=').map(str::trim).collect::<Vec<_>>().join("=");
        (!line.is_empty()).then_some((number, line))
    })
}

fn read_line(line: &str) -> Result<Vec<HostSlots>> {
    let mut words = line.split_whitespace();
    let Some(names) = words.next() else { return Ok(Vec::new()) };
    let (mut slots, mut max_slots) = (None, None);
    for word in words {
        match word.to_lowercase().replace('-', "_").split_once('=') {
            Some(("slots" | "cpu" | "count", count)) => slots = Some(slot_count(count)?),
            Some(("max_slots" | "slots_max", count)) => max_slots = Some(slot_count(count)?),
            _ => bail!("{word:?} is neither slots=N nor max_slots=N"),
        }
    }
    let hosts = read_list(names, slots.or(max_slots))?.into_iter();
    Ok(hosts.map(|host| HostSlots { max_slots, ..host }).collect())
}

fn entry_of(entry: &str, default_slots: Option<u32>) -> Result<HostSlots> {
    let without_user = entry.rsplit('@').next().unwrap_or(entry);
    let is_address = without_user.parse::<std::net::Ipv6Addr>().is_ok();
    let (name, slots) = match without_user.split_once(':').filter(|_| !is_address) {
        Some((name, "*" | "auto")) => (name, None),
        Some((name, count)) => (name, Some(slot_count(count)?)),
        None => (without_user, default_slots),
    };
    Ok(HostSlots { name: name.to_owned(), slots, max_slots: None })
}

fn slot_count(text: &str) -> Result<u32> {
    text.trim().parse().ok().with_context(|| format!("{text:?} is not a number of slots"))
}

/// A host that is named again gets more slots: one for each mention that gives no number.
pub fn merged(hosts: Vec<HostSlots>) -> Vec<HostSlots> {
    let (mut merged, mut places) = (Vec::<HostSlots>::new(), HashMap::new());
    for host in hosts {
        let place = *places.entry(host.name.to_lowercase()).or_insert(merged.len());
        match merged.get_mut(place) {
            Some(first) => {
                first.slots = Some(first.slots.unwrap_or(1).saturating_add(host.slots.unwrap_or(1)))
            }
            None => merged.push(host),
        }
    }
    merged
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(hosts: Result<Vec<HostSlots>>) -> String {
        let show = |host: &HostSlots| format!("{}:{}", host.name, host.slots.unwrap_or(0));
        hosts.unwrap().iter().map(show).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_file_is_read_as_people_write_it() {
        for end in ["\n", "\r\n", "\r"] {
            let lines =
                ["\u{feff}# ours", "", " a  SLOTS = 4 max-slots=8 # big", "me@b", "c", "C", "d:3"];
            assert_eq!(shown(read_file(&lines.join(end))), "a:4 b:0 c:2 d:3");
        }
        assert_eq!(shown(read_list("n[1-2]:2, a,a", Some(1))), "n1:2 n2:2 a:2");
    }

    #[test]
    fn a_fault_is_named_with_its_line() {
        let refusal = |text| format!("{:#}", read_file(text).unwrap_err());
        assert!(refusal("a\nb slots=many").starts_with("line 2: \"many\""));
        assert!(refusal("a 4").contains("neither slots=N"));
        assert!(refusal("# none").contains("no host"));
        assert!(refusal("n[1-1000000]").contains("more than 65536 hosts"));
    }
}
