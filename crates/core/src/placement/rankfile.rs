//! mpirun's rank file, whose lines read `rank 3=node1 slot=1:0-2`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};

use super::hostfile;
use crate::job::SlotList;
use crate::notation::IdSet;

#[derive(Clone, Debug, PartialEq)]
pub struct RankLine {
    pub host: String,
    /// Empty for a rank that is not bound.
    pub slots: Vec<SlotList>,
}

/// Returns a line for each rank from 0 on.
pub fn read(text: &str) -> Result<Vec<RankLine>> {
    let mut ranks = BTreeMap::new();
    for (number, line) in hostfile::lines(text) {
        let (rank, line) =
            read_line(&line.to_lowercase()).with_context(|| format!("line {number}"))?;
        ensure!(ranks.insert(rank, line).is_none(), "line {number}: rank {rank} is named again");
    }
    let missing = (0..).zip(ranks.keys()).find(|(expected, rank)| expected != *rank);
    match missing {
        Some((rank, _)) => bail!("it lacks rank {rank}"),
        None if ranks.is_empty() => bail!("it names no rank"),
        None => Ok(ranks.into_values().collect()),
    }
}

fn read_line(line: &str) -> Result<(u32, RankLine)> {
    const FORM: &str = "write it as: rank 0=HOST slot=PACKAGE:CORES";
    let (rank, rest) =
        line.strip_prefix("rank").and_then(|rest| rest.split_once('=')).context(FORM)?;
    let (host, slots) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
    let slots: String = slots.split_whitespace().collect();
    let lists = match slots.split_once('=') {
        Some(("slot" | "slots", lists)) => {
            lists.split(';').map(read_slots).collect::<Result<Vec<_>>>()?
        }
        None if slots.is_empty() => Vec::new(),
        _ => bail!(FORM),
    };
    let host = host.rsplit('@').next().unwrap_or(host).to_owned();
    Ok((rank.trim().parse().ok().context(FORM)?, RankLine { host, slots: lists.concat() }))
}

/// Reads `0-3`, `1:0-3`, `1:*`, `0:1,1:2` or `P1`.
fn read_slots(text: &str) -> Result<Vec<SlotList>> {
    let refusal = || format!("{text:?} is no list of cores, nor PACKAGE:CORES");
    let (mut lists, mut package) = (Vec::new(), None);
    let (bare, names_packages) =
        (text.trim_start_matches(['p', 's']), text.starts_with(['p', 's']));
    for entry in bare.split(',') {
        let (of_package, cpus) = match entry.split_once(':') {
            Some((number, cpus)) => (Some(number), cpus),
            None if names_packages && !bare.contains(':') => (Some(entry), "*"),
            None => (None, entry),
        };
        package = of_package.map(str::parse).transpose().ok().with_context(refusal)?.or(package);
        let numbers =
            || cpus.parse::<IdSet>().ok().filter(|set| !set.is_empty()).with_context(refusal);
        lists.push(SlotList { package, cpus: (cpus != "*").then(numbers).transpose()? });
    }
    Ok(lists)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_as_people_write_it() {
        let list = |package, cpus: Option<&str>| SlotList {
            package,
            cpus: cpus.map(|it| it.parse().unwrap()),
        };
        let line = |host: &str, slots| RankLine { host: host.into(), slots };
        let expected = [
            line("a", vec![list(Some(1), Some("0-2")), list(Some(1), Some("4"))]),
            line("+n1", vec![list(None, Some("3")), list(Some(0), None)]),
            line("b", Vec::new()),
        ];
        for end in ["\n", "\r\n", "\r"] {
            let lines = [
                "\u{feff}# ours",
                "rank 1 = +N1\tslot = 3;P0",
                "",
                " RANK 0=me@a slots=1:0-2, 4 # big",
                "rank 2=b",
            ];
            assert_eq!(read(&lines.join(end)).unwrap(), expected);
        }
    }

    #[test]
    fn a_fault_is_named() {
        for (text, expected) in [
            ("rank 0=a\nrank 2=a", "it lacks rank 1"),
            ("rank 0=a\nrank 0=b", "line 2: rank 0 is named again"),
            ("a slots=2", "line 1: write it as"),
            ("rank 0=a slot=x", "line 1: \"x\" is no list"),
            ("", "it names no rank"),
        ] {
            let refusal = format!("{:#}", read(text).unwrap_err());
            assert!(refusal.starts_with(expected), "{refusal}");
        }
    }
}
