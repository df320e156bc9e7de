//! `flux-pmix doctor`: what a job would get here, and the cure for what is wrong.

use std::env;
use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use flux_pmix_libpmix::client::{Client, has_server};
use flux_pmix_libpmix::locate::{self, Choice, Reason};
use flux_pmix_libpmix::{Loaded, parse_version, version_text};
use serde::Serialize;

use crate::install::{HOW_TO_INSTALL, Installation};
use crate::launch::inherited::print;

/// The error of a rank of the test job that finds no PMIx server.
const NO_SERVER: &str = "this rank was given no PMIx server";

#[derive(Serialize)]
struct Finding {
    check: &'static str,
    ok: bool,
    detail: String,
    /// What to do about a problem, or about a feature that is missing although the check passed.
    cure: Option<String>,
}

fn fine(check: &'static str, detail: impl Into<String>) -> Finding {
    Finding { check, ok: true, detail: detail.into(), cure: None }
}

fn limited(check: &'static str, detail: impl Into<String>, cure: &str) -> Finding {
    Finding { cure: Some(cure.into()), ..fine(check, detail) }
}

fn problem(check: &'static str, detail: impl Into<String>, cure: &str) -> Finding {
    Finding { ok: false, ..limited(check, detail, cure) }
}

/// `options` are shell options, as for `flux run -o`.
pub fn examine(json: bool, options: &[String], program: Option<&str>) -> Result<u8> {
    let variables = locate::own_variables();
    let find = |word| {
        locate::executable(word, &env::current_dir()?, &variables)
            .with_context(|| format!("{word} is neither an executable file nor a command on PATH"))
    };
    let program = program.map(find).transpose()?;
    let named = options.iter().rev().find_map(|option| option.strip_prefix("pmix.library="));
    let choice = locate::choose_for(program.as_slice(), named.map(Path::new), &variables);
    let probe = Probe {
        library: choice.path.display().to_string(),
        program: program.as_ref().map(|program| program.display().to_string()),
    };
    let flux = output(&["flux", "version"]).ok();
    let mut findings = vec![flux_version(flux.as_deref())];
    findings.extend(match &program {
        Some(program) => program_and_library(program, choice),
        None => open_mpi_and_library(choice),
    });
    findings.extend(run_test_job(flux.is_some(), options, &probe)?);
    let ok = findings.iter().all(|finding| finding.ok);
    if json {
        print(&format!("{:#}\n", serde_json::json!({ "ok": ok, "findings": findings })))?;
    } else {
        print(&findings.iter().map(text_of).collect::<String>())?;
    }
    Ok(u8::from(!ok))
}

fn text_of(Finding { check, ok, detail, cure }: &Finding) -> String {
    let mark = match (ok, cure) {
        (false, _) => "PROBLEM",
        (true, Some(_)) => "note",
        (true, None) => "ok",
    };
    let mut lines = detail.lines().chain(cure.as_deref());
    let first = format!("{mark:<8}{check:<10}{}\n", lines.next().unwrap_or_default());
    lines.fold(first, |text, line| format!("{text}{:18}{line}\n", ""))
}

/// Runs a command for a minute at most, and returns its standard output. The error holds all of its standard
/// error, as a site's plugins and `flux run` itself may print before the rank that gives the cause.
fn output(command: &[impl AsRef<OsStr>]) -> Result<String> {
    let output = Command::new("timeout")
        .args(["-k", "5", "60"])
        .args(command)
        .stdin(Stdio::null())
        .output()?;
    let errors = String::from_utf8_lossy(&output.stderr);
    match output.status.code() {
        Some(0) => Ok(String::from_utf8_lossy(&output.stdout).into_owned()),
        Some(124) => bail!("it did not finish within a minute"),
        _ if errors.trim().is_empty() => bail!("it failed without a word"),
        _ => bail!("{}", errors.trim()),
    }
}

fn flux_version(banner: Option<&str>) -> Finding {
    const WHERE: &str =
        "get flux-core 0.77 or later from https://github.com/flux-framework/flux-core";
    let words = banner.map(|banner| banner.split_whitespace().collect::<Vec<_>>().join(" "));
    match words.as_deref().and_then(parse_version) {
        None => limited("flux", "none on PATH, so only `flux-pmix run` can launch jobs", WHERE),
        Some(version) if version < (0, 77, 0) => {
            problem("flux", format!("{} is too old", version_text(version)), WHERE)
        }
        Some(version) if version < (0, 84, 0) => {
            let version = version_text(version);
            let detail =
                format!("{version}: a job that is aborted fails, but not with its own code");
            limited("flux", detail, "flux-core 0.84 has that")
        }
        Some(version) => fine("flux", version_text(version)),
    }
}

const NAME_THE_LIBRARY: &str =
    "name the libpmix that your Open MPI 5 uses with -o pmix.library=PATH";

fn library(choice: Choice) -> Finding {
    match Loaded::new(choice) {
        Ok(library) => {
            let (version, Choice { path, reason }) =
                (version_text(library.version), library.choice);
            fine("libpmix", format!("OpenPMIx {version} from {} ({reason})", path.display()))
        }
        Err(error) => problem(
            "libpmix",
            format!("{error:#}"),
            "install OpenPMIx 4.2 or later (on Debian: libpmix2), or put Open MPI 5 on PATH",
        ),
    }
}

