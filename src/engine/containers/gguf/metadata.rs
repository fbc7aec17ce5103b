//! The keys and values of a GGUF file. A value stays as its stored bytes, so that what quantd does
//! not understand is written back exactly.

use std::collections::BTreeMap;

use crate::engine::containers::little_endian;

const U32: u32 = 4;
const I32: u32 = 5;
const F32: u32 = 6;
const BOOL: u32 = 7;
pub const STRING: u32 = 8;
pub const ARRAY: u32 = 9;
const F64: u32 = 12;
const DEFAULT_ALIGNMENT: u64 = 32;

/// Each value begins with the id of its type.
#[derive(Clone, Default)]
pub struct Metadata(pub BTreeMap<String, Vec<u8>>);

/// The size of a value of a type other than a string or an array.
pub fn fixed_bytes(kind: u32) -> Option<u64> {
    match kind {
        0 | 1 | BOOL => Some(1),
        2 | 3 => Some(2),
        U32 | I32 | F32 => Some(4),
        10..=12 => Some(8),
        _ => None,
    }
}

pub trait Encode {
    const KIND: u32;

    fn encode(&self, out: &mut Vec<u8>);
}

macro_rules! encode_numbers {
    ($($number:ty: $kind:expr),*) => {$(
        impl Encode for $number {
            const KIND: u32 = $kind;

            fn encode(&self, out: &mut Vec<u8>) {
                out.extend(self.to_le_bytes());
            }
        }
    )*};
}
encode_numbers!(u8: 0, u16: 2, u32: U32, i32: I32, f32: F32, u64: 10);

impl Encode for bool {
    const KIND: u32 = BOOL;

    fn encode(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }
}

impl Encode for &str {
    const KIND: u32 = STRING;

    fn encode(&self, out: &mut Vec<u8>) {
        (self.len() as u64).encode(out);
        out.extend(self.bytes());
    }
}

impl<T: Encode> Encode for Vec<T> {
    const KIND: u32 = ARRAY;

    fn encode(&self, out: &mut Vec<u8>) {
        T::KIND.encode(out);
        (self.len() as u64).encode(out);
        self.iter().for_each(|item| item.encode(out));
    }
}

impl Metadata {
    pub fn set<T: Encode>(&mut self, key: impl Into<String>, value: T) {
        let mut bytes = T::KIND.to_le_bytes().to_vec();
        value.encode(&mut bytes);
        self.0.insert(key.into(), bytes);
    }

    fn payload(&self, key: &str, kind: u32) -> Option<&[u8]> {
        self.0.get(key)?.strip_prefix(&kind.to_le_bytes())
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        str::from_utf8(self.payload(key, STRING)?.get(8..)?).ok()
    }

    /// The items of a list of strings. One that is not UTF-8 counts as empty.
    pub fn texts(&self, key: &str) -> impl Iterator<Item = &str> {
        let list =
            self.payload(key, ARRAY).and_then(|list| list.strip_prefix(&STRING.to_le_bytes()));
        let mut rest = list.and_then(|list| list.get(8..)).unwrap_or_default();
        std::iter::from_fn(move || {
            let (length, after) = rest.split_first_chunk()?;
            let text;
            (text, rest) = after.split_at_checked(u64::from_le_bytes(*length) as usize)?;
            Some(str::from_utf8(text).unwrap_or_default())
        })
    }

    pub fn flag(&self, key: &str) -> Option<bool> {
        Some(self.payload(key, BOOL)? != [0])
    }

    /// If the key has a list with a number for each layer, returns the first.
    pub fn number(&self, key: &str) -> Option<u64> {
        let first_item =
            || self.payload(key, ARRAY).filter(|list| matches!(list, [4 | 5, 0, ..]))?.get(12..);
        let bytes = self.payload(key, U32).or(self.payload(key, I32)).or_else(first_item)?;
        Some(u32::from_le_bytes(*bytes.first_chunk()?).into())
    }

    /// Reads a number or a flag, or a list of them.
    pub fn numbers(&self, key: &str) -> Option<Vec<f64>> {
        let list = self.payload(key, ARRAY);
        let (kind, rest) = list.or(self.0.get(key).map(Vec::as_slice))?.split_first_chunk()?;
        let kind = u32::from_le_bytes(*kind);
        let items = rest
            .get(if list.is_some() { 8 } else { 0 }..)?
            .chunks_exact(fixed_bytes(kind)? as usize);
        let number = |item: &[u8]| {
            let bits = little_endian(item);
            match kind {
                F32 => f32::from_bits(bits as u32).into(),
                F64 => f64::from_bits(bits),
                I32 => (bits as i32).into(),
                _ => bits as f64,
            }
        };
        Some(items.map(number).collect())
    }

    pub fn architecture(&self) -> &str {
        self.text("general.architecture").unwrap_or_default()
    }

    /// Reads a number whose key has the architecture's prefix.
    pub fn setting(&self, key: &str) -> Option<u64> {
        self.number(&format!("{}.{key}", self.architecture()))
    }

    pub fn alignment(&self) -> u64 {
        self.number("general.alignment").unwrap_or(DEFAULT_ALIGNMENT)
    }
}
