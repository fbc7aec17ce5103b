//! Text as people's editors save it. Only this module handles byte order marks and line ends.

use std::borrow::Cow;

use encoding_rs::{Encoding, UTF_8};

pub struct Decoded<'a> {
    /// The byte order mark is removed, and U+FFFD replaces each malformed sequence.
    pub text: Cow<'a, str>,
    pub had_mark: bool,
    pub is_malformed: bool,
}

/// Decodes UTF-8, or UTF-16 if a byte order mark says so.
pub fn decode(bytes: &[u8]) -> Decoded<'_> {
    let (text, _, is_malformed) = UTF_8.decode(bytes);
    Decoded { text, had_mark: Encoding::for_bom(bytes).is_some(), is_malformed }
}

/// Removes the byte order mark from text that arrived already decoded, such as a JSON string.
pub fn strip_mark(text: &str) -> &str {
    text.strip_prefix('\u{feff}').unwrap_or(text)
}

/// Turns both CRLF and a lone CR into LF. This suits prose, in which a CR can only end a line.
pub fn normalize_line_ends(text: &str) -> String {
    normalize_crlf(text).replace('\r', "\n")
}

/// Turns CRLF into LF and keeps a lone CR, which may be data in a template, a vocabulary or a cell.
pub fn normalize_crlf(text: &str) -> String {
    text.replace("\r\n", "\n")
}
