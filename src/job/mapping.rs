//! Where a program's ranks are to run, in mpirun's words: `--host`, `--map-by`, `--rank-by` and
//! `--bind-to`, which are also the hints of `MPI_Comm_spawn`.

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use super::hostfile::HostSlots;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Mapping {
    /// The only hosts to use, in this order. Empty for any.
    pub hosts: Vec<HostSlots>,
    /// Hosts to use besides the job's own.
    pub added_hosts: Vec<HostSlots>,
    pub map_by: MapBy,
    /// `SPAN`: all nodes get about as many ranks.
    pub span: bool,
    /// `PE=n`.
    pub cores_per_rank: Option<u32>,
    pub oversubscribe: Option<bool>,
    pub rank_by: Option<RankBy>,
    pub bind_to: Option<BindTo>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum MapBy {
    /// Each node is filled before the next is begun.
    #[default]
    Slot,
    Node,
    /// As `Slot`, and within a node the ranks are shared out among these.
    Object(Object),
    /// `ppr`: so many ranks on each object, or on each node. A node has `objects_per_node` of them.
    PerResource {
        ranks: u32,
        object: Option<Object>,
        objects_per_node: u32,
    },
}

/// A part of a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Object {
    Package,
    Numa,
    L3Cache,
    L2Cache,
    L1Cache,
    Core,
    HwThread,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum RankBy {
    /// A node's ranks are consecutive, and take its objects in turn.
    Slot,
    /// An object's ranks are consecutive too.
    Fill,
    Node,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum BindTo {
    None,
    Object(Object),
}

/// The words of mpirun's that are understood, and not implemented.
pub type Unimplemented = Vec<String>;

impl Object {
    fn named(word: &str) -> Option<Self> {
        Some(match word {
            "package" | "socket" => Self::Package,
            "numa" => Self::Numa,
            "l3cache" => Self::L3Cache,
            "l2cache" => Self::L2Cache,
            "l1cache" => Self::L1Cache,
            "core" => Self::Core,
            "hwthread" => Self::HwThread,
            _ => return None,
        })
    }
}

impl MapBy {
    pub fn per_node(ranks: u32) -> Self {
        Self::PerResource { ranks, object: None, objects_per_node: 1 }
    }

    pub fn is_per_resource(self) -> bool {
        matches!(self, Self::PerResource { .. })
    }

    /// What the ranks of one node are shared out among.
    pub fn object(self) -> Option<Object> {
        match self {
            Self::Object(object) => Some(object),
            Self::PerResource { object, .. } => object,
            Self::Slot | Self::Node => None,
        }
    }
}

fn words(text: &str) -> Vec<String> {
    text.split([':', ',']).map(|word| word.trim().to_lowercase()).collect()
}

fn positive(word: &str) -> Result<u32> {
    let number = word.trim().parse().ok().filter(|&number| number > 0);
    number.with_context(|| format!("{word:?} is not a positive number"))
}

impl Mapping {
    pub fn cores_per_rank(&self) -> u32 {
        self.cores_per_rank.unwrap_or(1)
    }

    /// Reads `POLICY[:MODIFIER]...`. Open MPI passes its `ppr` hint on without the word itself.
    pub fn read_map_by(&mut self, text: &str) -> Result<Unimplemented> {
        let (words, mut unimplemented) = (words(text), Vec::new());
        let words: Vec<_> = words.iter().map(String::as_str).collect();
        let words = words.strip_prefix(&["ppr"]).unwrap_or(&words);
        let modifiers = match words {
            [count, object, rest @ ..] if count.starts_with(|c: char| c.is_ascii_digit()) => {
                let known = Object::named(object);
                ensure!(known.is_some() || *object == "node", "{object:?} is no part of a node");
                self.map_by = MapBy::PerResource {
                    ranks: positive(count)?,
                    object: known,
                    objects_per_node: 1,
                };
                rest
            }
            [policy, rest @ ..] => {
                match (*policy, Object::named(policy)) {
                    ("", _) => {}
                    ("slot", _) => self.map_by = MapBy::Slot,
                    ("node", _) => self.map_by = MapBy::Node,
                    (_, Some(object)) => self.map_by = MapBy::Object(object),
                    ("seq" | "rankfile" | "dist", _) => unimplemented.push(policy.to_string()),
                    _ if policy.starts_with("pe-list=") => return Ok(vec!["pe-list".into()]),
                    _ => bail!("use slot, core, node, package, numa or ppr:N:OBJECT"),
                }
                rest
            }
            [] => bail!("use ppr:N:OBJECT"),
        };
        for modifier in modifiers {
            match modifier.split_once('=').unwrap_or((modifier, "")) {
                ("pe", count) => self.cores_per_rank = Some(positive(count)?),
                ("oversubscribe", "") => self.oversubscribe = Some(true),
                ("nooversubscribe", "") => self.oversubscribe = Some(false),
                ("span", "") => self.span = true,
                ("" | "corecpus" | "inherit" | "noinherit", "") => {}
                (name @ ("nolocal" | "hwtcpus" | "file" | "ordered" | "device"), _) => {
                    unimplemented.push(name.to_owned())
                }
                _ => bail!("{modifier:?} is no modifier; use PE=n, SPAN or OVERSUBSCRIBE"),
            }
        }
        Ok(unimplemented)
    }

    pub fn read_rank_by(&mut self, text: &str) -> Result<Unimplemented> {
        self.rank_by = Some(match text.trim().to_lowercase().as_str() {
            "slot" => RankBy::Slot,
            "fill" | "core" => RankBy::Fill,
            "node" => RankBy::Node,
            "span" => return Ok(vec!["span".into()]),
            _ => bail!("use slot, node or fill"),
        });
        Ok(Vec::new())
    }

    pub fn read_bind_to(&mut self, text: &str) -> Result<Unimplemented> {
        const MODIFIERS: [&str; 3] = ["overload-allowed", "no-overload", "if-supported"];
        let words = words(text);
        let (target, modifiers) = words.split_first().context("it is empty")?;
        self.bind_to = Some(match (target.as_str(), Object::named(target)) {
            ("none", _) => BindTo::None,
            ("slot", _) => BindTo::Object(Object::Core),
            (_, Some(object)) => BindTo::Object(object),
            _ => bail!("use none, hwthread, core, l1cache, l2cache, l3cache, numa or package"),
        });
        Ok(modifiers.iter().filter(|word| !MODIFIERS.contains(&word.as_str())).cloned().collect())
    }

    /// Completes a `ppr`, given how many objects of a kind a node has.
    pub fn count_objects(&mut self, count: impl FnOnce(Object) -> u32) {
        if let MapBy::PerResource { object: Some(object), objects_per_node, .. } = &mut self.map_by
        {
            *objects_per_node = count(*object).max(1);
        }
    }

    /// Whether any cores will do, wherever they are.
    pub fn is_indifferent(&self) -> bool {
        self.hosts.is_empty()
            && self.added_hosts.is_empty()
            && matches!(self.map_by, MapBy::Slot | MapBy::Object(_))
            && !self.span
            && self.rank_by != Some(RankBy::Node)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<(Mapping, Unimplemented)> {
        let mut mapping = Mapping::default();
        mapping.read_map_by(text).map(|unimplemented| (mapping, unimplemented))
    }

    #[test]
    fn map_by_is_read_as_people_and_open_mpi_write_it() {
        for text in ["ppr:2:node", "PPR:2:NODE", "2:node", " ppr: 2 :node:"] {
            assert_eq!(read(text).unwrap().0.map_by, MapBy::per_node(2), "{text}");
        }
        for text in ["socket:PE=3:oversubscribe", "Package:pe=3,OVERSUBSCRIBE"] {
            let (mapping, _) = read(text).unwrap();
            let given = (mapping.map_by, mapping.cores_per_rank, mapping.oversubscribe);
            assert_eq!(given, (MapBy::Object(Object::Package), Some(3), Some(true)));
        }
        assert_eq!(read(":OVERSUBSCRIBE").unwrap().0.map_by, MapBy::Slot);
        assert_eq!(read("seq:nolocal").unwrap().1, ["seq", "nolocal"]);
    }

    #[test]
    fn a_mistyped_one_is_refused() {
        for text in ["nodes", "ppr", "ppr:2", "ppr:0:node", "ppr:1:rack", "slot:PE=x", "node:fast"]
        {
            assert!(read(text).is_err(), "{text}");
        }
    }
}
