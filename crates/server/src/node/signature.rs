//! The signature on a spawned job. It proves to a node that a rank of its own job asked for the spawn,
//! whoever has carried the message.

use anyhow::{Context, Result};
use flux_pmix_core::job::{App, Child, Failure, JobId, JobMap, JobSpec, Namespace, Origin};

use super::host::Host;

/// The signed bytes start with this, so that they cannot pass for a Flux jobspec or request, which are
/// JSON.
const PURPOSE: &str = "flux-pmix: start a spawned job";

/// The bytes that are signed. They name the host's job and the child, so a signature starts nothing in
/// another job, nor twice on one node. The nodes and the numbers of ranks are left out, as the spawning
/// node learns them through brokers too.
fn payload(job: JobId, name: Namespace, origin: &Origin, apps: &[App]) -> Result<Vec<u8>> {
    Ok(postcard::to_stdvec(&(PURPOSE, job, name, origin, apps))?)
}

/// On the spawning node.
pub fn sign(
    job: JobId,
    Child { origin, apps }: &Child,
    host: &impl Host,
) -> Result<String, Failure> {
    let signature = payload(job, origin.name, origin, apps).and_then(|bytes| host.sign(&bytes));
    signature.map_err(|error| Failure::new(format!("it cannot be signed: {error:#}")))
}

/// On each node of the child.
pub fn verify(child: &JobSpec, signature: &str, host: &impl Host) -> Result<()> {
    let JobMap { id, name, .. } = *child.map;
    let origin = child.origin.as_ref().context("a child has no parent")?;
    host.verify(&payload(id, name, origin, &child.apps)?, signature)
        .context("refused to start a spawned job that the job's owner has not signed")
}
