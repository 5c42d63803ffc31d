//! `gpud install` and `gpud uninstall`. Each checks all that it can before it changes anything.

mod files;
mod layout;
mod service;

use std::path::PathBuf;
use std::process::ExitCode;

use gpud_client::{Code, Fault, VERSION};
use gpud_daemon::config;
use gpud_wire::paths;

use crate::render::say;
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

pub fn install(options: Options) -> Result<ExitCode, Fault> {
    let layout = options.layout("install")?;
    let service = options.root.is_none().then(|| Service::find(options.user)).transpose()?;
    let installation = Installation::find(&layout)?;
    installation.check()?;
    // A restart with a bad config would end a working daemon. An image has users of its own.
    if service.is_some() && layout.config.exists() {
        match paths::own_uid() {
            0 => config::read_for_root(&layout.config, !options.user)?,
            _ => config::read(&layout.config, !options.user)?,
        };
    }
    installation.write()?;
    match service {
        Some(service) => crate::block_on(service.start())?,
        None => say(format!("gpud {VERSION} is installed and enabled; nothing was started")),
    }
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
        crate::block_on(service.stop())?;
    }
    installation.remove()?;
    service.iter().try_for_each(Service::forget)?;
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
                crate::own_path().display()
            );
            let message = format!("only root can {verb} the service for every user");
            return Err(Fault::new(Code::PermissionDenied, message, hint));
        }
        Layout::new(self.user, self.root.as_deref())
    }
}
