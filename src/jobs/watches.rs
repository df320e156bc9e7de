//! How the user's other jobs end, as their eventlogs tell it.

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;

use anyhow::Result;
use flux_pmix_core::input::Input;
use flux_pmix_core::job::JobId;
use flux_pmix_flux::api::Broker;
use flux_pmix_flux::formats::events;
use flux_pmix_flux::formats::events::failure;

use super::eventlog;
use crate::mailbox;

/// The jobs whose end has yet to be reported.
#[derive(Default)]
pub struct Watches(Rc<RefCell<HashSet<JobId>>>);

impl Watches {
    /// Reports the job's first failure, or else its end. A job that Flux does not know has ended.
    pub fn add(&self, broker: Broker, job: JobId) -> Result<()> {
        if !self.0.borrow_mut().insert(job) {
            return Ok(());
        }
        let mut unreported = Some(self.0.clone());
        eventlog::follow(broker, job, events::MAIN, move |event| {
            let failure = event.as_ref().and_then(failure);
            if let Some(watched) = unreported.take_if(|_| failure.is_some() || event.is_none()) {
                watched.borrow_mut().remove(&job);
                mailbox::deliver(Input::JobEnded(job, failure));
            }
        })
    }
}
