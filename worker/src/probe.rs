//! `gpud probe`: takes memory and holds it, so that `gpud doctor` can prove that it comes back.
//!
//! Assumed: a primary context is not made current by being retained, as `cuda.h` says.

use std::io;

use cudarc::driver::{DriverError, result, sys};

/// How much the probe takes.
pub const BYTES: usize = 1 << 30;
/// What it prints once it holds them.
pub const READY: &str = "holding";

/// Takes a context and [`BYTES`] on the first visible GPU, or host memory, and waits to be killed.
pub fn run(on_gpu: bool) -> io::Result<()> {
    let mut host = Vec::new();
    if on_gpu {
        take_gpu_memory()?;
    } else {
        host.try_reserve_exact(BYTES).map_err(io::Error::other)?;
        host.resize(BYTES, 1_u8);
    }
    println!("{READY}");
    loop {
        std::hint::black_box(&host);
        std::thread::park();
    }
}

#[allow(unsafe_code)]
fn take_gpu_memory() -> io::Result<()> {
    // SAFETY: loads the driver's library, in a process that exists for that. cudarc would panic on
    // any other call if it were absent.
    if !unsafe { sys::is_culib_present() } {
        return Err(io::Error::other("libcuda.so.1 cannot be loaded, though NVML can"));
    }
    let take = || -> Result<(), DriverError> {
        result::init()?;
        let device = result::device::get(0)?;
        // SAFETY: the device, context and pointer each come from the call before, and are never
        // released: the exit of this process is what is being tested.
        unsafe {
            result::ctx::set_current(result::primary_ctx::retain(device)?)?;
            result::memset_d8_sync(result::malloc_sync(BYTES)?, 1, BYTES)?;
        }
        result::ctx::synchronize()
    };
    take().map_err(|error| {
        io::Error::other(match error.0 {
            sys::CUresult::CUDA_ERROR_STUB_LIBRARY => {
                "libcuda.so is the toolkit's stub: take its `stubs` folder off LD_LIBRARY_PATH"
                    .into()
            }
            code => format!("the CUDA driver answered {code:?}"),
        })
    })
}
