//! The shell options that concern us, and who has set them: the user, an enclosing instance or the site.

use std::cell::{Cell, OnceCell};
use std::env;
use std::ffi::CString;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use flux_pmix_core::job::options::{boolean, is_for_inspection};
use flux_pmix_core::job::{Activation, App, JobId, Options, Variables};
use flux_pmix_flux::api::{ANY_BROKER, Shell};
use flux_pmix_libpmix::locate;
use serde::Deserialize;
use serde_json::{Value, json};

use super::activation::{self, BY_DEFAULT, Tasks};
use super::guest;
use crate::jobs::jobspec;

/// The options `mpi` and `pmix` of `flux batch` or `flux alloc`, which its brokers and their shells inherit.
const MPI_OF_INSTANCE: &str = "FLUX_PMIX_DEFAULT_MPI";
const PMIX_OF_INSTANCE: &str = "FLUX_PMIX_DEFAULT_OPTIONS";

thread_local! {
    /// These two outlast each load of the plugin, as its library is never unloaded.
    static SUBMITTED: OnceCell<Value> = const { OnceCell::new() };
    static HAS_MPI_OF_INSTANCE: Cell<bool> = const { Cell::new(false) };
}

pub struct ShellOptions {
    shell: Shell,
    job: JobId,
    pub values: Value,
    pub starts_flux: bool,
    pub is_guest: bool,
    pub activation: Activation,
}

impl ShellOptions {
    /// The first call gives the shell the `mpi` of its instance, in time for Flux's rc files to read it.
    pub fn read(shell: Shell, info: &Value) -> Result<Self> {
        let mut values = json!({});
        for name in ["mpi", "pmi", "pmix", "pmix-plan", BY_DEFAULT] {
            values[name] = shell.option(&CString::new(name)?)?;
        }
        let argv = serde_json::from_value(info["jobspec"]["tasks"][0]["command"].clone());
        let command = App { argv: argv.unwrap_or_default(), ..App::default() };
        let mut options = Self {
            shell,
            job: info["jobid"].as_u64().context("no job id")?,
            values,
            starts_flux: command.starts_flux(),
            is_guest: guest::is_guest(info),
            activation: Activation::Off,
        };
        options.take_mpi_of_instance()?;
        let tasks = Tasks {
            count: info["ntasks"].as_u64().unwrap_or(1).try_into()?,
            start_flux: options.starts_flux,
            link_open_mpi_5: || links_open_mpi_5(shell, &command.argv),
        };
        options.activation = activation::decide(&options.values, || options.users(), tasks);
        Ok(options)
    }

    /// Reads a variable that the enclosing instance has set. A guest's shell ignores it, as another
    /// user has chosen that shell's environment.
    fn of_instance(&self, variable: &str) -> Option<String> {
        env::var(variable).ok().filter(|_| !self.is_guest)
    }

    /// Applies the instance's `mpi`. That overrides the site's defaults, but not a job's own `mpi` or `pmi`.
    fn take_mpi_of_instance(&mut self) -> Result<()> {
        let is_given = |name| !self.values[name].is_null() && !self.submitted()[name].is_null();
        if let Some(mpi) = self.of_instance(MPI_OF_INSTANCE)
            && !(HAS_MPI_OF_INSTANCE.get() || is_given("mpi") || is_given("pmi"))
        {
            self.values["mpi"] = mpi.into();
            self.shell.set_option(c"mpi", Some(&self.values["mpi"]))?;
            HAS_MPI_OF_INSTANCE.set(true);
        }
        Ok(())
    }

    /// The shell options as submitted. They are asked of Flux, as rc files change the shell's own
    /// copy of the jobspec. If Flux does not answer with them, all options count as the user's.
    fn submitted(&self) -> Value {
        let look_up = || {
            let request = jobspec::lookup_request(self.job);
            let answer = self.shell.broker()?.ask("job-info.lookup", ANY_BROKER, &request)?;
            anyhow::Ok(answer["jobspec"]["attributes"]["system"]["shell"]["options"].clone())
        };
        SUBMITTED.with(|it| it.get_or_init(|| look_up().unwrap_or(self.values.clone())).clone())
    }

    /// What the user has given the job, and the `mpi` that it has from its instance.
    fn users(&self) -> Value {
        let mut users = self.submitted();
        if HAS_MPI_OF_INSTANCE.get() {
            users = json!({ "mpi": self.values["mpi"], "pmix": users["pmix"] });
        }
        users
    }

    pub fn has_pmix_of_user(&self) -> bool {
        !self.values["pmix"].is_null() && !self.submitted()["pmix"].is_null()
    }

    /// One of the user's `pmix.*` options that means nothing to a job without PMIx.
    pub fn users_ineffective_key(&self) -> Option<String> {
        let users = self.has_pmix_of_user().then(|| self.submitted())?;
        users["pmix"].as_object()?.keys().find(|key| !is_for_inspection(key)).cloned()
    }

    pub fn parsed(&self) -> Result<Options> {
        Options::parse(&self.pmix()?)
    }

    /// The merged `pmix.*` options. The job's own override those of its instance, which override the site's.
    fn pmix(&self) -> Result<Value> {
        let by_default = &self.values[BY_DEFAULT];
        ensure!(
            by_default.is_null() || boolean(by_default).is_some(),
            "{BY_DEFAULT} cannot be {by_default}; use on or off"
        );
        let mut pmix = self.values["pmix"].clone();
        let Some(of_instance) = self.of_instance(PMIX_OF_INSTANCE) else { return Ok(pmix) };
        let of_instance: Value = serde_json::from_str(&of_instance).context(PMIX_OF_INSTANCE)?;
        if pmix.is_null() {
            return Ok(of_instance);
        }
        let users = self.submitted();
        for (key, value) in of_instance.as_object().into_iter().flatten() {
            if let Some(pmix) = pmix.as_object_mut().filter(|_| users["pmix"][key].is_null()) {
                pmix.insert(key.clone(), value.clone());
            }
        }
        Ok(pmix)
    }

    /// The variables by which a job that is an instance passes its options on to the jobs inside.
    pub fn for_inner_jobs(&self) -> Result<Vec<(String, String)>> {
        let mut variables = Vec::new();
        // A job that has asked for PMIx may also start an instance from a script.
        if (self.starts_flux || self.activation == Activation::Asked)
            // Flux's commands give `none` to every instance whose user has given nothing.
            && let Some(mpi) = self.values["mpi"].as_str().filter(|&mpi| mpi != "none")
            && (self.activation == Activation::Asked || !self.users()["mpi"].is_null())
        {
            variables.push((MPI_OF_INSTANCE.to_owned(), mpi.to_owned()));
        }
        if self.starts_flux && self.has_pmix_of_user() {
            self.parsed()?;
            variables.push((PMIX_OF_INSTANCE.to_owned(), self.pmix()?.to_string()));
        }
        Ok(variables)
    }
}

/// Whether any program among a command's first words links Open MPI 5. Relative paths work, as the
/// shell runs in the job's directory.
fn links_open_mpi_5(shell: Shell, argv: &[String]) -> bool {
    let variables = shell.environment().ok().and_then(|all| Variables::deserialize(all).ok());
    let variables = variables.unwrap_or_default();
    let programs = locate::programs_in(argv, Path::new("."), &variables);
    programs.iter().any(|program| locate::links_open_mpi_5(program, &variables))
}
