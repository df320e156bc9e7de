//! The shell options that concern us, and who has set them: the user, an enclosing instance or the site.

use std::cell::OnceCell;
use std::env;
use std::ffi::CString;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::activation::{self, Activation, BY_DEFAULT};
use super::guest;
use crate::flux::api::{ANY_BROKER, Shell};
use crate::flux::jobs::jobspec;
use crate::model::options::boolean;
use crate::model::{App, JobId};

/// The `pmix.*` options of `flux batch` or `flux alloc`, which its brokers and their shells inherit.
pub const OF_INSTANCE: &str = "FLUX_PMIX_DEFAULT_OPTIONS";

thread_local! {
    static USERS: OnceCell<Value> = const { OnceCell::new() };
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
    pub fn read(shell: Shell, info: &Value) -> Result<Self> {
        let mut values = json!({});
        for name in ["mpi", "pmi", "pmix", "pmix-plan", BY_DEFAULT] {
            values[name] = shell.option(&CString::new(name)?)?;
        }
        let argv = serde_json::from_value(info["jobspec"]["tasks"][0]["command"].clone());
        let starts_flux = App { argv: argv.unwrap_or_default(), ..App::default() }.starts_flux();
        let (job, tasks) = (info["jobid"].as_u64().context("no job id")?, info["ntasks"].as_u64());
        let is_guest = guest::is_guest(info);
        let mut options =
            Self { shell, job, values, starts_flux, is_guest, activation: Activation::Off };
        let tasks = tasks.unwrap_or(1).try_into()?;
        options.activation =
            activation::decide(&options.values, || options.users(), tasks, starts_flux);
        Ok(options)
    }

    /// rc files change the shell's own copy of the jobspec. If Flux does not give the original, all
    /// options count as the user's.
    fn users(&self) -> Value {
        let look_up = || {
            let request = jobspec::lookup_request(self.job);
            let answer = self.shell.broker()?.ask("job-info.lookup", ANY_BROKER, &request)?;
            anyhow::Ok(answer["jobspec"]["attributes"]["system"]["shell"]["options"].clone())
        };
        USERS.with(|users| users.get_or_init(|| look_up().unwrap_or(self.values.clone())).clone())
    }

    /// The job's own `pmix.*` go before those of its instance, and those before the site's.
    pub fn pmix(&self) -> Result<Value> {
        let by_default = &self.values[BY_DEFAULT];
        ensure!(
            by_default.is_null() || boolean(by_default).is_some(),
            "{BY_DEFAULT} cannot be {by_default}; use on or off"
        );
        let mut pmix = self.values["pmix"].clone();
        let Ok(of_instance) = env::var(OF_INSTANCE) else { return Ok(pmix) };
        let of_instance: Value = serde_json::from_str(&of_instance).context(OF_INSTANCE)?;
        if pmix.is_null() {
            return Ok(of_instance);
        }
        let users = self.users();
        for (key, value) in of_instance.as_object().into_iter().flatten() {
            if let Some(pmix) = pmix.as_object_mut().filter(|_| users["pmix"][key].is_null()) {
                pmix.insert(key.clone(), value.clone());
            }
        }
        Ok(pmix)
    }
}
