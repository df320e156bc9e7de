//! Reads the values of mpirun's `--map-by`, `--rank-by` and `--bind-to`.

use anyhow::{Context, Result, bail, ensure};

use crate::model::{BindTo, MapBy, Mapping, Object, RankBy};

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

fn words(text: &str) -> Vec<String> {
    text.split([':', ',']).map(|word| word.trim().to_lowercase()).collect()
}

fn positive(word: &str) -> Result<u32> {
    let number = word.trim().parse().ok().filter(|&number| number > 0);
    number.with_context(|| format!("{word:?} is not a positive number"))
}

impl Mapping {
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
