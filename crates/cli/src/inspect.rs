//! `ps`, `stacks`, `why` and `release`.

use anyhow::{Result, ensure};
use clap::Args;
use flux_pmix_core::inspection::report::{self, Report};
use flux_pmix_core::inspection::{Command, StackOptions};
use flux_pmix_core::notation::IdSet;
use flux_pmix_flux::api::broker::{Broker, job_name};
use serde::Serialize;
use serde_json::json;

use crate::launch::inherited::print;
use crate::running_job::RunningJob;

#[derive(Args)]
pub struct Ps {
    /// Show these ranks alone, such as 0-3,7, with all of their process ids
    #[arg(short, long, value_parser = ranks, requires = "jobid")]
    ranks: Option<IdSet>,
    /// Print JSON, with every process id
    #[arg(long)]
    json: bool,
    /// Without one, list your PMIx jobs
    jobid: Option<String>,
}

#[derive(Args)]
pub struct Stacks {
    /// Sample these ranks alone, such as 0-3,7
    #[arg(short, long, value_parser = ranks)]
    ranks: Option<IdSet>,
    /// Sample all threads, and not only the main one
    #[arg(short, long, visible_alias = "all-threads")]
    threads: bool,
    /// Show every call, within MPI too
    #[arg(short, long)]
    full: bool,
    /// Print a picture for Graphviz
    #[arg(long, conflicts_with = "json")]
    dot: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    jobid: String,
}

#[derive(Args)]
pub struct Why {
    /// Print JSON
    #[arg(long)]
    json: bool,
    jobid: String,
}

fn ranks(text: &str) -> Result<IdSet> {
    let ranks: IdSet = text.replace(' ', "").trim_matches(['[', ']']).parse()?;
    ensure!(!ranks.is_empty(), "it names no rank");
    Ok(ranks)
}

pub fn ps(Ps { ranks, json, jobid }: Ps) -> Result<u8> {
    let broker = Broker::open()?;
    let Some(jobid) = jobid else { return list(broker, json) };
    let all = json.then(|| IdSet::below(IdSet::MAX));
    let command = Command::Ps { ranks: ranks.clone().or(all) };
    let reports = RunningJob::named(broker, &jobid)?.reports(broker, &command, 0)?;
    check_ranks(&reports, ranks)?;
    if json { show(&[joined(reports)], as_json) } else { show(&reports, report::as_table) }
}

pub fn stacks(Stacks { ranks, threads, full, dot, json, jobid }: Stacks) -> Result<u8> {
    let broker = Broker::open()?;
    let options = StackOptions {
        ranks: ranks.clone(),
        all_threads: threads,
        full_depth: full,
        only_communicating: false,
    };
    let reports =
        RunningJob::named(broker, &jobid)?.reports(broker, &Command::Stacks(options), 0)?;
    check_ranks(&reports, ranks)?;
    let has_stacks =
        reports.iter().flat_map(|report| &report.jobs).any(|job| !job.stacks.is_empty());
    let status = match (json, dot) {
        (true, _) => show(&[joined(reports)], as_json),
        (_, true) => show(&[joined(reports)], report::as_dot),
        _ => show(&reports, report::as_tree),
    };
    Ok(status?.max((!has_stacks).into()))
}

pub fn why(Why { json, jobid }: Why) -> Result<u8> {
    let broker = Broker::open()?;
    let reports = RunningJob::named(broker, &jobid)?.reports(broker, &Command::WHY, 0)?;
    if json { show(&[joined(reports)], as_json) } else { show(&reports, report::as_why) }
}

/// Merges the reports of the jobs inside a batch job, as JSON and Graphviz output must be one object.
fn joined(reports: Vec<Report>) -> Report {
    let empty = Report { jobs: Vec::new(), silent: None, verdict: None };
    reports.into_iter().fold(empty, |all, next| Report {
        jobs: [all.jobs, next.jobs].concat(),
        silent: all.silent.or(next.silent),
        verdict: all.verdict.max(next.verdict),
    })
}

pub fn release(jobid: &str) -> Result<u8> {
    let broker = Broker::open()?;
    let report = RunningJob::named(broker, jobid)?.command(broker, Command::Release)?;
    if let Some(silence) = report.silence() {
        anyhow::bail!("{silence}, which may still be held");
    }
    ensure!(report.jobs.iter().any(|job| job.reached.is_some()), "job {jobid} is not held");
    Ok(0)
}

fn check_ranks(reports: &[Report], ranks: Option<IdSet>) -> Result<()> {
    let size = reports
        .iter()
        .flat_map(|report| &report.jobs)
        .filter_map(|job| job.size)
        .max()
        .unwrap_or(0);
    let unknown = ranks.unwrap_or_default().without(&IdSet::below(size));
    ensure!(unknown.is_empty(), "the job has {size} ranks, so there is no rank {unknown}");
    Ok(())
}

fn as_json(data: &impl Serialize) -> String {
    format!("{}\n", json!(data))
}

/// Prints the reports, and returns the exit status: 1 if a node has not answered.
fn show(reports: &[Report], form: fn(&Report) -> String) -> Result<u8> {
    print(&reports.iter().map(form).collect::<String>())?;
    Ok(reports.iter().any(|report| report.silent.is_some()).into())
}

fn list(broker: Broker, json: bool) -> Result<u8> {
    let (mut rows, mut entries) =
        (vec![["JOBID", "NAME", "RANKS", "HOSTS"].map(str::to_owned)], Vec::new());
    for (RunningJob { id, name, ntasks, nodelist, .. }, answers) in RunningJob::of_user(broker)? {
        let id = job_name(id);
        entries.push(json!({ "id": id, "name": name, "size": ntasks, "hosts": nodelist, "answers": answers }));
        let remark = if answers { "" } else { "  (no answer comes from its first shell)" };
        rows.push([id, name, ntasks.to_string(), nodelist + remark]);
    }
    let text = if json { as_json(&json!({ "jobs": entries })) } else { report::columns(&rows) };
    print(&text)?;
    Ok(0)
}
