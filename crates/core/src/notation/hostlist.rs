//! Lists of host names, written as Flux writes them: `n[0-3,7],login` (RFC 29).
//!
//! Order and repeats matter here, as a name's place is its node's number. The hostlist crates
//! sort and deduplicate.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};

use super::number::whole_number;

/// More hosts than any machine has, so that a mistyped range cannot exhaust memory.
const MAX_HOSTS: usize = 1 << 20;

pub fn expand(list: &str) -> Result<Vec<String>> {
    expand_at_most(list, MAX_HOSTS)
}

pub fn expand_at_most(list: &str, limit: usize) -> Result<Vec<String>> {
    let mut in_brackets = false;
    let items = list.split(|c| {
        in_brackets = c == '[' || in_brackets && c != ']';
        c == ',' && !in_brackets
    });
    let mut hosts = Vec::new();
    for item in items.map(str::trim).filter(|item| !item.is_empty()) {
        expand_item(item, limit, &mut hosts)
            .with_context(|| format!("{list:?} is not a hostlist"))?;
    }
    Ok(hosts)
}

fn expand_item(item: &str, limit: usize, hosts: &mut Vec<String>) -> Result<()> {
    let Some((prefix, rest)) = item.split_once('[') else {
        hosts.push(item.to_owned());
        return Ok(());
    };
    let (ranges, suffix) = rest.split_once(']').context("a bracket is not closed")?;
    for range in ranges.split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let width = first.len();
        let (first, last): (u64, u64) = (whole_number(first)?, whole_number(last)?);
        ensure!(first <= last, "{range} runs backwards");
        let room = limit.saturating_sub(hosts.len()) as u64;
        ensure!(last - first < room, "it has more than {limit} hosts");
        hosts.extend((first..=last).map(|n| format!("{prefix}{n:0width$}{suffix}")));
    }
    Ok(())
}

/// The inverse of [`expand`].
pub fn compress<'a>(hosts: impl Iterator<Item = &'a str>) -> String {
    let hosts: Vec<_> = hosts.map(split_at_number).collect();
    let alike =
        hosts.chunk_by(|a, b| (a.0, a.2) == (b.0, b.2) && !a.1.is_empty() && !b.1.is_empty());
    let items = alike.map(|group| match group {
        [(prefix, digits, suffix)] => format!("{prefix}{digits}{suffix}"),
        _ => {
            let runs = group.chunk_by(|a, b| follows(a.1, b.1)).map(|run| match run {
                [first, .., last] => format!("{}-{}", first.1, last.1),
                _ => run[0].1.to_owned(),
            });
            format!("{}[{}]{}", group[0].0, runs.collect::<Vec<_>>().join(","), group[0].2)
        }
    });
    items.collect::<Vec<_>>().join(",")
}

/// Splits off the number that ends the name's first label.
fn split_at_number(host: &str) -> (&str, &str, &str) {
    let (label, domain) = host.split_at(host.find('.').unwrap_or(host.len()));
    let (prefix, digits) =
        label.split_at(label.trim_end_matches(|c: char| c.is_ascii_digit()).len());
    (prefix, digits, domain)
}

fn follows(digits: &str, next: &str) -> bool {
    let successor = digits.parse::<u64>().ok().and_then(|number| number.checked_add(1));
    successor.is_some_and(|number| format!("{number:0width$}", width = digits.len()) == next)
}

