//! Text as people's editors save it. Nothing else looks at a byte order mark.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8};

pub struct Decoded<'a> {
    /// Without the byte order mark, and with U+FFFD in place of each malformed sequence.
    pub text: Cow<'a, str>,
    pub had_mark: bool,
    pub is_malformed: bool,
}

/// Decodes UTF-8, or UTF-16 if a byte order mark says so.
pub fn decode(bytes: &[u8]) -> Decoded<'_> {
    let (text, _, is_malformed) = UTF_8.decode(bytes);
    Decoded { text, had_mark: Encoding::for_bom(bytes).is_some(), is_malformed }
}
