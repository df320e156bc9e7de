//! Places the ranks of some programs on the nodes that have free cores.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

use crate::model::{App, HostSlots, Layout, MapBy, Mapping, RankBy};

/// PMIx numbers a node's ranks in 16 bits.
const MAX_RANKS_PER_NODE: u32 = 1 << 16;

/// A node that may get ranks.
#[derive(Clone, Debug, PartialEq)]
pub struct Candidate {
    /// All that it may be called. Messages use the first.
    pub names: Vec<String>,
    pub free_cores: u32,
}

pub struct Program<'a> {
    /// `None` to fill every slot.
    pub ranks: Option<u32>,
    pub mapping: &'a Mapping,
}

impl<'a> From<&'a App> for Program<'a> {
    fn from(app: &'a App) -> Self {
        Self { ranks: Some(app.ranks.len()), mapping: &app.mapping }
    }
}

#[derive(Debug, PartialEq)]
pub struct Placement {
    /// The places among the candidates of the nodes that have ranks, ascending, and the cores that
    /// those ranks take there.
    pub nodes: Vec<(usize, u32)>,
    /// Its nodes are numbered as in `nodes`.
    pub layout: Layout,
    pub ranks_of_programs: Vec<u32>,
    pub oversubscribed: bool,
}

/// Finds candidates by the names that people give.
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

    /// Several where brokers share a machine.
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

/// One program's ranks on one node.
struct Share {
    place: usize,
    slots: u32,
    ranks: u32,
}

/// Programs that name no hosts take the candidates in turn from the one at `first`.
pub fn place(programs: &[Program], candidates: &[Candidate], first: usize) -> Result<Placement> {
    let directory = Directory::of(candidates);
    let mut taken = vec![0u32; candidates.len()];
    let (mut blocks, mut ranks_of_programs, mut oversubscribed) = (Vec::new(), Vec::new(), false);
    for &Program { ranks, mapping } in programs {
        if let Some(host) = directory.first_unknown(mapping) {
            bail!("there is no host {host}");
        }
        let each = mapping.cores_per_rank();
        let free = |place: usize| candidates[place].free_cores.saturating_sub(taken[place]);
        let mut shares = shares(mapping, &directory, candidates.len(), first, free);
        share_out(&mut shares, ranks, mapping, |place| &candidates[place].names)?;
        shares.retain(|share| share.ranks > 0);
        for share in &shares {
            taken[share.place] =
                taken[share.place].saturating_add(share.ranks.saturating_mul(each));
            oversubscribed |= taken[share.place] > candidates[share.place].free_cores;
        }
        ranks_of_programs.push(shares.iter().map(|share| share.ranks).sum());
        let by_node =
            mapping.rank_by.map_or(mapping.map_by == MapBy::Node, |by| by == RankBy::Node);
        number_ranks(&shares, by_node, &mut blocks);
    }
    let nodes: Vec<_> = taken.into_iter().enumerate().filter(|&(_, cores)| cores > 0).collect();
    let mut taskmap: Vec<[u32; 4]> = Vec::new();
    for (place, ranks) in blocks {
        let node = nodes.partition_point(|&(used, _)| used < place) as u32;
        add_to_taskmap(&mut taskmap, node, ranks);
    }
    let layout = Layout::try_from(with_repeats(taskmap)).context("there is no slot for a rank")?;
    Ok(Placement { nodes, layout, ranks_of_programs, oversubscribed })
}

fn shares(
    mapping: &Mapping,
    directory: &Directory,
    count: usize,
    first: usize,
    free: impl Fn(usize) -> u32,
) -> Vec<Share> {
    let (mut shares, mut seen) = (Vec::new(), vec![false; count]);
    let mut add = |place: usize, limit: Option<u32>| {
        let slots = (free(place) / mapping.cores_per_rank()).min(limit.unwrap_or(u32::MAX));
        if !std::mem::replace(&mut seen[place], true) {
            shares.push(Share { place, slots, ranks: 0 });
        }
    };
    for HostSlots { name, slots } in mapping.hosts.iter().chain(&mapping.added_hosts) {
        let limit = slots.map(|slots| slots / mapping.cores_per_rank());
        directory.places_of(name).iter().for_each(|&place| add(place, limit));
    }
    if mapping.hosts.is_empty() {
        (first..count).chain(0..first.min(count)).for_each(|place| add(place, None));
    }
    shares
}

