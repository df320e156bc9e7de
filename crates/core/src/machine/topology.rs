//! A node's packages, caches and cores, as hwloc's XML describes them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use quick_xml::Reader;
use quick_xml::events::{BytesStart, Event};

use crate::job::Object;
use crate::notation::IdSet;

/// The levels of a `PMIX_LOCALITY_STRING`, in libpmix's order.
const LEVELS: [(Object, &str); 7] = [
    (Object::Package, "SK"),
    (Object::L3Cache, "L3"),
    (Object::L2Cache, "L2"),
    (Object::L1Cache, "L1"),
    (Object::Core, "CR"),
    (Object::HwThread, "HT"),
    (Object::Numa, "NM"),
];

#[derive(Default)]
pub struct Machine {
    /// The CPUs of every object, in logical order.
    pub objects: BTreeMap<Object, Vec<IdSet>>,
    /// The version of the XML's format. hwloc 1 states none.
    pub format: Option<String>,
}

impl Machine {
    pub fn parse(xml: &str) -> Result<Self> {
        let (mut reader, mut machine) = (Reader::from_str(xml), Self::default());
        let mut read = || loop {
            match reader.read_event()? {
                Event::Start(element) | Event::Empty(element) => machine.add(&element)?,
                Event::End(element) if element.name().0 == "topology" => return Ok(()),
                Event::Eof => bail!("it is cut short"),
                _ => {}
            }
        };
        read().context("cannot read the hwloc topology")?;
        Ok(machine)
    }

    fn add(&mut self, element: &BytesStart) -> Result<()> {
        let value = |name| element.try_get_attribute(name).map(|found| found.map(|it| it.value));
        let kind = match element.name().0 {
            "object" => value("type")?,
            "topology" => {
                self.format = value("version")?.map(Into::into);
                None
            }
            _ => None,
        };
        let kind = match kind.as_deref() {
            Some("Package") => Object::Package,
            Some("NUMANode") => Object::Numa,
            Some("L3Cache") => Object::L3Cache,
            Some("L2Cache") => Object::L2Cache,
            Some("L1Cache") => Object::L1Cache,
            Some("Core") => Object::Core,
            Some("PU") => Object::HwThread,
            _ => return Ok(()),
        };
        if let Some(cpus) = value("cpuset")? {
            self.objects.entry(kind).or_default().push(parse_cpuset(&cpus)?);
        }
        Ok(())
    }

    /// A stand-in for a node of which only the number of cores is known.
    pub fn flat(cores: u32) -> Self {
        let objects = Object::ALL.map(|kind| match kind <= Object::L3Cache {
            true => (kind, vec![IdSet::below(cores)]),
            false => (kind, (0..cores).map(IdSet::one).collect()),
        });
        Self { objects: objects.into(), format: None }
    }

    /// The CPUs of the cores with these logical indexes, as far as the machine has them.
    pub fn cpus_of_cores(&self, logical: &IdSet) -> IdSet {
        let cores = (0..).zip(self.objects.get(&Object::Core).into_iter().flatten());
        cores
            .filter(|&(index, _)| logical.contains(index))
            .flat_map(|(_, cpus)| cpus.iter())
            .collect()
    }

    /// The logical indexes of the objects of a kind that `cpus` touch.
    pub fn touched(&self, kind: Object, cpus: &IdSet) -> IdSet {
        let objects = (0..).zip(self.objects.get(&kind).into_iter().flatten());
        objects.filter(|(_, its)| its.overlaps(cpus)).map(|(index, _)| index).collect()
    }

    /// The `PMIX_LOCALITY_STRING` of a rank, as in `SK0:CR3`. It names only the levels that hold
    /// the rank in one object, as Open MPI takes ranks to share any level at which theirs overlap.
    pub fn locality(&self, cpus: &IdSet) -> Option<String> {
        let confining = LEVELS.iter().filter_map(|&(kind, name)| {
            let touched = self.touched(kind, cpus);
            (touched.len() == 1).then(|| format!("{name}{touched}"))
        });
        Some(confining.collect::<Vec<_>>().join(":")).filter(|levels| !levels.is_empty())
    }
}

/// Reads a list (`0-3`), a taskset mask (`0xff`) or hwloc's words (`0x00000001,,0x0`).
pub fn parse_cpuset(text: &str) -> Result<IdSet> {
    if !text.starts_with("0x") {
        return text.parse();
    }
    let (mut cpus, mut first) = (IdSet::default(), 0);
    for word in text.rsplit(',').map(|word| word.trim_start_matches("0x")) {
        for (place, digit) in (0..).zip(word.chars().rev()).filter(|&(_, digit)| digit != '0') {
            let bits = digit.to_digit(16).with_context(|| format!("{text:?} is not a CPU mask"))?;
            let set = (0..4).filter(|bit| bits >> bit & 1 == 1);
            set.for_each(|bit| cpus.insert(first + 4 * place + bit));
        }
        first += 4 * word.len().max(8) as u32;
    }
    Ok(cpus)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two packages of two cores with two threads, numbered as Linux does on x86.
    fn machine() -> Machine {
        let object = |kind, mask: u32| format!(r#"<object type="{kind}" cpuset="{mask:#010x}"/>"#);
        let mut xml = String::new();
        for package in [0, 2] {
            xml.extend(
                ["Package", "NUMANode", "L3Cache"].map(|kind| object(kind, 0x33 << package)),
            );
            for core in [package, package + 1] {
                let kinds = ["L2Cache", "L1Cache", "L1iCache", "Core"];
                xml.extend(kinds.map(|kind| object(kind, 0x11 << core)));
                xml.extend([0x01, 0x10].map(|thread| object("PU", thread << core)));
            }
        }
        Machine::parse(&format!(r#"<topology version="2.0">{xml}</topology>"#)).unwrap()
    }

    #[test]
    fn a_locality_names_the_levels_that_confine_a_rank() {
        let locality = |cpus: &str| machine().locality(&cpus.parse().unwrap());
        assert_eq!(locality("6").unwrap(), "SK1:L31:L22:L12:CR2:HT5:NM1");
        assert_eq!(locality("1,5").unwrap(), "SK0:L30:L21:L11:CR1:NM0");
        assert_eq!(locality("0-1").unwrap(), "SK0:L30:NM0");
        assert_eq!(locality("1-2"), None);
        assert_eq!(locality("99"), None);
    }

    #[test]
    fn masks_are_read_in_every_form() {
        let cpus = |text| parse_cpuset(text).unwrap().to_string();
        assert_eq!(cpus("0x000000f1,,0x80000000"), "31,64,68-71");
        assert_eq!(cpus("0x1000000003"), "0-1,36");
        assert!(parse_cpuset("0x1g").is_err());
    }
}
