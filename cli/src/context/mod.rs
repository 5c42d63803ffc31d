//! What commands share: connecting, common arguments, files, and control of this process.

pub mod admission;
pub mod data;
pub mod destination;
pub mod files;
pub mod process;
pub mod python;
pub mod work;
