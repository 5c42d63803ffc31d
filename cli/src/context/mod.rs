//! What commands share: connecting, common arguments, files, and control of this process.

pub mod admission;
pub mod files;
pub mod process;
pub mod python;
