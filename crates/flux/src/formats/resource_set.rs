//! Flux's resource sets (RFC 20), and the constraints on them (RFC 31).

use std::collections::{BTreeMap, HashSet};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use flux_pmix_core::notation::{IdSet, hostlist};
use serde::Deserialize;
use serde_json::{Value, json};

/// The time in seconds since the epoch, which is how Flux gives an expiration.
pub fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

/// When the job's time is up, if ever.
pub fn expiration(info: &Value) -> Option<f64> {
    info["R"]["execution"]["expiration"].as_f64().filter(|&time| time > 0.0)
}

/// How long from now the job's time is up, if it is not yet.
pub fn time_left(info: &Value) -> Option<Duration> {
    Duration::try_from_secs_f64(expiration(info)? - now()).ok()
}

#[derive(Debug, Default)]
pub struct ResourceSet {
    /// By the rank of each node's broker.
    pub nodes: BTreeMap<u32, NodeResources>,
    pub properties: BTreeMap<String, IdSet>,
}

#[derive(Clone, Debug, Default)]
pub struct NodeResources {
    pub host: String,
    /// Logical indexes in the broker's topology.
    pub cores: IdSet,
    pub gpus: IdSet,
}

/// Pairs of a set of broker ranks and the cores on each of those brokers.
pub type CoreSets = Vec<(IdSet, IdSet)>;

fn idset(text: &Value) -> Result<IdSet> {
    text.as_str().unwrap_or_default().parse()
}

/// The cores of a resource set, grouped as in its `R_lite`, which stays short for any number of nodes
/// that are alike.
pub fn core_sets(set: &Value) -> Result<CoreSets> {
    children(set, "core")
}

fn children(set: &Value, kind: &str) -> Result<Vec<(IdSet, IdSet)>> {
    let entries = set["execution"]["R_lite"].as_array().into_iter().flatten();
    entries.map(|entry| Ok((idset(&entry["rank"])?, idset(&entry["children"][kind])?))).collect()
}

impl ResourceSet {
    pub fn read(set: &Value) -> Result<Self> {
        let (execution, mut nodes) = (&set["execution"], BTreeMap::new());
        for ((brokers, cores), (_, gpus)) in core_sets(set)?.into_iter().zip(children(set, "gpu")?)
        {
            let node = NodeResources { host: String::new(), cores, gpus };
            nodes.extend(brokers.iter().map(|broker| (broker, node.clone())));
        }
        let lists = Option::<Vec<String>>::deserialize(&execution["nodelist"])?.unwrap_or_default();
        let hosts = hostlist::expand(&lists.join(","))?;
        ensure!(hosts.len() == nodes.len(), "{} names for {} nodes", hosts.len(), nodes.len());
        nodes.values_mut().zip(hosts).for_each(|(node, host)| node.host = host);
        let properties = execution["properties"].as_object().into_iter().flatten();
        let properties = properties.map(|(name, brokers)| Ok((name.clone(), idset(brokers)?)));
        Ok(Self { nodes, properties: properties.collect::<Result<_>>()? })
    }

    pub fn brokers(&self) -> IdSet {
        self.nodes.keys().copied().collect()
    }

    pub fn subtract(&mut self, taken: &CoreSets) {
        for (brokers, cores) in taken {
            for range in brokers.ranges() {
                self.nodes.range_mut(range).for_each(|(_, node)| node.cores.remove_all(cores));
            }
        }
    }

    /// Keeps just these cores, and their nodes.
    pub fn keep(&mut self, kept: &CoreSets) {
        self.nodes.retain(|&broker, node| {
            let entry = kept.iter().find(|(brokers, _)| brokers.contains(broker));
            entry.map(|(_, cores)| node.cores = node.cores.intersection(cores)).is_some()
        });
    }

    /// The resource set as Flux writes it. An `expiration` of 0 means never.
    pub fn to_json(&self, expiration: f64) -> Value {
        let mut alike = BTreeMap::<_, IdSet>::new();
        for (&broker, node) in &self.nodes {
            alike
                .entry((node.cores.to_string(), node.gpus.to_string()))
                .or_default()
                .insert(broker);
        }
        let entries = alike.into_iter().map(|((cores, gpus), brokers)| {
            let children =
                [("core", cores), ("gpu", gpus)].into_iter().filter(|(_, ids)| !ids.is_empty());
            json!({ "rank": brokers.to_string(), "children": children.collect::<Value>() })
        });
        let hosts = hostlist::compress(self.nodes.values().map(|node| node.host.as_str()));
        let entries: Value = entries.collect();
        json!({ "version": 1, "execution": { "R_lite": entries, "nodelist": [hosts], "starttime": 0.0, "expiration": expiration } })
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
                let named = self.nodes.iter().filter(|(_, node)| hosts.contains(&node.host));
                named.map(|(&broker, _)| broker).collect()
            }
            _ => self.meeting(term)?,
        })
    }
}

#[cfg(test)]
mod tests {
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
                    set.nodes.values().map(|node| node.cores.len()).sum::<u32>()
                ),
                (brokers, cores)
            );
        }
    }
}
