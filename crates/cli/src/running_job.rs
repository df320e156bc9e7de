//! Finds the shells of running jobs, and gives them commands.

use std::ffi::CStr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use flux_pmix_core::inspection::Command;
use flux_pmix_core::inspection::report::Report;
use flux_pmix_core::job::JobId;
use flux_pmix_core::notation::IdSet;
use flux_pmix_flux::api::broker::{ANY_BROKER, Broker, errno_of, job_name, parse_job_id};
use flux_pmix_flux::formats::service;
use nix::unistd::gethostname;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::launch::inherited::say;

/// How long a shell gets to answer a ping.
const PING_LIMIT: Duration = Duration::from_millis(1200);

/// How many of a job's first shells are tried, in case some are stuck.
const SHELLS_TRIED: usize = 4;

/// Longer than any command can take to gather the answers of the job's nodes.
const ANSWER_LIMIT: Duration = Duration::from_secs(120);

/// How often a command that waits for its answer asks whether the job still runs.
const END_CHECK_PERIOD: Duration = Duration::from_millis(250);

/// How many instances within instances are searched for jobs.
const DEEPEST_NESTING: u32 = 8;

const ATTRIBUTES: [&str; 7] =
    ["userid", "state", "name", "ranks", "nodelist", "ntasks", "annotations"];
/// `FLUX_JOB_STATE_RUN`. The states before it are lower.
const STATE_RUN: u32 = 16;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct RunningJob {
    pub id: JobId,
    pub name: String,
    pub nodelist: String,
    pub ntasks: u32,
    userid: u32,
    state: u32,
    /// The ranks of the job's brokers, and not its MPI ranks.
    ranks: String,
    /// A job that is a Flux instance gives its URI here.
    annotations: Value,
}

impl RunningJob {
    pub fn named(instance: Broker, text: &str) -> Result<Self> {
        let request = json!({ "id": parse_job_id(text)?, "attrs": ATTRIBUTES });
        let job = match instance.ask("job-list.list-id", ANY_BROKER, &request) {
            Err(error) if errno_of(&error) == Some(libc::ENOENT) => bail!("there is no job {text}"),
            answer => Self::deserialize(&answer?["job"])?,
        };
        match job.state {
            STATE_RUN => Ok(job),
            ..STATE_RUN => bail!("job {text} has not started yet"),
            _ => bail!("job {text} has ended"),
        }
    }

    /// The user's running jobs that use PMIx, or may, each with whether its first shell has answered.
    pub fn of_user(instance: Broker) -> Result<Vec<(Self, bool)>> {
        let mut listed = Vec::new();
        for job in Self::all_of_user(instance)? {
            match job.ping(instance, service::PING, job.brokers()?.first().unwrap_or(0)) {
                Err(Some(libc::ENOSYS)) => {}
                answer => listed.push((job, answer.is_ok())),
            }
        }
        Ok(listed)
    }

    fn all_of_user(instance: Broker) -> Result<Vec<Self>> {
        let answer = instance.ask(
            "job-list.list",
            ANY_BROKER,
            &service::running_jobs_request(&ATTRIBUTES),
        )?;
        Ok(Vec::deserialize(&answer["jobs"])?)
    }

    /// Connects to the Flux instance that this job is, if it is one, as a job of `flux batch` is.
    fn own_instance(&self) -> Result<Option<Broker>> {
        let Some(uri) = self.annotations["user"]["uri"].as_str() else { return Ok(None) };
        let here = gethostname()?.to_string_lossy().into_owned();
        let broker = checked_uri(uri, &here).and_then(|uri| Broker::connect(Some(&uri)));
        broker.map(Some).with_context(|| format!("job {} is a Flux instance", job_name(self.id)))
    }

    /// The reports of the jobs that run inside this one, or else its own.
    pub fn reports(&self, instance: Broker, command: &Command, depth: u32) -> Result<Vec<Report>> {
        let (mut reports, mut failure) = (Vec::new(), None);
        if let Some(inner) = self.own_instance()?.filter(|_| depth < DEEPEST_NESTING) {
            // A job inside may end at any time, so one that fails must not hide the reports of the others.
            for job in Self::all_of_user(inner)?.iter().rev() {
                match job.reports(inner, command, depth + 1) {
                    Ok(found) => reports.extend(found),
                    Err(error) => {
                        failure = Some(error).inspect(|error| say(&format!("flux-pmix: {error:#}")))
                    }
                }
            }
        }
        if reports.is_empty() && failure.is_none() {
            reports.push(self.command(instance, command.clone())?);
        }
        ensure!(!reports.is_empty(), "no job inside job {} answers", job_name(self.id));
        Ok(reports)
    }

