//! Places the ranks of some programs on nodes, and on their CPUs where those are known.

use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};

use super::candidates::{Candidate, Directory};
use super::numbering;
use super::rankfile::RankLine;
use super::shares::{self, Share};
use crate::job::{App, Layout, MapBy, Mapping};
use crate::machine::Binding;

#[derive(Clone, Copy)]
pub struct Program<'a> {
    pub ranks: u32,
    pub mapping: &'a Mapping,
    /// If it is mapped by a rank file, the lines of all the job's ranks.
    pub rank_file: &'a [RankLine],
}

impl<'a> From<&'a App> for Program<'a> {
    fn from(app: &'a App) -> Self {
        Self { ranks: app.ranks.len(), mapping: &app.mapping, rank_file: &[] }
    }
}

#[derive(Debug, PartialEq)]
pub struct Placement {
    /// The nodes that have ranks, in the order of the candidates.
    pub nodes: Vec<UsedNode>,
    /// The layout's node numbers are indexes into `nodes`.
    pub layout: Layout,
    pub oversubscribed: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct UsedNode {
    /// The node's index among the candidates.
    pub place: usize,
    /// How many CPUs the node's ranks ask for in all.
    pub cpus: u32,
    /// The ranks' bindings, in pieces, so that nodes with equal bindings can share one copy.
    bindings: Vec<Rc<[Binding]>>,
}

impl UsedNode {
    /// The bindings of the node's ranks in ascending order. There are none unless its cores are known.
    pub fn bindings(&self) -> impl Iterator<Item = &Binding> {
        self.bindings.iter().flat_map(|piece| piece.iter())
    }
}

/// How many ranks mpirun starts when it is given no number.
pub fn default_count(mapping: &Mapping, candidates: &[Candidate]) -> u32 {
    if mapping.map_by == MapBy::PeList {
        return mapping.pe_list.len() as u32;
    }
    let shares = shares::for_usable_nodes(mapping, candidates, &Directory::of(candidates), 0);
    let sum = |count: &dyn Fn(&Share, &Candidate) -> u32| {
        shares
            .iter()
            .map(|share| count(share, &candidates[share.place]))
            .fold(0, u32::saturating_add)
    };
    let with_cpus = |share: &Share, node: &Candidate| match (&node.cores, mapping.cpus_per_rank()) {
        (Some(cores), each @ 2..) => cores.count(mapping.cpu_kind()) / each,
        _ => share.slots,
    };
    match mapping.map_by.is_per_resource() {
        true => sum(&|_, node| shares::per_node(mapping, node).unwrap_or(0)),
        false => sum(&with_cpus).min(sum(&|share, _| share.slots)).max(1),
    }
}

/// Places the ranks of `programs`. One that names no hosts takes the candidates in order, from the index
/// `first` on.
pub fn place(programs: &[Program], candidates: &[Candidate], first: usize) -> Result<Placement> {
    let (directory, mut left) = (Directory::of(candidates), candidates.to_vec());
    let mut used: Vec<_> =
        (0..left.len()).map(|place| UsedNode { place, ..UsedNode::default() }).collect();
    let (mut runs, mut first_rank, mut oversubscribed) = (Vec::new(), 0, false);
    for &Program { ranks, mapping, rank_file } in programs {
        if let Some(host) = directory.first_unknown(mapping) {
            bail!("there is no host {host}");
        }
        let mut shares = shares::for_usable_nodes(mapping, &left, &directory, first);
        if mapping.map_by == MapBy::RankFile {
            let lines = (first_rank..first_rank + ranks).map(|rank| {
                let line = rank_file.get(rank as usize).context("the rank file lacks it");
                let share = line
                    .and_then(|line| share_of(line, mapping, &mut shares, &directory, &mut left));
                share.with_context(|| format!("rank {rank}"))
            });
            shares = lines.collect::<Result<_>>()?;
            runs.extend(shares.iter().map(|share| (share.place, 1)));
        } else {
            shares::fill(&mut shares, ranks, mapping, &mut left)?;
            shares.retain(|share| share.ranks > 0);
            runs.extend(numbering::runs(&shares, mapping));
        }
        for Share { place, ranks, bindings, .. } in shares {
            let slots = ranks.saturating_mul(shares::slots_per_rank(mapping, &left[place]));
            oversubscribed |= slots > left[place].slots;
            left[place].slots = left[place].slots.saturating_sub(slots);
            used[place].cpus =
                used[place].cpus.saturating_add(ranks.saturating_mul(mapping.cpus_per_rank()));
            used[place].bindings.push(bindings);
        }
        first_rank += ranks;
    }
    used.retain(|node| node.cpus > 0);
    let index = |place| used.partition_point(|node| node.place < place) as u32;
    let taskmap = numbering::taskmap(runs.into_iter().map(|(place, ranks)| (index(place), ranks)));
    let layout = Layout::try_from(taskmap).context("there is no slot for a rank")?;
    Ok(Placement { nodes: used, layout, oversubscribed })
}

/// The share of a single rank of a rank file, which takes a slot from one of the `open` ones.
fn share_of(
    line: &RankLine,
    mapping: &Mapping,
    open: &mut [Share],
    directory: &Directory,
    nodes: &mut [Candidate],
) -> Result<Share> {
    let (places, host) = (directory.places_of(&line.host), &line.host);
    let of_host = open.iter_mut().find(|share| places.contains(&share.place));
    let of_host =
        of_host.with_context(|| format!("{host} is not one of the hosts that can be used here"))?;
    of_host.ranks += 1;
    ensure!(
        of_host.ranks <= of_host.slots || mapping.oversubscribe == Some(true),
        "{host} has room for {}",
        of_host.slots
    );
    let cores = nodes[of_host.place].cores.as_mut().context("its node's topology is not known")?;
    let binding = cores.take_slots(&line.slots, mapping).with_context(|| format!("on {host}"))?;
    Ok(Share::of_one(of_host.place, binding))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machine::{Cores, Machine};
    use crate::notation::IdSet;
    use crate::placement::hostfile::read_list;

    /// Each program is its ranks, its map-by and its hosts. Gives the node of each rank.
    fn placed(free: &[u32], programs: &[(Option<u32>, &str, &str)]) -> Result<String> {
        let candidates: Vec<_> = ('a'..)
            .zip(free)
            .map(|(name, &free_cores)| Candidate::counted(vec![format!("{name}.site")], free_cores))
            .collect();
        let mappings = programs.iter().map(|(_, map_by, hosts)| {
            let mut mapping = Mapping { hosts: read_list(hosts, None)?, ..Mapping::default() };
            mapping.read_map_by(map_by).map(|_| mapping)
        });
        let mappings: Vec<_> = mappings.collect::<Result<_>>()?;
        let programs = programs.iter().zip(&mappings);
        let programs: Vec<_> = programs
            .map(|(&(ranks, ..), mapping)| Program {
                ranks: ranks.unwrap_or(default_count(mapping, &candidates)),
                mapping,
                rank_file: &[],
            })
            .collect();
        let Placement { nodes, layout, .. } = place(&programs, &candidates, 0)?;
        let name =
            |rank| &candidates[nodes[layout.node_of(rank).unwrap() as usize].place].names[0][..1];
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
        let programs = [(Some(1), "slot", "b"), (Some(3), "node", ""), (Some(2), "slot", "")];
        assert_eq!(placed(&[2, 2, 2], &programs).unwrap(), "babcac");
    }

    #[test]
    fn what_cannot_fit_is_refused_with_the_numbers() {
        for (ranks, map_by, hosts, expected) in [
            (Some(5), "slot", "", "5 ranks cannot fit, as there is room for 4"),
            (Some(3), "ppr:1:node:OVERSUBSCRIBE", "", "3 ranks, 1 to a node, cannot fit"),
            (Some(1), "slot:PE=3", "a", "1 rank of 3 cores cannot fit, as there is room for 0 on"),
            (None, "ppr:3:node", "", "6 ranks, 3 to a node, cannot fit, as there is room for 4"),
            (Some(1), "slot", "z", "there is no host z"),
            (Some(2_000_000_000), "node:OVERSUBSCRIBE", "", "PMIx cannot number"),
        ] {
            let refusal = placed(&[2, 2], &[(ranks, map_by, hosts)]).unwrap_err().to_string();
            assert!(refusal.starts_with(expected), "{refusal}");
        }
    }

    #[test]
    fn a_regular_placement_of_a_million_ranks_is_one_block() {
        let candidates = vec![Candidate::counted(Vec::new(), 100); 10_000];
        let cores = Some(Cores::new(&Machine::flat(100), &IdSet::below(100), None));
        let known = vec![Candidate { cores, ..candidates[0].clone() }; 10_000];
        for (map_by, candidates) in
            [(MapBy::Slot, &candidates), (MapBy::Node, &candidates), (MapBy::Node, &known)]
        {
            let mapping = &Mapping { map_by, ..Mapping::default() };
            let placement =
                place(&[Program { ranks: 1_000_000, mapping, rank_file: &[] }], candidates, 0)
                    .unwrap();
            assert_eq!(Vec::<[u32; 4]>::from(placement.layout).len(), 1);
        }
    }
}
