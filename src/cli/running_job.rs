//! Finds the shells of running jobs, and gives them commands.

use std::ffi::CStr;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::json;

use crate::flux::api::broker::{ANY_BROKER, Broker, errno_of, job_name, parse_job_id};
use crate::flux::formats::service;
use crate::model::report::Report;
use crate::model::{Command, IdSet, JobId};

/// How long a shell gets to show that it is there.
const PING_LIMIT: Duration = Duration::from_millis(1200);

/// How many of a job's first shells are tried, in case some are stuck.
const SHELLS_TRIED: usize = 4;

/// More than any command's gather can take.
const ANSWER_LIMIT: Duration = Duration::from_secs(120);

const ATTRIBUTES: [&str; 6] = ["userid", "state", "name", "ranks", "nodelist", "ntasks"];
/// `FLUX_JOB_STATE_RUN`. The states before it are lower.
pub const STATE_RUN: u32 = 16;

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct RunningJob {
    pub id: JobId,
    pub name: String,
    pub nodelist: String,
    pub ntasks: u32,
    userid: u32,
    state: u32,
    /// Of its brokers.
    ranks: String,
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

    /// The user's running jobs that use PMIx, or may: `false` for one whose first shell is silent.
    pub fn of_user(instance: Broker) -> Result<Vec<(Self, bool)>> {
        let request = service::running_jobs_request(&ATTRIBUTES);
        let answer = instance.ask("job-list.list", ANY_BROKER, &request)?;
        let mut listed = Vec::new();
        for job in Vec::<Self>::deserialize(&answer["jobs"])? {
            match job.ping(instance, job.brokers()?.first().unwrap_or(0)) {
                Err(Some(libc::ENOSYS)) => {}
                answer => listed.push((job, answer.is_ok())),
            }
        }
        Ok(listed)
    }

    fn brokers(&self) -> Result<IdSet> {
        self.ranks.trim_matches(['[', ']']).parse()
    }

    fn topic(&self, method: &CStr) -> String {
        service::topic_of(self.userid, self.id, method)
    }

    /// The error is an errno, or `None` for silence. Pings go one at a time, as a wait that times out
    /// loses the answers to other requests.
    fn ping(&self, instance: Broker, broker: u32) -> Result<(), Option<i32>> {
        let sent = instance.call(&self.topic(service::PING), broker, &json!({}));
        match sent.map_err(|error| errno_of(&error))? {
            ping if !ping.is_answered_within(PING_LIMIT) => Err(None),
            ping => ping.get().map(drop).map_err(|error| errno_of(&error)),
        }
    }

    /// The first shell that answers, and the brokers of those before it.
    fn find_shell(&self, instance: Broker) -> Result<(u32, IdSet)> {
        let (name, brokers) = (job_name(self.id), self.brokers()?);
        let (mut silent, mut lacks_service) = (IdSet::default(), false);
        for broker in brokers.iter().take(SHELLS_TRIED) {
            match self.ping(instance, broker) {
                Ok(()) => return Ok((broker, silent)),
                Err(Some(libc::EPERM)) => {
                    bail!("job {name} is another user's; only its owner and the instance's may ask")
                }
                Err(errno) => lacks_service |= errno == Some(libc::ENOSYS),
            }
            silent.insert(broker);
        }
        if lacks_service {
            bail!("job {name} does not use flux-pmix, or is just starting or ending");
        }
        bail!(
            "no answer comes from the first shells of job {name}, which runs on {}",
            self.nodelist
        )
    }

    pub fn command(&self, instance: Broker, command: Command) -> Result<Report> {
        let (name, (broker, silent)) = (job_name(self.id), self.find_shell(instance)?);
        let request = json!({ "command": [command, silent] });
        let pending = instance.call(&self.topic(service::COMMAND), broker, &request)?;
        if !pending.is_answered_within(ANSWER_LIMIT) {
            bail!("no answer comes from the shell of job {name} on broker {broker}");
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
        let mut report =
            Report::deserialize(&answer["report"]).context("the job's answer is malformed")?;
        for id in report.jobs.iter_mut().filter_map(|job| job.id.as_mut()) {
            *id = job_name(id.parse()?);
        }
        Ok(report)
    }
}
