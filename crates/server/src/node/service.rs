//! A node's PMIx server, from the open port through the first connection to libpmix's start.

use std::collections::VecDeque;
use std::path::PathBuf;

use anyhow::{Result, bail};
use flux_pmix_core::input::Input;
use flux_pmix_core::job::{Level, NodeSpec};
use flux_pmix_core::protocol::Effect;
use flux_pmix_libpmix::locate::{Choice, Reason};
use flux_pmix_libpmix::version_text;

use super::host::Host;
use super::library;
use crate::pmix::{Connection, Library, Port, Server, with_trusted_environment};
use crate::rank::client::ClientProcess;
use crate::rank::{environment, job_dir};

/// The limit on events that are kept until the server starts. libpmix keeps the same number for ranks that
/// have yet to ask for them.
const MAX_DEFERRED_EVENTS: usize = 512;

pub struct Service {
    pub port: Port,
    library: Option<&'static Library>,
    pub server: Option<Server>,
    /// What the protocol has asked of the server before that started.
    pub deferred: VecDeque<Effect>,
    /// The first connection, until the server takes it. It stays open even if the server cannot start, as a
    /// rank whose connection is closed would run on alone.
    pub unserved: Option<Connection>,
}

impl Service {
    /// Opens the port. A library that the user has named is loaded now, so that a wrong one fails the job
    /// before any rank starts.
    pub fn open(spec: &NodeSpec) -> Result<Self> {
        let named = spec.job.options.library.as_ref().filter(|_| spec.job.activation.is_on());
        Ok(Self {
            port: Port::open(&spec.job)?,
            library: named.map(|_| library::load_for(spec, None)).transpose()?,
            server: None,
            deferred: VecDeque::new(),
            unserved: None,
        })
    }

    /// For a node that gets a spawned job before any rank of its own has connected.
    pub fn use_library_of_parent(&mut self, path: PathBuf, spec: &NodeSpec) -> Result<()> {
        if self.library.is_none() {
            let choice = Choice { path, reason: Reason::Parent };
            self.library = Some(library::load(spec, choice, &spec.job.variables)?);
        }
        Ok(())
    }

    /// Starts libpmix's server, and returns the `Input::Serving` for the protocol.
    pub fn start(
        &mut self,
        spec: &NodeSpec,
        client: Option<&ClientProcess>,
        host: &mut impl Host,
    ) -> Result<Input> {
        if let Some(cause) = &spec.refusal {
            bail!("{cause}");
        }
        let library = self.library.map_or_else(|| library::load_for(spec, client), Ok)?;
        let (version, Choice { path, reason }) = (version_text(library.version), &library.choice);
        let text = format!("serving with OpenPMIx {version} from {} ({reason})", path.display());
        host.log(Level::Debug, &text);
        if let Some(warning) =
            environment::treematch_warning(&spec.job).filter(|_| spec.job.is_leader())
        {
            host.log(Level::Warning, &warning);
        }
        job_dir::check_space(&spec.job.tmpdir)?;
        self.server =
            Some(with_trusted_environment(spec, || Server::start(library, spec, &self.port))?);
        self.library = Some(library);
        Ok(Input::Serving(library.version.0 as u8, path.clone()))
    }

    /// Does nothing before the server has started.
    pub fn with_server(&mut self, call: impl FnOnce(&mut Server) -> Result<()>) -> Result<()> {
        self.server.as_mut().map_or(Ok(()), call)
    }

    pub fn defer(&mut self, effect: Effect) {
        let is_event = |effect: &Effect| matches!(effect, Effect::Notify(_));
        if self.deferred.iter().filter(|effect| is_event(effect)).count() > MAX_DEFERRED_EVENTS
            && let Some(oldest) = self.deferred.iter().position(is_event)
        {
            self.deferred.remove(oldest);
        }
        if !self.deferred.contains(&effect) || is_event(&effect) {
            self.deferred.push_back(effect);
        }
    }
}
