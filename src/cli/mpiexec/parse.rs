//! An mpirun command line as plain data.

use std::collections::VecDeque;
use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use super::flags::{self, Flag};
use super::output::OutputOptions;
use crate::model::{HostSlots, Mapping, Rank, Variables};
use crate::placement::{Unimplemented, hostfile};

pub enum Parsed {
    Run(Box<Invocation>),
    Help,
    Version,
}

#[derive(Debug, Default, PartialEq)]
pub struct Invocation {
    pub programs: Vec<ProgramLine>,
    /// MCA parameters, which hold for all programs.
    pub variables: Variables,
    pub stdin: Option<Rank>,
    pub output: OutputOptions,
    pub timeout: Option<Duration>,
    pub fault_tolerant: bool,
    pub use_hwthreads: bool,
    pub report_bindings: bool,
    pub reports_states: bool,
    pub reports_stacks: bool,
}

/// What stands between two colons.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProgramLine {
    pub ranks: Option<u32>,
    pub argv: Vec<String>,
    pub mapping: Mapping,
    /// Whether `--map-by` has named a policy, and not just modifiers.
    pub is_mapped: bool,
    pub variables: Variables,
    pub cwd: Option<String>,
    pub path: Option<String>,
    pub pset: Option<String>,
    host_file: Vec<HostSlots>,
}

struct Parser<'a> {
    invocation: Invocation,
    environment: &'a Variables,
    in_app_file: bool,
}

pub fn parse(words: Vec<String>, environment: &Variables) -> Result<Parsed> {
    let invocation = Invocation { stdin: Some(0), ..Invocation::default() };
    let mut parser = Parser { invocation, environment, in_app_file: false };
    if let Some(seconds) = environment.get("MPIEXEC_TIMEOUT").filter(|text| !text.is_empty()) {
        parser.invocation.timeout = timeout(seconds).context("MPIEXEC_TIMEOUT")?;
    }
    if let Some(other) = parser.read_programs(words, ProgramLine::default())? {
        return Ok(other);
    }
    let programs = &parser.invocation.programs;
    ensure!(!programs.is_empty(), "no program was given; see --help");
    let has_size =
        |program: &ProgramLine| program.ranks.is_some() || program.mapping.map_by.is_per_resource();
    ensure!(
        programs.len() == 1 || programs.iter().all(has_size),
        "each of several programs needs its -n"
    );
    Ok(Parsed::Run(Box::new(parser.invocation)))
}

impl Parser<'_> {
    /// Returns what is to be done instead of running them, if anything.
    fn read_programs(
        &mut self,
        words: Vec<String>,
        inherited: ProgramLine,
    ) -> Result<Option<Parsed>> {
        let mut words = VecDeque::from(words);
        while !words.is_empty() {
            let mut line =
                self.invocation.programs.first().map_or(inherited.clone(), ProgramLine::handed_on);
            let mut app_file = None;
            while words.front().is_some_and(|word| word.starts_with('-'))
                && let Some(word) = words.pop_front()
            {
                if word == "--" {
                    break;
                }
                let (spec, attached) = flags::find(&word).with_context(|| {
                    format!("{word} is not a flag that this mpiexec knows; see --help")
                })?;
                if let Flag::Refused(way) = spec.flag {
                    bail!("{word} is not supported; the way under Flux is: {way}");
                }
                let mut values = Vec::from_iter(attached.map(str::to_owned));
                ensure!(values.len() <= spec.values.len(), "{word} takes no value");
                while values.len() < spec.values.len() {
                    let needs = || format!("{word} needs {}", spec.values.join(" "));
                    values.push(words.pop_front().with_context(needs)?);
                }
                match spec.flag {
                    Flag::Help => return Ok(Some(Parsed::Help)),
                    Flag::Version => return Ok(Some(Parsed::Version)),
                    Flag::AppFile => app_file = values.pop(),
                    flag => self
                        .apply(flag, &values, &mut line)
                        .with_context(|| [&[word][..], &values].concat().join(" "))?,
                }
            }
            line.argv =
                std::iter::from_fn(|| words.pop_front().filter(|word| word != ":")).collect();
            match app_file {
                Some(path) => self
                    .read_app_file(&path, line)
                    .with_context(|| format!("the app file {path}"))?,
                None => self.invocation.programs.push(line.finished()?),
            }
        }
        Ok(None)
    }

    fn read_app_file(&mut self, path: &str, inherited: ProgramLine) -> Result<()> {
        ensure!(!std::mem::replace(&mut self.in_app_file, true), "only one may be given");
        ensure!(inherited.argv.is_empty(), "it leaves no place for {}", inherited.argv.join(" "));
        let text = fs::read_to_string(path)?.replace("\r\n", "\n");
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').split(['\n', '\r'])) {
            if !line.trim_start().starts_with("//") {
                let read = shlex::split(line).context("a quote is not closed");
                read.and_then(|words| self.read_programs(words, inherited.clone()))
                    .with_context(|| format!("line {number}"))?;
            }
        }
        Ok(())
    }

    fn apply(&mut self, flag: Flag, values: &[String], line: &mut ProgramLine) -> Result<()> {
        let (job, value) = (&mut self.invocation, values.last().map_or("", String::as_str));
        let filled = |pattern: &str| pattern.replace("{}", value);
        match flag {
            // mpirun takes 0 for no number.
            Flag::Count => {
                line.ranks =
                    Some(value.parse().context("it is not a number of ranks")?).filter(|&n| n > 0)
            }
            Flag::Host => line.mapping.hosts.extend(hostfile::read_list(value, Some(1))?),
            Flag::HostFile => {
                line.host_file = hostfile::read_file(&String::from_utf8_lossy(&fs::read(value)?))?
            }
            Flag::Export => match value.split_once('=') {
                Some((name, value)) => _ = line.variables.insert(name.to_owned(), value.to_owned()),
                // The ranks get the whole environment anyway.
                None if self.environment.contains_key(value) || value.ends_with('*') => {}
                None => eprintln!("mpiexec: warning: -x {value} names a variable that is not set"),
            },
            Flag::WorkingDirectory => line.cwd = Some(value.to_owned()),
            Flag::Path => line.path = Some(value.to_owned()),
            Flag::Pset => line.pset = Some(value.to_owned()),
            Flag::Mca(prefix) => {
                _ = job.variables.insert(format!("{prefix}{}", values[0]), value.to_owned())
            }
            Flag::MapBy(pattern) => line.map_by(&filled(pattern))?,
            Flag::RankBy => implemented(line.mapping.read_rank_by(value)?)?,
            Flag::BindTo(pattern) => implemented(line.mapping.read_bind_to(&filled(pattern))?)?,
            Flag::UseHwThreads => job.use_hwthreads = true,
            Flag::ReportBindings => job.report_bindings = true,
            Flag::ReportStates => job.reports_states = true,
            Flag::ReportStacks => job.reports_stacks = true,
            Flag::Stdin if value.eq_ignore_ascii_case("none") => job.stdin = None,
            Flag::Stdin => job.stdin = Some(value.parse().context("use a rank, or none")?),
            Flag::Output("file={}") => job.output.file = Some(value.into()),
            Flag::Output(pattern) => job.output.read(&filled(pattern))?,
            Flag::Timeout => job.timeout = timeout(value)?,
            Flag::WithFaultTolerance => {
                job.fault_tolerant = match value.to_lowercase().as_str() {
                    "ulfm" | "mpi" | "yes" | "true" | "1" => true,
                    "no" | "false" | "0" => false,
                    _ => bail!("use ulfm or no"),
                }
            }
            Flag::Ignored | Flag::Help | Flag::Version | Flag::AppFile | Flag::Refused(_) => {}
        }
        Ok(())
    }
}

