//! Starts the ranks of spawned jobs that run on the parent job's own cores. They are not Flux tasks,
//! so what Flux does for a task is done here.

use anyhow::{Context, Result};
use flux_pmix_core::input::Input;
use flux_pmix_core::job::{Ending, Proc, Stream, Variables};
use flux_pmix_core::notation::IdSet;
use flux_pmix_flux::api::Shell;
use flux_pmix_flux::api::subprocess::{Event, Subprocess};
use flux_pmix_server::node::RankLaunch;
use flux_pmix_server::rank::binding::Binding;
use flux_pmix_server::rank::limits;
use flux_pmix_server::rank::redirection::{Redirection, Taken};

use super::forwarder::{self, Forwarder};
use crate::mailbox::{self, Mail};

/// Starts a rank, and returns its process id. The shell is kept running until the process has ended.
pub fn start(shell: Shell, forwarder: Option<&Forwarder>, launch: RankLaunch) -> Result<i32> {
    let job = launch.job;
    let binding = launch.cpus.map(|cpus| Binding::new(job, cpus)).transpose()?;
    let (proc, owner) =
        (Proc { job: job.map.name, rank: launch.rank }, job.output_owner(launch.rank));
    let (_, app) = job.app_of(proc.rank).context("a rank has no program")?;
    let environment: Vec<_> =
        environment(shell, launch)?.iter().map(|(name, value)| format!("{name}={value}")).collect();
    let redirection =
        Redirection::prepare(job, forwarder.map_or(Taken::Nothing, |_| Taken::Output))?;
    let before_exec = || {
        if let Some(Err(error)) = redirection.as_ref().map(Redirection::replace_streams) {
            eprintln!("pmix: {error:#}");
        }
        limits::restore_for_rank();
        if let Some(Err(error)) = binding.as_ref().map(Binding::apply) {
            eprintln!("pmix: cannot bind a rank to its CPUs or their memory: {error}");
        }
    };
    let on_event = move |event: Event| match event {
        Event::Line(stream, line) => {
            let stream = if stream == c"stdout" { Stream::Stdout } else { Stream::Stderr };
            mailbox::post(Mail::Output(owner, stream, line.to_vec()));
        }
        Event::Ended(status) => {
            mailbox::deliver(Input::Exited(proc, Ending::from_wait_status(status)));
            mailbox::or_fail(shell.remove_completion_ref());
        }
    };
    let subprocess = Subprocess {
        argv: &app.argv,
        environment: &environment,
        cwd: &app.cwd,
        before_exec: &before_exec,
    };
    let program = app.argv.first().map_or("", String::as_str);
    let pid = subprocess
        .start(shell.broker()?, on_event)
        .with_context(|| format!("rank {} on {} cannot run {program}", proc.rank, job.host()))?;
    shell.add_completion_ref()?;
    mailbox::or_fail(forwarder::connect(forwarder, owner.rank, redirection));
    Ok(pid)
}

fn environment(
    shell: Shell,
    RankLaunch { job, rank, environment, .. }: RankLaunch,
) -> Result<Variables> {
    let mut variables = job.variables.clone();
    let numbers = [
        ("FLUX_TASK_RANK", rank),
        ("FLUX_TASK_LOCAL_ID", job.local_ranks().position(rank).unwrap_or(0)),
        ("FLUX_JOB_SIZE", job.map.size()),
        ("FLUX_JOB_NNODES", job.map.nodes.len()),
    ];
    variables.extend(numbers.map(|(name, number)| (name.to_owned(), number.to_string())));
    // Flux may have set `CUDA_VISIBLE_DEVICES` only for each task, and not in the job's environment.
    let gpus: IdSet =
        shell.own_rank_info()?["resources"]["gpus"].as_str().unwrap_or_default().parse()?;
    if !gpus.is_empty() && shell.option(c"gpu-affinity")? != "off" {
        let list: Vec<_> = gpus.iter().map(|gpu| gpu.to_string()).collect();
        variables.insert("CUDA_VISIBLE_DEVICES".to_owned(), list.join(","));
    }
    variables.retain(|name, _| !environment.unset.contains(name));
    variables.extend(environment.set);
    Ok(variables)
}
