//! Sets of ranks or nodes, written as Flux writes them: `0-3,7` (RFC 22).

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::{Context, Error, Result, ensure};
use rangemap::RangeInclusiveSet;
use serde::{Deserialize, Serialize};

use super::number::whole_number;

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "Vec<(u32, u32)>", into = "Vec<(u32, u32)>")]
pub struct IdSet(RangeInclusiveSet<u32>);

impl IdSet {
    /// The highest id that Flux, which counts in `int`, can name.
    pub const MAX: u32 = i32::MAX as u32;

    /// The ids `0..end`.
    pub fn below(end: u32) -> Self {
        Self::span(0, end)
    }

    /// `count` ids in a row.
    pub fn span(first: u32, count: u32) -> Self {
        let mut set = Self::default();
        if count > 0 {
            set.insert_range(first..=first.saturating_add(count - 1));
        }
        set
    }

    pub fn one(id: u32) -> Self {
        Self::span(id, 1)
    }

    pub fn insert(&mut self, id: u32) {
        self.insert_range(id..=id);
    }

    pub fn insert_range(&mut self, range: RangeInclusive<u32>) {
        if !range.is_empty() {
            self.0.insert(range);
        }
    }

    pub fn insert_all(&mut self, other: &Self) {
        self.0.extend(other.ranges());
    }

    pub fn remove(&mut self, id: u32) {
        self.0.remove(id..=id);
    }

    pub fn remove_all(&mut self, other: &Self) {
        other.ranges().for_each(|range| self.0.remove(range));
    }

    pub fn without(&self, other: &Self) -> Self {
        let mut rest = self.clone();
        rest.remove_all(other);
        rest
    }

    pub fn intersection(&self, other: &Self) -> Self {
        Self(self.0.intersection(&other.0).collect())
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        self.ranges().any(|range| other.0.overlaps(&range))
    }

    pub fn contains(&self, id: u32) -> bool {
        self.0.contains(&id)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn len(&self) -> u32 {
        self.ranges().map(|range| width(&range)).fold(0, u32::saturating_add)
    }

    pub fn first(&self) -> Option<u32> {
        self.0.first().map(|range| *range.start())
    }

    pub fn last(&self) -> Option<u32> {
        self.0.last().map(|range| *range.end())
    }

    /// The lowest member that is in `range`.
    pub fn first_in(&self, range: std::ops::Range<u64>) -> Option<u32> {
        let start = u32::try_from(range.start).ok()?;
        let first = start.max(*self.0.overlapping(start..=u32::MAX).next()?.start());
        range.contains(&first.into()).then_some(first)
    }

    pub fn nth(&self, mut n: u32) -> Option<u32> {
        for range in self.ranges() {
            if n < width(&range) {
                return Some(range.start() + n);
            }
            n -= width(&range);
        }
        None
    }

    /// How many members are lower than `id`, if that is a member.
    pub fn position(&self, id: u32) -> Option<u32> {
        self.contains(id).then(|| self.intersection(&Self::below(id)).len())
    }

    pub fn ranges(&self) -> impl Iterator<Item = RangeInclusive<u32>> + '_ {
        self.0.iter().cloned()
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        self.ranges().flatten()
    }
}

fn width(range: &RangeInclusive<u32>) -> u32 {
    (range.end() - range.start()).saturating_add(1)
}

impl FromIterator<u32> for IdSet {
    fn from_iter<I: IntoIterator<Item = u32>>(ids: I) -> Self {
        Self(ids.into_iter().map(|id| id..=id).collect())
    }
}

impl TryFrom<Vec<(u32, u32)>> for IdSet {
    type Error = Error;

    fn try_from(ranges: Vec<(u32, u32)>) -> Result<Self> {
        let mut set = Self::default();
        for (first, last) in ranges {
            ensure!(first <= last && last <= Self::MAX, "{first}-{last} is not a range of ids");
            set.insert_range(first..=last);
        }
        Ok(set)
    }
}

impl From<IdSet> for Vec<(u32, u32)> {
    fn from(set: IdSet) -> Self {
        set.ranges().map(RangeInclusive::into_inner).collect()
    }
}

impl FromStr for IdSet {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']'));
        let ranges = bare.unwrap_or(text).split_terminator(',').map(|range| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            Ok((whole_number(first)?, whole_number(last)?))
        });
        let ranges: Result<Vec<(u32, u32)>> = ranges.collect();
        ranges.and_then(Self::try_from).with_context(|| format!("{text:?} is not an idset"))
    }
}

impl fmt::Display for IdSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (i, range) in self.ranges().enumerate() {
            write!(f, "{}{}", if i == 0 { "" } else { "," }, range.start())?;
            if range.end() > range.start() {
                write!(f, "-{}", range.end())?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for IdSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{self}]")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_and_writes_flux_notation() {
        let set: IdSet = "[7,0-2,3]".parse().unwrap();
        assert_eq!(set.to_string(), "0-3,7");
        assert_eq!((set.len(), set.nth(4), set.nth(5)), (5, Some(7), None));
        assert_eq!((set.position(7), set.position(5)), (Some(4), None));
        assert!("".parse::<IdSet>().unwrap().is_empty());
    }

    #[test]
    fn refuses_what_is_no_idset() {
        for text in ["3-1", "a", "1,,2", "-1", "4294967295"] {
            let error = text.parse::<IdSet>().unwrap_err().to_string();
            assert!(error.contains(text), "{error}");
        }
    }
}
