//! The nodes that may get ranks, and finding them by the names that people give.

use std::collections::HashMap;

use crate::job::Mapping;
use crate::machine::Cores;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Candidate {
    /// All names of the node. Messages use the first.
    pub names: Vec<String>,
    /// A rank takes one slot if `cores` is known. If not, it takes one for each of its CPUs, and its node
    /// binds it later.
    pub slots: u32,
    pub cores: Option<Cores>,
}

impl Candidate {
    /// A node of which only the number of free cores is known.
    pub fn counted(names: Vec<String>, slots: u32) -> Self {
        Self { names, slots, cores: None }
    }

    pub fn name(&self) -> &str {
        self.names.first().map_or("a node", String::as_str)
    }
}

/// Finds a candidate's place, which is its index in the list of candidates, by a host name without its
/// domain.
pub struct Directory(HashMap<String, Vec<usize>>);

impl Directory {
    pub fn of(candidates: &[Candidate]) -> Self {
        let mut places = HashMap::<_, Vec<_>>::new();
        for (place, candidate) in candidates.iter().enumerate() {
            for name in &candidate.names {
                let known = places.entry(short_name(name)).or_default();
                if known.last() != Some(&place) {
                    known.push(place);
                }
            }
        }
        Self(places)
    }

    /// The places of the candidates with this name. There are several if brokers share a machine.
    pub fn places_of(&self, host: &str) -> &[usize] {
        self.0.get(&short_name(host)).map_or(&[], Vec::as_slice)
    }

    pub fn first_unknown<'a>(&self, mapping: &'a Mapping) -> Option<&'a str> {
        let mut names = mapping.hosts.iter().chain(&mapping.added_hosts).map(|host| &*host.name);
        names.find(|name| self.places_of(name).is_empty())
    }
}

fn short_name(host: &str) -> String {
    match host.parse::<std::net::IpAddr>() {
        Ok(_) => host.to_owned(),
        Err(_) => host.split('.').next().unwrap_or(host).to_lowercase(),
    }
}
