//! Which executable the Rust client runs when it has to start a daemon.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::PathBuf;
use std::{env, fs};

use gpud_client::{Client, Target};
use gpud_wire::Process;

#[allow(unsafe_code)]
fn set(name: &str, folders: &[&PathBuf]) {
    // SAFETY: this file has one test, and it starts no thread that reads the environment.
    unsafe { env::set_var(name, env::join_paths(folders).unwrap()) }
}

#[tokio::test]
async fn another_products_gpud_on_the_path_is_never_run() {
    let folder = tempfile::tempdir().unwrap();
    let [theirs, ours, evidence] = ["theirs", "ours", "ran"].map(|name| folder.path().join(name));
    [&theirs, &ours].iter().for_each(|each| fs::create_dir(each).unwrap());
    fs::write(theirs.join("gpud"), format!("#!/bin/sh\n: > {}\n", evidence.display())).unwrap();
    fs::set_permissions(theirs.join("gpud"), fs::Permissions::from_mode(0o755)).unwrap();
    symlink(env!("CARGO_BIN_EXE_gpud"), ours.join("gpud")).unwrap();
    set("XDG_CONFIG_HOME", &[&ours]);
    set("GPUD_BINARY", &[]);
    let target = Target::at(folder.path().join("s")).unwrap();
    let start_and_stop = async || {
        let client = Client::connect(&target).await.unwrap();
        let daemon = Process::open(client.daemon().pid).unwrap();
        client.stop().await.unwrap();
        daemon.exited().await;
    };

    set("PATH", &[&theirs]);
    let refusal = Client::connect(&target).await.unwrap_err();
    assert!(refusal.hint.contains("GPUD_BINARY"), "{refusal}");

    set("PATH", &[&theirs, &ours]);
    start_and_stop().await;

    set("PATH", &[&theirs]);
    set("GPUD_BINARY", &[&ours.join("gpud")]);
    start_and_stop().await;
    assert!(!evidence.exists());
}
