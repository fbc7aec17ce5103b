//! What quantd knows of the programs that load its results, whatever the family.

pub mod ollama;
pub mod sampling;
pub mod tested;

/// Returns the numbers in a version such as `0.30` or `b9222`, which order the releases.
pub fn version_numbers(version: &str) -> Vec<u32> {
    version.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse().ok()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_ordered_by_their_numbers() {
        assert!(version_numbers("0.9") < version_numbers("0.30"));
        assert!(version_numbers("0.30") < version_numbers("0.30.1"));
        assert!(version_numbers("b9222") < version_numbers("b10000"));
    }
}