fn program_and_library(program: &Path, choice: Choice) -> Vec<Finding> {
    let name = program.display();
    let finding = if locate::links_open_mpi_5(program, &locate::own_variables()) {
        fine("program", format!("{name} links Open MPI 5 or later"))
    } else if choice.reason == Reason::OpenMpi(program.into()) {
        fine("program", format!("{name} links libpmix"))
    } else {
        let detail = format!("{name} links neither Open MPI 5 nor libpmix, but may load them");
        limited(
            "program",
            detail,
            &format!("if the libpmix below is not theirs, {NAME_THE_LIBRARY}"),
        )
    };
    vec![finding, library(choice)]
}

fn open_mpi_and_library(choice: Choice) -> Vec<Finding> {
    let variables = locate::own_variables();
    let program = locate::open_mpi(&variables);
    let banner = program
        .as_ref()
        .and_then(|program| output(&[program.as_os_str(), "--version".as_ref()]).ok());
    let open_mpi = banner.and_then(|banner| parse_version(&banner.replace(" v", " ")));
    let mut findings = vec![match (open_mpi, &program) {
        (Some(version), Some(program)) => {
            fine("open-mpi", format!("{} ({})", version_text(version), program.display()))
        }
        _ => limited(
            "open-mpi",
            "none on PATH",
            "put your program's Open MPI on PATH, so that its libpmix serves",
        ),
    }];
    let is_open_mpis = matches!(choice.reason, Reason::OpenMpi(_));
    findings.push(library(choice));
    if findings.iter().any(|finding| !finding.ok) {
        return findings;
    }
    findings.push(match open_mpi {
        Some((..5, ..)) => limited(
            "features",
            "Open MPI 4 boots; it has no Sessions or fault tolerance",
            "use Open MPI 5",
        ),
        Some(_) if is_open_mpis => {
            fine("features", "start-up, spawn, connect, Sessions and fault tolerance")
        }
        _ => limited(
            "features",
            "start-up, spawn and connect; Sessions only if ranks use this series",
            NAME_THE_LIBRARY,
        ),
    });
    findings
}

/// How the ranks of the test job imitate the user's program.
struct Probe {
    /// The libpmix that the ranks load. The server then loads it too, as for a program that links it.
    library: String,
    /// The user's program. It is not run, but only named on the ranks' command line, where the plugin
    /// looks for what a job will run.
    program: Option<String>,
}

/// Runs the test job: two ranks exchange a key, in the current Flux instance if there is one. The job
/// gets only the user's own options, as any of ours would switch PMIx on where a site has not.
fn run_test_job(has_flux: bool, options: &[String], probe: &Probe) -> Result<Vec<Finding>> {
    let own = env::current_exe()?;
    let own = own.to_str().context("this command's path is not UTF-8")?;
    let flux_run = ["flux", "run", "-t30s", "-n2"];
    let mut launcher = match has_flux {
        false => vec![own, "run", "-N2"],
        true if output(&["flux", "getattr", "size"]).is_ok() => flux_run.to_vec(),
        true => [&["flux", "start", "--test-size=2"], &flux_run[..], &["-N2"]].concat(),
    };
    launcher.extend(options.iter().flat_map(|option| ["-o", option]));
    let ranks: Vec<_> =
        [own, "probe", &probe.library].into_iter().chain(probe.program.as_deref()).collect();
    let run = |more: &[&str]| {
        output(&[&launcher[..], more, &ranks].concat()).map_err(|error| error.to_string())
    };
    let ran = run(&[]);
    let unserved = ran.as_ref().is_err_and(|error| error.contains(NO_SERVER));
    let installed = Installation::find().map(|installation| installation.plugin());
    let plugin = match (&installed, has_flux) {
        (_, true) if unserved && run(&["-o", "pmi=pmix"]).is_ok() => problem(
            "plugin",
            "Flux's shell finds it, but this job gets no PMIx, so each rank of Open MPI 5 would run alone",
            "give -o mpi=openmpi@5; the site's pmix-default or pmi, or an option mpi or pmi of this job or its instance, is the cause",
        ),
        (_, true) if unserved => {
            let cure =
                if installed.is_some() { "run: eval \"$(flux-pmix env)\"" } else { HOW_TO_INSTALL };
            problem("plugin", "Flux's shell does not find it", cure)
        }
        (_, true) if ran.is_ok() => fine("plugin", "Flux's shell finds a plugin that serves PMIx"),
        (Some(path), _) => fine("plugin", format!("installed as {}", path.display())),
        (None, _) => limited("plugin", "not installed", HOW_TO_INSTALL),
    };
    let how = format!("two ranks under `{}`", launcher.join(" "));
    let job = match ran {
        Ok(_) => fine("job", format!("{how} exchanged their keys")),
        Err(error) => problem(
            "job",
            format!("{how} failed: {error}"),
            "mend any problem above, or see docs/troubleshooting.md",
        ),
    };
    Ok(vec![plugin, job])
}

pub fn probe(library: &Path) -> Result<()> {
    ensure!(has_server(), NO_SERVER);
    let library = Loaded::new(locate::choose(Some(library), &locate::own_variables()))?;
    // SAFETY: this command has no other thread.
    let client = unsafe { Client::connect(library) }?;
    ensure!(client.size()? == 2, "the job has {} ranks, not 2", client.size()?);
    client.put("probe", &client.rank().to_string())?;
    client.exchange()?;
    let other = 1 - client.rank();
    ensure!(client.get(Some(other), "probe")? == other.to_string(), "rank {other}'s key is wrong");
    client.finalize()
}