    fn brokers(&self) -> Result<IdSet> {
        self.ranks.trim_matches(['[', ']']).parse()
    }

    fn topic(&self, method: &CStr) -> String {
        service::topic_of(self.userid, self.id, method)
    }

    /// The error is an errno, or `None` for silence. Pings go one at a time, as a wait that times out
    /// loses the answers to other requests.
    fn ping(&self, instance: Broker, method: &CStr, broker: u32) -> Result<(), Option<i32>> {
        let sent = instance.call(&self.topic(method), broker, &json!({}));
        match sent.map_err(|error| errno_of(&error))? {
            ping if !ping.is_answered_within(PING_LIMIT) => Err(None),
            ping => ping.get().map(drop).map_err(|error| errno_of(&error)),
        }
    }

    /// The broker of the first shell that answers, and the brokers tried before it.
    fn find_shell(&self, instance: Broker) -> Result<(u32, IdSet)> {
        let (name, brokers) = (job_name(self.id), self.brokers()?);
        let (mut silent, mut lacks_service) = (IdSet::default(), false);
        for broker in brokers.iter().take(SHELLS_TRIED) {
            match self.ping(instance, service::COMMAND_PING, broker) {
                Ok(()) => return Ok((broker, silent)),
                Err(Some(libc::EPERM)) => {
                    bail!("job {name} is another user's; only its owner and the instance's may ask")
                }
                Err(errno) => lacks_service |= errno == Some(libc::ENOSYS),
            }
            silent.insert(broker);
        }
        ensure!(
            !lacks_service,
            "job {name} runs without this version of the flux-pmix plugin, or is just starting or ending"
        );
        bail!(
            "no answer comes from the first shells of job {name}, which runs on {}",
            self.nodelist
        )
    }

    pub fn command(&self, instance: Broker, command: Command) -> Result<Report> {
        let (broker, silent) = self.find_shell(instance)?;
        let mut report = self.ask_shell(instance, command, broker, silent)?;
        for id in report.jobs.iter_mut().filter_map(|job| job.id.as_mut()) {
            *id = job_name(id.parse()?);
        }
        Ok(report)
    }

    fn ask_shell(
        &self,
        instance: Broker,
        command: Command,
        broker: u32,
        silent: IdSet,
    ) -> Result<Report> {
        let name = job_name(self.id);
        let request = json!({ "command": [command, silent] });
        let pending = instance.call(&self.topic(service::COMMAND), broker, &request)?;
        let asked = Instant::now();
        // Flux does not answer for a shell that has exited.
        while !pending.is_answered_within(END_CHECK_PERIOD) {
            Self::named(instance, &name)?;
            ensure!(
                asked.elapsed() < ANSWER_LIMIT,
                "no answer comes from the shell of job {name} on broker {broker}"
            );
        }
        let answer = match pending.get() {
            Err(error) if errno_of(&error) == Some(libc::ENOSYS) => {
                bail!("job {name} has just ended")
            }
            answer => answer?,
        };
        if let Some(error) = answer["error"].as_str() {
            bail!("{error}");
        }
        Report::deserialize(&answer["report"]).context("the job's answer is malformed")
    }
}

/// Checks a job's URI, which comes from a broker. Its scheme chooses a library to load, and ssh gives
/// its path to a remote shell, so only the two forms that Flux itself writes are accepted. A URI on
/// the host `here` is made local, as it needs no ssh.
fn checked_uri(uri: &str, here: &str) -> Result<String> {
    let is_plain = |text: &str| {
        !text.starts_with('-')
            && text.chars().all(|c| c.is_alphanumeric() || "/._-+@=,".contains(c))
    };
    let (scheme, rest) = uri.split_once("://").unwrap_or_default();
    match (scheme, rest.split_once('/')) {
        ("local", Some(("", _))) => Ok(uri.to_owned()),
        ("ssh", Some((host, path))) if host == here => Ok(format!("local:///{path}")),
        ("ssh", Some(_)) if is_plain(rest) => Ok(uri.to_owned()),
        _ => bail!("its URI, {uri:?}, is not that of a socket on a host"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_uri_names_a_socket_and_no_library_or_command() {
        assert_eq!(checked_uri("ssh://a/tmp/ƒ2/local-0", "a").unwrap(), "local:///tmp/ƒ2/local-0");
        assert_eq!(checked_uri("ssh://b/tmp/ƒ2/local-0", "a").unwrap(), "ssh://b/tmp/ƒ2/local-0");
        for forged in
            ["other://a/b", "ssh://b/tmp;id", "ssh://b/$(id)", "ssh://-oA=b/c", "ssh://b/c?d=e"]
        {
            assert!(checked_uri(forged, "a").is_err(), "{forged}");
        }
    }
}
