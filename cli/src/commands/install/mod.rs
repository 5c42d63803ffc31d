//! `gpud install` and `gpud uninstall`. Each checks all that it can before it changes anything.

mod containers;
mod files;
mod layout;
mod service;

use std::path::PathBuf;
use std::process::ExitCode;

use gpud_client::{Code, Fault, VERSION};
use gpud_daemon::config;
use gpud_wire::paths;

use crate::context::process::{block_on, own_path};
use crate::output::render::say;
use files::Installation;
use layout::Layout;
use service::Service;

#[derive(clap::Args)]
pub struct Options {
    /// Your own service, which needs no root, instead of the one for every user
    #[arg(long)]
    user: bool,
    /// Treat this directory as /, and leave the running system alone
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct InstallOptions {
    #[command(flatten)]
    options: Options,
    /// Reload systemd without asking, even if that can cut containers off their GPUs
    #[arg(long)]
    allow_reload: bool,
}

pub fn install(
    InstallOptions { options, allow_reload }: InstallOptions,
) -> Result<ExitCode, Fault> {
    let layout = options.layout("install")?;
    let service = options.root.is_none().then(|| Service::find(options.user)).transpose()?;
    let installation = Installation::find(&layout)?;
    installation.check()?;
    // A restart with a bad config would end a working daemon. Under `--root` the check is skipped,
    // since the config may name users who exist only there.
    if service.is_some() && layout.config.exists() {
        match paths::own_uid() {
            0 => config::read_for_root(&layout.config, !options.user)?,
            _ => config::read(&layout.config, !options.user)?,
        };
    }
    let Some(service) = service else {
        installation.write()?;
        say(format!("gpud {VERSION} is installed and enabled; nothing was started"));
        return Ok(ExitCode::SUCCESS);
    };
    // Reloading a user's systemd cannot affect containers' devices.
    let confirm =
        || if allow_reload || options.user { Ok(()) } else { containers::confirm_reload() };
    // systemd reads a unit when it is first used, so only one that it has read needs a reload.
    let must_reload = service.has_loaded_any()?
        && (installation.changes_units() || service.has_outdated_units()?);
    if must_reload {
        confirm()?;
    }
    installation.write()?;
    if must_reload {
        service.reload()?;
    } else if !service.has_loaded_all()? {
        // Before version 246, systemd remembers that a unit which another one names was missing.
        confirm()?;
        service.reload()?;
    }
    block_on(service.start())?;
    Ok(ExitCode::SUCCESS)
}

pub fn uninstall(options: Options) -> Result<ExitCode, Fault> {
    let layout = options.layout("uninstall")?;
    let installation = Installation::find(&layout)?;
    if !installation.exists() {
        let other = if options.user { "leave out --user" } else { "add --user" };
        say(format!("nothing is installed in {}; for the other service, {other}", layout.home()));
        return Ok(ExitCode::SUCCESS);
    }
    let service = options.root.is_none().then(|| Service::find(options.user)).transpose()?;
    if let Some(service) = &service {
        block_on(service.stop())?;
    }
    installation.remove()?;
    if let Some(service) = &service {
        service.remove_remains();
        // The units are stopped, so nothing depends on this reload.
        match service.has_loaded_any()? {
            true if options.user || containers::with_gpus().is_empty() => service.reload()?,
            true => say(
                "systemd lists the stopped units until its next reload; one now could cut containers off their GPUs",
            ),
            false => {}
        }
    }
    if let Some(history) = layout.history.filter(|path| path.exists()) {
        say(format!("kept {}, the usage history", history.display()));
    }
    Ok(ExitCode::SUCCESS)
}

impl Options {
    fn layout(&self, verb: &str) -> Result<Layout, Fault> {
        if !self.user && paths::own_uid() != 0 {
            // sudo has a PATH of its own, on which `gpud` is missing or is another program.
            let hint = format!(
                "run `sudo {} {verb}`, or add --user for a service of your own",
                own_path().display()
            );
            let message = format!("only root can {verb} the service for every user");
            return Err(Fault::new(Code::PermissionDenied, message, hint));
        }
        Layout::new(self.user, self.root.as_deref())
    }
}
