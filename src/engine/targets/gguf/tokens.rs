//! A token as GGUF lists it.

// GGUF's numbers for the kinds of token.
pub const NORMAL: i32 = 1;
pub const UNKNOWN: i32 = 2;
pub const CONTROL: i32 = 3;
pub const USER_DEFINED: i32 = 4;
pub const UNUSED: i32 = 5;
pub const BYTE: i32 = 6;

#[derive(Clone)]
pub struct Token {
    pub text: String,
    pub score: f32,
    pub kind: i32,
}