/// For serde: stores each run of names that count up as its first name and its length. Unlike a hostlist,
/// this form keeps any name intact, even one with commas or brackets.
pub mod in_runs {
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serialize, Serializer};

    use super::{MAX_HOSTS, follows, split_at_number};

    pub fn serialize<S: Serializer>(hosts: &[String], serializer: S) -> Result<S::Ok, S::Error> {
        let runs = hosts.chunk_by(|a, b| {
            let (a, b) = (split_at_number(a), split_at_number(b));
            (a.0, a.2) == (b.0, b.2) && follows(a.1, b.1)
        });
        runs.map(|run| (&run[0], run.len())).collect::<Vec<_>>().serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
        let mut hosts = Vec::new();
        for (first, count) in Vec::<(String, usize)>::deserialize(input)? {
            if count > MAX_HOSTS.saturating_sub(hosts.len()) {
                return Err(D::Error::custom("too many hosts"));
            }
            hosts.push(first.clone());
            let (prefix, digits, suffix) = split_at_number(&first);
            for step in 1..count as u64 {
                let number = digits.parse::<u64>().ok().and_then(|first| first.checked_add(step));
                let number = number.ok_or_else(|| D::Error::custom("a run has no number"))?;
                hosts.push(format!("{prefix}{number:0width$}{suffix}", width = digits.len()));
            }
        }
        Ok(hosts)
    }
}

/// Makes host names distinct, by adding each node's index if any two clash. libpmix would merge nodes whose
/// names agree up to the first dot.
pub fn distinct(hosts: Vec<String>) -> Vec<String> {
    let label_end = |host: &str| match host.parse::<std::net::IpAddr>() {
        Ok(_) => host.len(),
        Err(_) => host.find('.').unwrap_or(host.len()),
    };
    let mut labels = HashSet::new();
    if hosts.iter().all(|host| labels.insert(&host[..label_end(host)])) {
        return hosts;
    }
    let numbered = hosts.iter().enumerate().map(|(index, host)| {
        let (label, domain) = host.split_at(host.find('.').unwrap_or(host.len()));
        format!("{label}-{index}{domain}")
    });
    numbered.collect()
}

/// A host list or an idset, cut at the first comma after `limit` characters.
pub fn shortened(list: &str, limit: usize) -> String {
    let Some((cut, _)) = list.match_indices(',').find(|&(at, _)| at >= limit) else {
        return list.to_owned();
    };
    let kept = &list[..cut];
    format!("{kept},...{}", if kept.rfind('[') > kept.rfind(']') { "]" } else { "" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn expands_in_order_with_repeats_and_padding() {
        let hosts = expand("b,n[08-10,3].x,b").unwrap();
        assert_eq!(hosts, ["b", "n08.x", "n09.x", "n10.x", "n3.x", "b"]);
        for bad in ["n[1", "n[2-1]", "n[a]", "n[0-99999999999]"] {
            assert!(expand(bad).unwrap_err().to_string().contains(bad));
        }
    }

    #[test]
    fn compresses_what_it_expands() {
        for list in ["a", "n[8-11,3],login,login", "n[008-010,7].x,n4"] {
            assert_eq!(compress(expand(list).unwrap().iter().map(String::as_str)), list);
        }
    }

    #[test]
    fn runs_keep_every_name_and_do_not_grow_with_the_list() {
        #[derive(serde::Serialize, serde::Deserialize)]
        struct Hosts(#[serde(with = "in_runs")] Vec<String>);
        let mut hosts = expand("n[8-100000].x,n[008-011,7],login,login").unwrap();
        hosts.extend(["", "a,b[1", "a,b[2", "n99999999999999999999999"].map(String::from));
        let bytes = postcard::to_stdvec(&Hosts(hosts.clone())).unwrap();
        assert!(bytes.len() < 100, "{}", bytes.len());
        assert_eq!(postcard::from_bytes::<Hosts>(&bytes).unwrap().0, hosts);
    }

    #[test]
    fn only_clashing_lists_are_renamed() {
        let renamed = |list| distinct(expand(list).unwrap()).join(",");
        assert_eq!(renamed("a,b.x"), "a,b.x");
        assert_eq!(renamed("127.0.0.[1-2]"), "127.0.0.1,127.0.0.2");
        assert_eq!(renamed("a,a,a-0"), "a-0,a-1,a-0-2");
        assert_eq!(renamed("a.x,a.y"), "a-0.x,a-1.y");
    }
}
