//! Reads an mpirun command line by the table of its flags.

use std::collections::VecDeque;
use std::fs;

use anyhow::{Context, Result, bail, ensure};
use flux_pmix_core::job::{HostSlots, MapBy, Variables};
use flux_pmix_core::placement::hostfile;

use super::flags::{self, Flag};
use super::invocation::{Invocation, ProgramLine, read_signals};
use crate::launch::inherited::say;
use crate::launch::output_writer::{Files, Label};

/// mpirun drops this many writes to a closed pipe, and ends its job at the next.
const CLOSED_WRITES: u32 = 10;

pub enum Parsed {
    Run(Box<Invocation>),
    Help,
    Version,
}

struct Parser<'a> {
    invocation: Invocation,
    environment: &'a Variables,
    in_app_file: bool,
    /// The names, or patterns that end in `*`, that the current program's `-x` have named.
    exported: Vec<String>,
}

pub fn parse(words: Vec<String>, environment: &Variables) -> Result<Parsed> {
    let mut invocation = Invocation { stdin: Some(0), ..Invocation::default() };
    invocation.output.closed_writes = CLOSED_WRITES;
    let mut parser = Parser { invocation, environment, in_app_file: false, exported: Vec::new() };
    if let Some(seconds) = environment.get("MPIEXEC_TIMEOUT").filter(|text| !text.is_empty()) {
        parser.invocation.runtime.read(&format!("timeout={seconds}")).context("MPIEXEC_TIMEOUT")?;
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
    share_hosts_among_programs(&mut parser.invocation);
    Ok(Parsed::Run(Box::new(parser.invocation)))
}

/// A `ppr` counts each program's ranks apart. So with several programs, `-ppn` gives each host that many
/// slots instead, which they fill in turn.
fn share_hosts_among_programs(Invocation { programs, ranks_per_host, .. }: &mut Invocation) {
    ranks_per_host.take_if(|_| programs.len() == 1 || programs.iter().any(|it| it.ranks.is_none()));
    if ranks_per_host.is_some() {
        for line in programs {
            (line.is_mapped, line.mapping.map_by) = (true, MapBy::Slot);
            line.mapping.hosts.iter_mut().for_each(|host| host.slots = None);
        }
    }
}

impl Parser<'_> {
    /// Adds the programs in `words` to the invocation. Returns `Some` if a flag asks for the help or
    /// the version.
    fn read_programs(
        &mut self,
        words: Vec<String>,
        inherited: ProgramLine,
    ) -> Result<Option<Parsed>> {
        let mut words = VecDeque::from(words);
        while !words.is_empty() {
            let mut line = self
                .invocation
                .programs
                .first()
                .map_or(inherited.clone(), ProgramLine::inherited_by_later_programs);
            let mut app_file = None;
            self.exported.clear();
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
                    bail!("{word} is not supported; the way here is: {way}");
                }
                let mut values = Vec::from_iter(attached.map(str::to_owned));
                ensure!(values.len() <= spec.values.len(), "{word} takes no value");
                while values.len() < spec.values.len() {
                    // Hydra also takes `-genv NAME=VALUE`.
                    if let (Flag::SetVariable { .. }, [first]) = (spec.flag, &values[..])
                        && let Some((name, value)) = first.split_once('=')
                    {
                        values = vec![name.to_owned(), value.to_owned()];
                        break;
                    }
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
        ensure!(
            inherited.argv.is_empty(),
            "it cannot be combined with the program {}",
            inherited.argv.join(" ")
        );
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
            // mpirun treats `-n 0` as if no number were given.
            Flag::Count => line.ranks = Some(number_of_ranks(value)?).filter(|&n| n > 0),
            Flag::RanksPerHost => {
                line.map_by(&format!("ppr:{}:node", number_of_ranks(value)?))?;
                job.ranks_per_host = Some(number_of_ranks(value)?);
            }
            Flag::Host => line.mapping.hosts.extend(hostfile::read_list(value, Some(1))?),
            Flag::WholeHosts => line.mapping.hosts.extend(hostfile::read_list(value, None)?),
            Flag::HostFile => line.host_file = read_host_file(value)?,
            Flag::DefaultHostFile => job.default_host_file = Some(value.to_owned()),
            Flag::RankFile => {
                (line.is_mapped, line.mapping.map_by) = (true, MapBy::RankFile);
                line.mapping.file = Some(value.to_owned());
            }
            Flag::SetVariable { for_all } => {
                let variables = if for_all { &mut job.variables } else { &mut line.own_variables };
                variables.insert(values[0].clone(), value.to_owned());
            }
            Flag::ExportList => {
                return value
                    .split(',')
                    .try_for_each(|name| self.apply(Flag::Export, &[name.to_owned()], line));
            }
            Flag::Export => self.export(value, line),
            Flag::WorkingDirectory => line.cwd = Some(value.to_owned()),
            Flag::Path => line.path = Some(value.to_owned()),
            Flag::Pset => line.pset = Some(value.to_owned()),
            Flag::Mca(prefix) => {
                _ = job.variables.insert(format!("{prefix}{}", values[0]), value.to_owned())
            }
            Flag::MapBy(pattern) => line.map_by(&filled(pattern))?,
            Flag::Parameter(name) => {
                _ = job.variables.insert(format!("OMPI_MCA_{name}"), value.to_owned())
            }
            Flag::Tune => job.tune_files.extend(value.split(',').map(str::to_owned)),
            Flag::Preload => line.preloads.extend(value.split(',').map(Into::into)),
            Flag::RankBy => line.mapping.read_rank_by(value)?,
            Flag::BindTo(pattern) => line.mapping.read_bind_to(&filled(pattern))?,
            Flag::UseHwThreads => {
                (job.counts_hwthreads, line.mapping.uses_hwthreads) = (true, true)
            }
            Flag::Display(pattern) => job.display.read(&filled(pattern))?,
            Flag::RuntimeOption(pattern) => job.runtime.read(&filled(pattern))?,
            Flag::ForwardSignals => job.forwarded_signals = Some(read_signals(value)?),
            Flag::WaitForScheduler => job.waits_for_scheduler = true,
            Flag::Queue => job.queue = Some(value.to_owned()),
            Flag::Stdin if value.eq_ignore_ascii_case("none") => job.stdin = None,
            Flag::Stdin => job.stdin = Some(value.parse().ok().context("use one rank, or none")?),
            Flag::OutputFile => job.output.files = Some(Files::Named(value.into())),
            Flag::OutputDirectory => job.output.files = Some(Files::InDirectory(value.into())),
            Flag::PrependRank => job.output.label = Some(Label::Hydra),
            Flag::Output(pattern) => job.output.read(&filled(pattern))?,
            Flag::WithFaultTolerance => {
                job.runtime.fault_tolerant = match value.to_lowercase().as_str() {
                    "ulfm" | "mpi" | "yes" | "true" | "1" => Some(true),
                    "no" | "false" | "0" => Some(false),
                    _ => bail!("use ulfm or no"),
                }
            }
            Flag::Ignored | Flag::Help | Flag::Version | Flag::AppFile | Flag::Refused(_) => {}
        }
        Ok(())
    }

    /// Follows `-x NAME[=VALUE]`. As under mpirun, the first of a program's flags to give a variable a
    /// value holds, and that may be the value in the environment.
    fn export(&mut self, word: &str, line: &mut ProgramLine) {
        let (name, value) = word.split_once('=').map_or((word, None), |(n, v)| (n, Some(v)));
        let is_set = self.environment.contains_key(name);
        let covers = |earlier: &String| match earlier.strip_suffix('*') {
            Some(start) => is_set && name.starts_with(start),
            None => earlier == name,
        };
        match value {
            _ if self.exported.iter().any(covers) => return,
            Some(value) => _ = line.variables.insert(name.to_owned(), value.to_owned()),
            // The ranks get the whole environment anyway, unless the first program's flags change it.
            None if is_set || name.ends_with('*') => _ = line.variables.remove(name),
            None => {
                return say(&format!(
                    "mpiexec: warning: -x {name} names a variable that is not set"
                ));
            }
        }
        self.exported.push(name.to_owned());
    }
}

