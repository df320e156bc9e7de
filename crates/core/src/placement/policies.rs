//! Reads the values of mpirun's `--map-by`, `--rank-by` and `--bind-to`.

use anyhow::{Context, Result, bail, ensure};

use crate::job::{BindTo, MapBy, Mapping, Object, RankBy};
use crate::notation::IdSet;

/// The one of `words` that equals `word`, or else the only one that begins with it. mpirun accepts such
/// abbreviations too.
fn unabbreviated(word: &str, words: &[&'static str]) -> Option<&'static str> {
    let mut begun = words.iter().copied().filter(|known| known.starts_with(word));
    words
        .iter()
        .copied()
        .find(|known| *known == word)
        .or(begun.next().filter(|_| begun.next().is_none()))
}

fn object_named(word: &str) -> Option<Object> {
    let word = match word {
        "socket" | "skt" => "package",
        "thread" => "hwthread",
        word => unabbreviated(word, &Object::ALL.map(Object::name))?,
    };
    Object::ALL.into_iter().find(|kind| kind.name() == word)
}

/// Each word in lower case, with its value as given. Open MPI 4 took commas between modifiers.
fn words(text: &str) -> Vec<(String, &str)> {
    let parts = text.split(':').flat_map(|part| {
        let is_whole =
            ["pe-list=", "file="].iter().any(|key| part.trim().to_lowercase().starts_with(key));
        part.splitn(if is_whole { 1 } else { usize::MAX }, ',')
    });
    let pairs = parts.map(|part| part.split_once('=').unwrap_or((part, "")));
    pairs.map(|(word, value)| (word.trim().to_lowercase(), value.trim())).collect()
}

fn positive(word: &str) -> Result<u32> {
    let number = word.trim().parse().ok().filter(|&number| number > 0);
    number.with_context(|| format!("{word:?} is not a positive number"))
}

const POLICIES: &str =
    "use slot, node, core, package, numa, ppr:N:OBJECT, pe-list=CPUS or rankfile";

const MODIFIERS: [&str; 11] = [
    "pe",
    "oversubscribe",
    "nooversubscribe",
    "span",
    "hwtcpus",
    "corecpus",
    "nolocal",
    "ordered",
    "file",
    "inherit",
    "noinherit",
];

impl Mapping {
    /// Reads `POLICY[:MODIFIER]...`. Open MPI passes on its `ppr` hint as `N:OBJECT`, without `ppr:` before
    /// it.
    pub fn read_map_by(&mut self, text: &str) -> Result<()> {
        let words = words(text);
        let modifiers = match words.strip_prefix(&[("ppr".to_owned(), "")]).unwrap_or(&words) {
            [(count, _), (object, _), rest @ ..]
                if count.starts_with(|c: char| c.is_ascii_digit()) =>
            {
                let (ranks, known) = (positive(count)?, object_named(object));
                ensure!(known.is_some() || object == "node", "{object:?} is no part of a node");
                self.map_by = MapBy::PerResource { ranks, object: known, objects_per_node: 1 };
                rest
            }
            [(policy, _), rest @ ..] if policy.is_empty() => rest,
            [(policy, value), rest @ ..] => {
                self.read_policy(policy, value)?;
                rest
            }
            [] => bail!("use ppr:N:OBJECT"),
        };
        for (word, value) in modifiers.iter().filter(|(word, _)| !word.is_empty()) {
            match (unabbreviated(word, &MODIFIERS), *value) {
                (Some("pe"), count) => self.cpus_per_rank = Some(positive(count)?),
                (Some("file"), path) => self.file = Some(path.to_owned()),
                (Some("oversubscribe"), "") => self.oversubscribe = Some(true),
                (Some("nooversubscribe"), "") => self.oversubscribe = Some(false),
                (Some("span"), "") => self.span = true,
                (Some("hwtcpus"), "") => self.uses_hwthreads = true,
                (Some("corecpus"), "") => self.uses_hwthreads = false,
                (Some("nolocal"), "") => self.no_local = true,
                (Some("ordered"), "") => self.ordered = true,
                (Some("inherit" | "noinherit"), "") => {}
                _ => bail!("{word:?} is no modifier; use PE=n, SPAN, HWTCPUS or OVERSUBSCRIBE"),
            }
        }
        Ok(())
    }

    fn read_policy(&mut self, word: &str, value: &str) -> Result<()> {
        let others = ["slot", "node", "pe-list", "rankfile", "seq", "dist"];
        self.map_by = match (unabbreviated(word, &others), object_named(word)) {
            (None, Some(object)) => MapBy::Object(object),
            (Some("slot"), None) => MapBy::Slot,
            (Some("node"), None) => MapBy::Node,
            (Some("rankfile"), None) => MapBy::RankFile,
            (Some("pe-list"), None) => {
                let entry =
                    |text: &str| text.trim().parse().ok().filter(|set: &IdSet| !set.is_empty());
                let entries = value.split(',').map(entry).collect::<Option<_>>();
                self.pe_list = entries.with_context(|| format!("{value:?} is no list of CPUs"))?;
                MapBy::PeList
            }
            (Some(policy), None) => bail!("{policy} is not supported; {POLICIES}"),
            _ => bail!(POLICIES),
        };
        Ok(())
    }

    pub fn read_rank_by(&mut self, text: &str) -> Result<()> {
        let word = text.trim().to_lowercase();
        self.rank_by =
            Some(match unabbreviated(&word, &["slot", "fill", "core", "node", "span"]) {
                Some("slot") => RankBy::Slot,
                Some("fill" | "core") => RankBy::Fill,
                Some("node") => RankBy::Node,
                Some("span") => RankBy::Span,
                _ => bail!("use slot, node, fill or span"),
            });
        Ok(())
    }

    pub fn read_bind_to(&mut self, text: &str) -> Result<()> {
        let words = words(text);
        let ((target, _), modifiers) = words.split_first().context("it is empty")?;
        match (target.as_str(), object_named(target)) {
            ("", _) if !modifiers.is_empty() => {}
            ("none", _) => self.bind_to = Some(BindTo::None),
            ("slot", _) => self.bind_to = Some(BindTo::Object(Object::Core)),
            (_, Some(object)) => self.bind_to = Some(BindTo::Object(object)),
            _ => bail!("use none, hwthread, core, l1cache, l2cache, l3cache, numa or package"),
        }
        for (word, _) in modifiers {
            match unabbreviated(word, &["overload-allowed", "no-overload", "if-supported"]) {
                Some("if-supported") => {}
                Some(word) => self.overload = word == "overload-allowed",
                None => bail!("{word:?} is no modifier; use overload-allowed or if-supported"),
            }
        }
        Ok(())
    }

    /// Removes the hints that a spawn cannot follow, and returns their names. Only mpiexec supports them,
    /// as they need every node's topology or a file.
    pub fn keep_to_spawn_hints(&mut self) -> Vec<&'static str> {
        let dropped = [
            (self.map_by == MapBy::PeList, "map_by=pe-list"),
            (self.map_by == MapBy::RankFile, "map_by=rankfile"),
            (std::mem::take(&mut self.no_local), "map_by=nolocal"),
            (std::mem::take(&mut self.ordered), "map_by=ordered"),
            (self.file.take().is_some(), "map_by=file"),
            (self.rank_by.take_if(|by| *by == RankBy::Span).is_some(), "rank_by=span"),
        ];
        if matches!(self.map_by, MapBy::PeList | MapBy::RankFile) {
            self.map_by = MapBy::Slot;
        }
        dropped.into_iter().filter_map(|(was_given, name)| was_given.then_some(name)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Mapping> {
        let mut mapping = Mapping::default();
        mapping.read_map_by(text).map(|()| mapping)
    }

    #[test]
    fn map_by_is_read_as_people_and_open_mpi_write_it() {
        for text in ["ppr:2:node", "PPR:2:NODE", "2:node", " ppr: 2 :node:"] {
            assert_eq!(read(text).unwrap().map_by, MapBy::per_node(2), "{text}");
        }
        for text in ["socket:PE=3:oversubscribe", "Package:pe=3,OVERSUBSCRIBE", "pack:pe=3:oversub"]
        {
            let mapping = read(text).unwrap();
            let given = (mapping.map_by, mapping.cpus_per_rank, mapping.oversubscribe);
            assert_eq!(given, (MapBy::Object(Object::Package), Some(3), Some(true)));
        }
        assert_eq!(read(":OVERSUBSCRIBE").unwrap().map_by, MapBy::Slot);
        assert_eq!(read("rankfile:FILE=My,Ranks").unwrap().file.unwrap(), "My,Ranks");
        assert_eq!(
            read("pe-list=1,2:nolocal").unwrap().keep_to_spawn_hints(),
            ["map_by=pe-list", "map_by=nolocal"]
        );
    }

    #[test]
    fn a_mistyped_one_is_refused() {
        for text in [
            "nodes",
            "ppr",
            "ppr:2",
            "ppr:0:node",
            "ppr:1:rack",
            "slot:PE=x",
            "node:fast",
            "n",
            "seq",
        ] {
            assert!(read(text).is_err(), "{text}");
        }
    }
}