fn share_out<'a>(
    shares: &mut [Share],
    ranks: Option<u32>,
    mapping: &Mapping,
    names: impl Fn(usize) -> &'a Vec<String>,
) -> Result<()> {
    let oversubscribe = mapping.oversubscribe == Some(true);
    let mut per_node_limit = None;
    if let MapBy::PerResource { ranks: each, objects_per_node, .. } = mapping.map_by {
        let per_node = *per_node_limit.insert(each.saturating_mul(objects_per_node));
        if let Some(small) = shares.iter().find(|share| share.slots < per_node)
            && ranks.is_none()
            && !oversubscribe
        {
            let host = names(small.place).join(" or ");
            bail!(
                "{per_node} ranks are to run on each node, and {host} has room for {}",
                small.slots
            );
        }
        for share in shares.iter_mut() {
            share.slots = if oversubscribe { per_node } else { share.slots.min(per_node) };
        }
    }
    let slots = shares.iter().map(|share| share.slots).fold(0, u32::saturating_add);
    let wanted = ranks.unwrap_or(slots);
    if wanted > slots && (!oversubscribe || per_node_limit.is_some() || shares.is_empty()) {
        bail!("{}", shortage(wanted, slots, mapping, per_node_limit));
    }
    if mapping.map_by == MapBy::Node || mapping.span {
        deal_evenly(shares, wanted.min(slots), |share| share.slots);
    } else {
        let mut left = wanted.min(slots);
        for share in shares.iter_mut() {
            share.ranks = left.min(share.slots);
            left -= share.ranks;
        }
    }
    deal_evenly(shares, wanted.saturating_sub(slots), |_| u32::MAX);
    let most = shares.iter().map(|share| share.ranks).max().unwrap_or(0);
    ensure!(most <= MAX_RANKS_PER_NODE, "PMIx cannot number {most} ranks on one node");
    Ok(())
}

fn shortage(wanted: u32, slots: u32, mapping: &Mapping, per_node: Option<u32>) -> String {
    let mut text = format!("{wanted} rank{}", if wanted == 1 { "" } else { "s" });
    if let Some(cores) = mapping.cores_per_rank {
        text += &format!(" of {cores} cores");
    }
    if let Some(per_node) = per_node {
        text += &format!(", {per_node} to a node,");
    }
    let place = if mapping.hosts.is_empty() { "" } else { " on the hosts named" };
    format!("{text} cannot fit, as there is room for {slots}{place}")
}

/// Adds `count` ranks as if one to each node in turn, while it has fewer than its `limit`.
fn deal_evenly(shares: &mut [Share], mut count: u32, limit: impl Fn(&Share) -> u32) {
    while count > 0 {
        let open = shares.iter().filter(|share| share.ranks < limit(share)).count() as u32;
        let each = (count / open.max(1)).max(1);
        for share in shares.iter_mut() {
            let added = each.min(count).min(limit(share).saturating_sub(share.ranks));
            (share.ranks, count) = (share.ranks + added, count - added);
        }
    }
}

/// Appends runs of consecutive ranks, each with its node's place.
fn number_ranks(shares: &[Share], by_node: bool, runs: &mut Vec<(usize, u32)>) {
    if !by_node {
        return runs.extend(shares.iter().map(|share| (share.place, share.ranks)));
    }
    for turn in 0..shares.iter().map(|share| share.ranks).max().unwrap_or(0) {
        runs.extend(shares.iter().filter(|share| turn < share.ranks).map(|share| (share.place, 1)));
    }
}

fn add_to_taskmap(taskmap: &mut Vec<[u32; 4]>, node: u32, ranks: u32) {
    match taskmap.last_mut() {
        Some([first, 1, each, _]) if *first == node => *each += ranks,
        Some([first, nodes, each, _]) if *first + *nodes == node && *each == ranks => *nodes += 1,
        _ => taskmap.push([node, 1, ranks, 1]),
    }
}

