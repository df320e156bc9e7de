//! What other shells and the user's commands ask of this shell, through its Flux service.

use anyhow::Result;
use bytes::Bytes;
use flux_pmix_core::input::Input;
use flux_pmix_core::job::{ChildEvent, Level};
use flux_pmix_core::protocol::wire;
use flux_pmix_flux::api::{Request, Shell};
use flux_pmix_flux::formats::service;
use serde_json::json;

use super::commands;
use super::plugin::with_plugin;
use crate::{mailbox, output};

pub fn serve(shell: Shell) -> Result<()> {
    shell.serve(service::MESSAGE, on_message)?;
    shell.serve(service::PING, on_ping)?;
    shell.serve(service::OUTPUT, on_output)?;
    shell.serve(service::CLAIM, on_claim)?;
    commands::serve(shell, on_command)
}

fn on_message(request: Request) {
    match request.payload().and_then(|bytes| wire::check_size(bytes.len()).map(|()| bytes)) {
        Ok(bytes) => mailbox::deliver(Input::Received(Bytes::copy_from_slice(bytes))),
        Err(error) => refuse(error),
    }
}

fn on_ping(request: Request) {
    request.respond(&json!({ "format": wire::VERSION })).unwrap_or_else(refuse);
}

fn on_claim(request: Request) {
    with_plugin(|plugin| {
        let Ok(name) =
            request.json().and_then(|name| Ok(serde_json::from_value(name)?)).map_err(refuse)
        else {
            return Ok(());
        };
        let is_wanted = plugin.host.children.is_wanted(name);
        if is_wanted {
            plugin.handle(Input::Child(name, ChildEvent::Placed));
        }
        request.respond(&json!({ "wanted": is_wanted }))
    });
}

fn on_command(request: Request) {
    with_plugin(|plugin| {
        if let Some((command, silent)) = commands::read(&request) {
            let (ticket, input) = plugin.node.command(command, silent);
            plugin.host.commands.keep(ticket, &request);
            plugin.handle(input);
        }
        Ok(())
    });
}

fn on_output(request: Request) {
    with_plugin(|plugin| {
        let (shell, rank) =
            (plugin.host.shell, plugin.node.job().local_ranks().first().unwrap_or(0));
        request
            .payload()
            .and_then(|message| output::take_relayed(shell, rank, message))
            .unwrap_or_else(refuse);
        Ok(())
    });
}

fn refuse(error: anyhow::Error) {
    output::log(Level::Error, &format!("refused a message: {error:#}"));
}