fn number_of_ranks(text: &str) -> Result<u32> {
    text.trim().parse().ok().context("it is not a number of ranks")
}

/// Reads a file that a user has written. Bytes that are not UTF-8 are replaced, as they can only be
/// in a comment or in a name that is wrong anyway.
pub fn read_text(path: impl AsRef<std::path::Path>) -> std::io::Result<String> {
    Ok(String::from_utf8_lossy(&fs::read(path)?).into_owned())
}

pub fn read_host_file(path: &str) -> Result<Vec<HostSlots>> {
    hostfile::read_file(&read_text(path)?)
}

impl ProgramLine {
    /// As under mpirun, the first program's variables and policies hold for the later ones too.
    fn inherited_by_later_programs(&self) -> Self {
        let mut line =
            Self { ranks: None, argv: Vec::new(), cwd: None, pset: None, ..self.clone() };
        line.mapping.hosts.clear();
        line.own_variables.clear();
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
            "-n 4 -ppn 2 -hosts a:2 -genvall app -n 3",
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
    fn the_first_x_for_a_variable_holds() {
        let environment = [("SET".into(), "0".into())].into();
        for (flags, expected) in [
            ("-x A=1 -x A=2", Some("1")),
            ("-x A -x A=2", Some("2")),
            ("-x SET=1 -x SET", Some("1")),
            ("-x SET -x SET=2", None),
            ("-x S* -x SET=2", None),
            ("-x A=1 -n 1 first : -x A=2 -x A=3", Some("2")),
        ] {
            let words = shlex::split(&format!("{flags} -n 1 app")).unwrap();
            let Ok(Parsed::Run(invocation)) = parse(words, &environment) else { panic!() };
            let variables = &invocation.programs.last().unwrap().variables;
            assert_eq!(variables.values().next().map(String::as_str), expected, "{flags}");
        }
    }

    #[test]
    fn hydras_variables_are_for_all_programs_or_for_one() {
        let invocation = parsed("-genv A 1=2 -genv B=3 -n 1 -env C 4 a : -n 1 b").unwrap();
        assert_eq!(
            invocation.variables,
            [("A".into(), "1=2".into()), ("B".into(), "3".into())].into()
        );
        let own: Vec<_> = invocation.programs.iter().map(|line| line.own_variables.len()).collect();
        assert_eq!(own, [1, 0]);
    }

    #[test]
    fn no_refusal_has_the_words_of_a_parser() {
        let junk =
            ["", "all", "-1", "99999999999", "a:b", "a[1-b]", "pe-list=a", "timeout=a", "a=b"];
        for spec in flags::SPECS.iter().filter(|spec| !spec.values.is_empty()) {
            for value in junk {
                let values = format!(" '{value}'").repeat(spec.values.len());
                let Err(error) = parsed(&format!("--{}{values} app", spec.names[0])) else {
                    continue;
                };
                let is_of_parser = |cause: &(dyn std::error::Error + 'static)| {
                    cause.is::<std::num::ParseIntError>()
                        || cause.is::<std::num::ParseFloatError>()
                        || cause.is::<serde_json::Error>()
                };
                assert!(!error.chain().any(is_of_parser), "{error:#}");
            }
        }
    }

    #[test]
    fn a_fault_is_refused_by_name() {
        for (line, expected) in [
            ("--no-such app", "--no-such is not a flag"),
            ("--xterm 0 app", "--xterm is not supported; the way here is"),
            (
                "--runtime-options autorestart app",
                "--runtime-options autorestart: autorestart is not supported",
            ),
            ("--forward-signals KILL app", "--forward-signals KILL: KILL is no signal that can"),
            ("--output xml app", "--output xml: xml is not supported"),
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
