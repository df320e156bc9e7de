//! Flux's resource sets (RFC 20), and the constraints on them (RFC 31).

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use crate::model::{IdSet, hostlist};

#[derive(Debug, Default)]
pub struct ResourceSet {
    /// Each node's name and number of cores, by its broker's rank.
    pub nodes: BTreeMap<u32, (String, u32)>,
    properties: BTreeMap<String, IdSet>,
}

/// Some brokers, and the cores of each.
pub type CoreCounts = Vec<(IdSet, u32)>;

fn idset(text: &Value) -> Result<IdSet> {
    text.as_str().unwrap_or_default().parse()
}

/// What `R_lite` says, which stays short for any number of nodes that are alike.
pub fn core_counts(set: &Value) -> Result<CoreCounts> {
    let entries = set["execution"]["R_lite"].as_array().into_iter().flatten();
    entries
        .map(|entry| Ok((idset(&entry["rank"])?, idset(&entry["children"]["core"])?.len())))
        .collect()
}

impl ResourceSet {
    pub fn read(set: &Value) -> Result<Self> {
        let execution = &set["execution"];
        let counts = core_counts(set)?;
        let cores = counts
            .iter()
            .flat_map(|(brokers, cores)| brokers.iter().map(|broker| (broker, *cores)));
        let cores: BTreeMap<_, _> = cores.collect();
        let lists = Option::<Vec<String>>::deserialize(&execution["nodelist"])?.unwrap_or_default();
        let hosts = hostlist::expand(&lists.join(","))?;
        ensure!(hosts.len() == cores.len(), "{} names for {} nodes", hosts.len(), cores.len());
        let nodes =
            cores.into_iter().zip(hosts).map(|((broker, cores), host)| (broker, (host, cores)));
        let properties = execution["properties"].as_object().into_iter().flatten();
        let properties = properties.map(|(name, brokers)| Ok((name.clone(), idset(brokers)?)));
        Ok(Self { nodes: nodes.collect(), properties: properties.collect::<Result<_>>()? })
    }

    pub fn brokers(&self) -> IdSet {
        self.nodes.keys().copied().collect()
    }

    pub fn subtract(&mut self, taken: &CoreCounts) {
        for (brokers, count) in taken {
            for range in brokers.ranges() {
                for (_, (_, cores)) in self.nodes.range_mut(range) {
                    *cores = cores.saturating_sub(*count);
                }
            }
        }
    }

    /// Keeps the nodes that meet a constraint. Null is met by all.
    pub fn restrict(&mut self, constraint: &Value) -> Result<()> {
        let meeting =
            self.meeting(constraint).with_context(|| format!("the constraint {constraint}"))?;
        self.nodes.retain(|&broker, _| meeting.contains(broker));
        Ok(())
    }

    fn meeting(&self, constraint: &Value) -> Result<IdSet> {
        let mut meeting = self.brokers();
        for (operator, terms) in constraint.as_object().into_iter().flatten() {
            let terms = terms.as_array().context("it is malformed")?;
            let sets = terms.iter().map(|term| self.meeting_term(operator, term));
            let sets: Vec<_> = sets.collect::<Result<_>>()?;
            let all_of =
                || sets.iter().fold(meeting.clone(), |so_far, set| so_far.intersection(set));
            meeting = match operator.as_str() {
                "and" | "properties" => all_of(),
                "not" => meeting.without(&all_of()),
                _ if sets.is_empty() => meeting,
                _ => meeting
                    .without(&sets.iter().fold(meeting.clone(), |rest, set| rest.without(set))),
            };
        }
        Ok(meeting)
    }

    fn meeting_term(&self, operator: &str, term: &Value) -> Result<IdSet> {
        let text = term.as_str().unwrap_or_default();
        let having = |property: &str| self.properties.get(property).cloned().unwrap_or_default();
        Ok(match (operator, text.strip_prefix('^')) {
            ("ranks", _) => idset(term)?,
            ("properties", None) => having(text),
            ("properties", Some(property)) => self.brokers().without(&having(property)),
            ("hostlist", _) => {
                let hosts: HashSet<_> = hostlist::expand(text)?.into_iter().collect();
                let named = self.nodes.iter().filter(|(_, (host, _))| hosts.contains(host));
                named.map(|(&broker, _)| broker).collect()
            }
            _ => self.meeting(term)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn constraints_select_the_nodes_that_flux_would() {
        let set = json!({ "execution": {
            "R_lite": [{ "rank": "0,2-3", "children": { "core": "0-3" } }, { "rank": "1", "children": { "core": "0" } }],
            "nodelist": ["n[0-3]"],
            "properties": { "big": "2-3" },
        } });
        for (constraint, brokers, cores) in [
            (json!(null), "0-3", 13),
            (json!({ "properties": ["^big"] }), "0-1", 5),
            (
                json!({ "and": [{ "properties": ["big"] }, { "not": [{ "ranks": ["3"] }] }] }),
                "2",
                4,
            ),
            (json!({ "or": [{ "hostlist": ["n1", "n9"] }, { "ranks": ["3"] }] }), "1,3", 5),
        ] {
            let mut set = ResourceSet::read(&set).unwrap();
            set.restrict(&constraint).unwrap();
            assert_eq!(
                (
                    set.brokers().to_string().as_str(),
                    set.nodes.values().map(|node| node.1).sum::<u32>()
                ),
                (brokers, cores)
            );
        }
    }
}