pub fn implemented(unimplemented: Unimplemented) -> Result<()> {
    ensure!(unimplemented.is_empty(), "{} is not supported", unimplemented.join(" and "));
    Ok(())
}

fn timeout(seconds: &str) -> Result<Option<Duration>> {
    let limit =
        seconds.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    Ok(Some(limit.context("it is not a number of seconds")?).filter(|limit| !limit.is_zero()))
}

impl ProgramLine {
    pub fn map_by(&mut self, text: &str) -> Result<()> {
        self.is_mapped |= !text.starts_with(':');
        implemented(self.mapping.read_map_by(text)?)
    }

    /// As under mpirun, the first program's variables and policies hold for the later ones too.
    fn handed_on(&self) -> Self {
        let mut line =
            Self { ranks: None, argv: Vec::new(), cwd: None, pset: None, ..self.clone() };
        line.mapping.hosts.clear();
        line
    }

    fn finished(mut self) -> Result<Self> {
        ensure!(!self.argv.is_empty(), "no program was given; see --help");
        self.mapping.hosts = match self.mapping.hosts.is_empty() {
            true => self.host_file.clone(),
            false => hostfile::merged(self.mapping.hosts),
        };
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use crate::model::mapping::MapBy;

    use super::*;

    fn parsed(line: &str) -> Result<Invocation> {
        let Parsed::Run(invocation) = parse(shlex::split(line).unwrap(), &Variables::new())? else {
            bail!("no run")
        };
        Ok(*invocation)
    }

    #[test]
    fn a_flag_means_the_same_in_each_of_its_spellings() {
        let usual = parsed("-n 4 --map-by ppr:2:node --host a:2 app -n 3").unwrap();
        assert_eq!(usual.programs[0].argv, ["app", "-n", "3"]);
        for line in [
            "--np=4 -npernode 2 -H a,a app -n 3",
            "-c 4 -N2 -host a -host A --allow-run-as-root -- app -n 3",
            "-n4 --ppr 2:node --host=a:2 app -n 3",
        ] {
            assert_eq!(parsed(line).unwrap(), usual, "{line}");
        }
    }

    #[test]
    fn later_programs_take_the_variables_and_policies_of_the_first() {
        let line = "-n 1 -x A=1 -x B=1 --map-by node -wdir d --pset p a : -n 2 -x B=2 b";
        let [_, second] = &parsed(line).unwrap().programs[..] else { panic!() };
        assert_eq!(second.variables, [("A".into(), "1".into()), ("B".into(), "2".into())].into());
        assert_eq!((second.mapping.map_by, &second.cwd), (MapBy::Node, &None));
    }

    #[test]
    fn a_fault_is_refused_by_name() {
        for (line, expected) in [
            ("--no-such app", "--no-such is not a flag"),
            ("--rankfile f app", "--rankfile is not supported; the way under Flux is"),
            ("-n many app", "-n many: it is not a number"),
            ("--mca btl", "--mca needs KEY VALUE"),
            ("--map-by seq app", "--map-by seq: seq is not supported"),
            ("-n 1 a : b", "each of several programs needs its -n"),
            ("-n 1", "no program"),
        ] {
            let refusal = format!("{:#}", parsed(line).unwrap_err());
            assert!(refusal.starts_with(expected), "{refusal}");
        }
    }
}
