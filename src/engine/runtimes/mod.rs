//! What quantd knows of the programs that load its results, whatever the family.

pub mod ollama;
pub mod sampling;
pub mod tested;
