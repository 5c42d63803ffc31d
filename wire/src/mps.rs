//! How to find NVIDIA's Multi-Process Service, through which processes share one GPU context.

use std::fs;
use std::path::Path;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::messages::Env;

/// How long a keeper may spend terminating MPS clients. That has been seen to hang for good.
pub const PATIENCE: Duration = Duration::from_secs(3);
/// The variable that names the folder of the control daemon's socket.
pub const PIPE_DIRECTORY: &str = "CUDA_MPS_PIPE_DIRECTORY";
/// That folder, if the variable is not set.
pub const DEFAULT_PIPE_DIRECTORY: &str = "/tmp/nvidia-mps";

/// The control daemon that a process would use, whether or not there is one.
#[derive(Debug, Serialize, Deserialize)]
pub struct Mps {
    /// Where its socket is.
    pub pipe_directory: String,
    /// Where to look for `nvidia-cuda-mps-control`.
    pub path: String,
}

impl Mps {
    /// That of a process with this environment.
    pub fn of(env: &Env) -> Self {
        let get = |name, default| env.get(name).map_or(default, String::as_str).into();
        Self {
            pipe_directory: get(PIPE_DIRECTORY, DEFAULT_PIPE_DIRECTORY),
            path: get("PATH", "/usr/bin"),
        }
    }

    /// Whether its socket is there.
    pub fn is_running(&self) -> bool {
        Path::new(&self.pipe_directory).join("control").exists()
    }
}

/// Whether this process is an MPS server. The kernel cuts its name to 15 bytes.
pub fn is_server(pid: u32) -> bool {
    fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name.starts_with(b"nvidia-cuda-mps"))
}