fn with_repeats(taskmap: Vec<[u32; 4]>) -> Vec<[u32; 4]> {
    let alike = taskmap.chunk_by(|a, b| a == b);
    alike.map(|run| [run[0][0], run[0][1], run[0][2], run.len() as u32]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::placement::hostfile::read_list;

    /// Each program is its ranks, its map-by and its hosts. Gives the node of each rank.
    fn placed(free: &[u32], programs: &[(Option<u32>, &str, &str)]) -> Result<String> {
        let candidates: Vec<_> = ('a'..)
            .zip(free)
            .map(|(name, &free_cores)| Candidate {
                names: vec![format!("{name}.site")],
                free_cores,
            })
            .collect();
        let mappings = programs.iter().map(|(_, map_by, hosts)| {
            let mut mapping = Mapping { hosts: read_list(hosts, None)?, ..Mapping::default() };
            mapping.read_map_by(map_by).map(|_| mapping)
        });
        let mappings: Vec<_> = mappings.collect::<Result<_>>()?;
        let programs = programs.iter().zip(&mappings);
        let programs: Vec<_> =
            programs.map(|(&(ranks, ..), mapping)| Program { ranks, mapping }).collect();
        let Placement { nodes, layout, .. } = place(&programs, &candidates, 0)?;
        let name =
            |rank| &candidates[nodes[layout.node_of(rank).unwrap() as usize].0].names[0][..1];
        Ok((0..layout.size()).map(name).collect())
    }

    #[test]
    fn ranks_go_where_mpirun_puts_them() {
        for (ranks, map_by, hosts, expected) in [
            (Some(4), "slot", "", "aaac"),
            (None, "core", "", "aaaccddd"),
            (Some(7), "node", "", "acdacda"),
            (Some(4), "package:SPAN", "", "aacd"),
            (Some(3), "ppr:1:node", "", "acd"),
            (None, "ppr:2:node", "D,a", "ddaa"),
            (None, "slot:PE=2", "", "acd"),
            (Some(3), "slot", "d:1,c.elsewhere", "dcc"),
            (Some(11), ":OVERSUBSCRIBE", "", "aaaabcccddd"),
        ] {
            let given = placed(&[3, 0, 2, 3], &[(ranks, map_by, hosts)]).unwrap();
            assert_eq!(given, expected, "{ranks:?} {map_by} {hosts}");
        }
    }

    #[test]
    fn each_program_has_its_own_hints_and_gets_what_the_earlier_ones_have_left() {
        let programs = [(Some(1), "slot", "b"), (Some(3), "node", ""), (None, "slot", "")];
        assert_eq!(placed(&[2, 2, 2], &programs).unwrap(), "babcac");
    }

    #[test]
    fn what_cannot_fit_is_refused_with_the_numbers() {
        for (ranks, map_by, hosts, expected) in [
            (Some(5), "slot", "", "5 ranks cannot fit, as there is room for 4"),
            (Some(3), "ppr:1:node:OVERSUBSCRIBE", "", "3 ranks, 1 to a node, cannot fit"),
            (Some(1), "slot:PE=3", "a", "1 rank of 3 cores cannot fit, as there is room for 0 on"),
            (None, "ppr:3:node", "", "3 ranks are to run on each node, and a.site has room for 2"),
            (Some(1), "slot", "z", "there is no host z"),
            (Some(2_000_000_000), "node:OVERSUBSCRIBE", "", "PMIx cannot number"),
        ] {
            let refusal = placed(&[2, 2], &[(ranks, map_by, hosts)]).unwrap_err().to_string();
            assert!(refusal.starts_with(expected), "{refusal}");
        }
    }

    #[test]
    fn a_regular_placement_of_a_million_ranks_is_one_block() {
        let candidates = vec![Candidate { names: Vec::new(), free_cores: 100 }; 10_000];
        for map_by in [MapBy::Slot, MapBy::Node] {
            let mapping = &Mapping { map_by, ..Mapping::default() };
            let placement = place(&[Program { ranks: None, mapping }], &candidates, 0).unwrap();
            assert_eq!(Vec::<[u32; 4]>::from(placement.layout).len(), 1);
        }
    }
}
