//! Turns results, errors and progress into text.

pub mod progress;
pub mod render;
