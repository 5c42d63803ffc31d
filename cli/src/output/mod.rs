//! Turns results, errors and progress into text.

pub mod disk;
pub mod progress;
pub mod render;
pub mod settings;
