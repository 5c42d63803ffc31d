//! Refuses a silent fallback to `cpu` on a machine with an AMD GPU, which gpud cannot manage.

use std::path::Path;

use gpud_proto::{Fault, v1 as pb};

const VARIABLES: [&str; 3] = ["ROCM_PATH", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"];

/// For a request that gets `cpu` only because there is no NVIDIA GPU.
pub fn check_fallback(request: &pb::CreateLearnerRequest) -> Result<(), Fault> {
    // Any laptop with AMD graphics has the device, so there must be a sign of the software too.
    let has_rocm = request.has_rocm
        || VARIABLES.iter().any(|name| request.env.contains_key(*name))
        || Path::new("/opt/rocm").exists();
    if !has_rocm || !Path::new("/dev/kfd").exists() {
        return Ok(());
    }
    let message = "this machine has an AMD GPU with ROCm, and gpud manages only NVIDIA's";
    let hint = "to run without the GPU, ask for device \"cpu\"; to use it, run without gpud";
    Err(Fault::precondition(message, hint))
}
